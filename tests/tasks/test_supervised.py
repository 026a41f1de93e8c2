import pytest
import torch
import torch.nn.functional as F

from helpers import POINTS, lines, train, values
from steadytrain.errors import UsageError
from steadytrain.tasks import Regression


@pytest.mark.parametrize(
    "variant",
    [
        "+data.train.as_dict=true +data.valid.as_dict=true task.target_key=label model.input_size=4",
        "data.collate=toys.collate_as_dict task.input_key=x",
        "+task.loss={_target_:torch.nn.CrossEntropyLoss}",
        "+task.loss={_target_:torch.nn.CrossEntropyLoss,reduction:sum}",
        "task.loss=torch.nn.functional.cross_entropy",
    ],
)
def test_other_batches_and_losses_give_the_same_numbers(variant):
    train(*POINTS, "run_dir=plain")
    train(*POINTS, *variant.split(), "run_dir=variant")
    for tag in ("train/loss_step", "val/loss", "val/accuracy"):
        assert values("variant", tag) == pytest.approx(values("plain", tag), rel=1e-5)


def test_a_loss_with_named_parts():
    train(*POINTS, "task.loss=toys.two_part_loss", "run_dir=run")
    line = lines("run", "step")[3]
    assert line["train/loss_step"] == pytest.approx(
        line["train/loss_step/fit"] + line["train/loss_step/size"]
    )


def test_regression_never_broadcasts():
    inputs, target = torch.randn(5, 1), torch.randn(5, dtype=torch.float64)
    output = Regression().step(torch.nn.Identity(), (inputs, target))
    torch.testing.assert_close(output.loss.mean(), F.mse_loss(inputs[:, 0], target.float()))
    with pytest.raises(UsageError, match=r"\(5, 5\)"):
        Regression().step(torch.nn.Identity(), (torch.randn(5, 5), target))
