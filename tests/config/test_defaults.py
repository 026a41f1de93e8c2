"""A default is the one that its name promises."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import steadytrain
from helpers import COMMON, OWN, POINTS, Process, command, record, train, values
from steadytrain.hardware import determinism

ROWS = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)).mul(3).split([3, 1], 1)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("name", "torchs"), [("adam", torch.optim.Adam), ("adamw", torch.optim.AdamW), ("sgd", torch.optim.SGD)]
)
def test_an_optimizer_is_torchs(name, torchs):
    overrides = (f"optimizer={name}", "optimizer.lr=0.02", "data.shuffle=false", "data.batch_size=16")
    run = steadytrain.fit("task=regression", *overrides, *COMMON, model=net(), train=ROWS)
    plain = net()
    optimizer = torchs(plain.parameters(), 0.02)
    for inputs, targets in 10 * list(zip(ROWS[0].split(16), ROWS[1].split(16), strict=True)):
        optimizer.zero_grad()
        F.mse_loss(plain(inputs), targets).backward()
        optimizer.step()
    assert max(run.history("train/grad_norm")) > 1
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("overrides", "rate", "clip_norm", "betas"),
    [
        ("seed=0", 0.003, 1, [0.9, 0.99]),
        ("optimizer=ntasgd", 20, 0.25, None),
        ("optimizer=ntasgd model=custom", 0.3, 1, None),
        ("optimizer=sgd model=hf", 0.01, 1, None),
    ],
)
def test_a_shipped_model_brings_what_it_was_tuned_with(overrides, rate, clip_norm, betas):
    config = yaml.safe_load(train(*overrides.split(), "--cfg", "job", "--resolve").out)
    assert (config["optimizer"]["lr"], config["trainer"]["clip_norm"]) == (rate, clip_norm)
    assert config["optimizer"].get("betas") == betas


def test_max_steps_alone_trains_that_many():
    run = steadytrain.fit("task=regression", "trainer.max_steps=31", *COMMON, model=net(), train=ROWS)
    assert (run.status, run.steps("train/loss_step")[-1]) == ("completed", 31)


def test_a_resume_that_lifts_max_steps_gets_the_default_epochs_back():
    train("data=spirals", "data.train.size=32", "trainer.max_steps=3", *COMMON, "run_dir=run")
    train("resume=run", "trainer.max_steps=null")
    assert record("run")["step"] == 10
    train("resume=run", "trainer.max_steps=12")
    assert record("run")["step"] == 12


class Backbone(nn.Sequential):
    """As `from_pretrained` returns one."""

    def __init__(self):
        super().__init__(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self.eval()

    def save_pretrained(self, folder):
        raise NotImplementedError


@pytest.mark.parametrize(("is_frozen", "batches"), [(False, 2), (True, 0)])
def test_a_pretrained_backbone_trains_unless_it_is_frozen(is_frozen, batches):
    model = nn.Sequential(Backbone().requires_grad_(not is_frozen), nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    steadytrain.fit("task=regression", "trainer.max_epochs=1", *COMMON, model=model, train=ROWS)
    assert (model[0][1].num_batches_tracked, model[1].num_batches_tracked) == (batches, 0)


class Putting(nn.Linear):
    """`put_` has no deterministic form on any device."""

    def __init__(self):
        super().__init__(4, 3)

    def forward(self, points):
        return super().forward(points.clone().put_(torch.tensor([0]), torch.ones(1)))


def test_an_operation_without_a_deterministic_form_runs_and_is_named():
    train(*OWN, f"model._target_={__name__}.Putting", "until=8", "run_dir=run")
    assert record("run")["nondeterministic"] == ["put_"]
    assert "may not be bit-exact: torch has no deterministic form of put_" in train("resume=run").err
    said = command("verify", "run").out
    assert "put_" in said and "same bits" not in said


def test_fused_attention_runs_backward_while_torch_insists():

    inputs, seen = torch.randn(1, 1, 4, 8, requires_grad=True), []
    with determinism.determinism_preserved():
        determinism.set_determinism("auto")
        result = F.scaled_dot_product_attention(inputs, inputs, inputs)
        assert determinism.make_attention_deterministic(result.sum())
        result.grad_fn.register_prehook(lambda _: seen.append(torch.get_deterministic_debug_mode()))
        result.sum().backward()
        assert (seen, torch.get_deterministic_debug_mode()) == ([2], 1)


SHIFTED = """import torch
def loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits, labels) + {}
"""
WATCHERS = {
    "early_stop": "+policy=early_stop policy.early_stop.patience=1",
    "plateau": "scheduler=plateau scheduler.patience=0",
    "policy": "+policy=plateau policy.plateau.patience=0",
    "torch": "scheduler=torch scheduler.build._target_=torch.optim.lr_scheduler.ReduceLROnPlateau "
    "+scheduler.build.patience=0",
}


@pytest.mark.processes
@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_withdrawn_best_is_forgotten(watcher):

    run = (*POINTS, "task.loss=shifted.loss", "trainer.max_epochs=4", "optimizer.lr=0.05")
    Path("shifted.py").write_text(SHIFTED.format(0))
    Process("train", *run, *WATCHERS[watcher].split(), "until=12", "run_dir=run").wait(0)
    Path("shifted.py").write_text(SHIFTED.format(10))
    Process("train", "resume=run").wait(0)
    assert record("run")["status"] == "completed"
    assert set(values("run", "train/lr")) == {0.05}
