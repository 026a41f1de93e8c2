"""`init_from` and `init_skip`."""

from pathlib import Path

import pytest
import torch

from backbones import Adapted
from helpers import OWN, command, refused, seeded, state, train

ADAPTED = (*OWN, "model._target_=backbones.Adapted", "optimizer=sgd", "optimizer.lr=0.01")
# Its only step is dropped, so it ends with the weights that it began with.
UNMOVED = (
    *ADAPTED,
    "seed=1",
    "trainer.max_steps=1",
    "+policy.asker={_target_:toys.Asker,request:skip,step:1}",
)


def weights(run, step=None):
    return dict(state(run, step)["shared"]["model"])


@pytest.mark.many_runs
def test_a_step_or_a_file_starts_a_run():
    train(*ADAPTED, "run_dir=first")
    command("export", "first", "six.safetensors", "--checkpoint", "6")
    torch.save(
        {"epoch": 1, "state_dict": {f"module.{name}": one for name, one in weights("first", 6).items()}},
        "six.ckpt",
    )
    for at, source in enumerate(
        ("first@6", "first/checkpoints/step_000000006", "six.safetensors", "six.ckpt")
    ):
        train(*UNMOVED, f"init_from={source}", f"run_dir={at}")
        torch.testing.assert_close(weights(str(at)), weights("first", 6), rtol=0, atol=0)
    assert "one of 6, 12" in refused("train", *UNMOVED, "init_from=first@7")


def test_a_new_head_must_be_named_and_is_listed():
    torch.save(before := seeded(Adapted).state_dict(), "all.pt")
    wider = (*UNMOVED, "+model.classes=5", "init_from=all.pt")
    said = refused("train", *wider)
    assert "head.weight is (3, 512), and the model's is (5, 512)" in said
    assert (
        "Not loaded, and so new: head.weight, head.bias"
        in train(*wider, "init_skip=head.*", "run_dir=run").err
    )
    torch.manual_seed(1)
    expected = {**before, **Adapted(5).head.state_dict(prefix="head.")}
    torch.testing.assert_close(weights("run"), expected, rtol=0, atol=0)


def test_a_backbones_own_file_goes_into_that_part():
    torch.save((body := seeded(Adapted).body).state_dict(), "body.pt")
    others = [name for name in Adapted().state_dict() if not name.startswith("body.")]
    train(*UNMOVED, "init_from=body.pt", f"init_skip=[{','.join(others)}]", "run_dir=run")
    assert torch.equal(weights("run")["body.2.weight"], body[2].weight)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (("init_from=some.pt",), "head.bias is not among them"),
        (("init_from=some.pt", "init_skip=head"), "decoder is not in the model"),
        (("init_from=some.pt", "init_skip=haed.*"), "matches no weight"),
        (("init_from=some.pt",), "head.weight holds NaN"),
        (("init_from=code.pt",), "holds more than tensors"),
        (("init_from=absent.pt",), "does not exist"),
        (("init_skip=head.*",), "without init_from"),
    ],
)
def test_weights_that_do_not_fit_are_refused(overrides, said):
    some = {name: one for name, one in Adapted().state_dict().items() if name != "head.bias"}
    some["head.weight"][0, 0] = torch.nan
    torch.save({**some, "decoder": torch.ones(1)}, "some.pt")
    torch.save(Adapted(), "code.pt")
    assert said in refused("train", *UNMOVED, *overrides, "run_dir=run")
    assert not Path("run").exists()
