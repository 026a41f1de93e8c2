import json
from itertools import pairwise

import pytest

from helpers import POINTS, ROOT, SIGNALLED, SIGNALLER, assert_same_run, refused, state, train, values
from steadytrain import policies
from steadytrain.contracts import EpochFinished

# The values that deep-pipe 0.5.0's policies give.
CASES = json.loads((ROOT / "tests" / "fixtures" / "value_policies.json").read_text())
# The loss is the model's one weight, so its fall from step to step is the size of the update.
SLOPE = (
    *(one for one in POINTS if not one.startswith("model.")),
    *("model=custom", "model._target_=toys.Slope", "task=language", "task._target_=toys.SlopeTask"),
    *(
        "optimizer.lr=1",
        "trainer.clip_norm=null",
        "trainer.steps_per_epoch=2",
        "trainer.max_epochs=4",
        SIGNALLER,
    ),
)


@pytest.mark.parametrize("case", CASES)
def test_the_reference_values(case):
    policy, found = getattr(policies, case["policy"].title())(**case["arguments"]), []
    for epoch in range(len(case["value_during_epoch"])):
        found.append(policy.value(policy.initial, epoch))
        if losses := case.get("mean_train_loss_by_epoch"):
            policy.epoch_finished(EpochFinished(0, epoch, (), {"train/loss": losses[epoch]}, {}, 0, {}, 0))
    assert found == pytest.approx(case["value_during_epoch"])


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ("+policy=exponential policy.exponential.multiplier=0.5", [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]),
        (
            "+policy=exponential policy.exponential.multiplier=0.5 policy.exponential.by=step",
            [0.5**n for n in range(7)],
        ),
        ("+policy=switch policy.switch.epoch_to_value={1:3,3:2} optimizer=ntasgd", [1, 1, 3, 3, 3, 3, 2]),
        (
            "+policy=constant policy.constant.initial=2 scheduler=step scheduler.step_size=2",
            [2, 2, 2, 2, 0.2, 0.2, 0.2],
        ),
        (
            "+policy=constant policy.constant.initial=2 scheduler=torch scheduler.build._target_=torch.optim.lr_scheduler.ExponentialLR +scheduler.build.gamma=0.5",
            [2, 2, 1, 1, 0.5, 0.5, 0.25],
        ),
        (
            "+policy=function policy.function.function=toys.halving policy.function.args=[4] policy.function.kwargs={floor:1.5}",
            [4, 4, 2, 2, 1.5, 1.5, 1.5],
        ),
        (
            "+policy=switch policy.switch.target=optimizer.momentum policy.switch.epoch_to_value={2:0.5}",
            [1, 1, 1, 1, 1, 1.5, 1.75],
        ),
    ],
)
def test_the_driven_value_sets_the_size_of_the_update_also_after_a_resume(overrides, sizes, monkeypatch):
    monkeypatch.setenv("SIGNAL_AT", "5")
    train(*SLOPE, *overrides.split(), "run_dir=run", expect=SIGNALLED)
    train("resume=run", "trust=true")
    assert [before - after for before, after in pairwise(values("run", "train/loss_step"))] == pytest.approx(
        sizes, rel=1e-4
    )


def test_a_dropout_rate_and_a_loss_weight_are_driven_also_after_a_resume(monkeypatch):
    monkeypatch.setenv("SIGNAL_AT", "5")
    dropout = (
        "+policy=switch",
        "policy.switch.target=model.drop",
        "policy.switch.epoch_to_value={2:0.5,3:0.1}",
    )
    gain = ("+policy@policy.gain=switch", "policy.gain.target=task.gain", "policy.gain.epoch_to_value={2:3}")
    train(*SLOPE, *dropout, *gain, "run_dir=run", expect=SIGNALLED)
    train("resume=run")
    assert values("run", "train/loss_step/dropped") == pytest.approx(
        [0, 0, 0, 0, 0.5, 0.5, 0.1, 0.1], abs=0.02
    )
    assert values("run", "train/grad_norm") == pytest.approx([1, 1, 1, 1, 3, 3, 3, 3])
    assert values("run", "policy/switch") == [0, 0, 0.5, 0.1]


def test_the_order_of_policies_changes_nothing():
    settings = ("policy.constant.target=model.dropout", "policy.constant.initial=0.2")
    train(*POINTS, "+policy=[ema,exponential,constant]", *settings, "run_dir=one")
    train(*POINTS, "+policy=[constant,exponential,ema]", *settings, "run_dir=other")
    assert_same_run("one", "other")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+policy=constant policy.constant.target=model.dropuot", "Did you mean 'model.dropout'"),
        (
            "+policy=constant policy.constant.target=optimizer.weight_decy",
            "Did you mean 'optimizer.weight_decay'",
        ),
        ("+policy=constant policy.constant.target=model.head", "not a number"),
        ("+policy=[constant,exponential]", "both drive optimizer.lr"),
        ("+policy=plateau policy.plateau.metric=val/acuracy", "Did you mean 'val/accuracy'"),
        ("+policy=switch", "policy.switch: epoch_to_value is missing"),
        ("+policy=function policy.function.function=toys.halving", "do not fit"),
        ("+policy=ema optimizer=ntasgd", "both average"),
    ],
)
def test_bad_policies_are_refused_at_start_up(overrides, message):
    assert message in refused("train", *POINTS, *overrides.split())


def test_a_policy_keeps_the_proportions_of_an_optimizers_own_groups():
    own = ("optimizer=custom", "optimizer._target_=ordinary.NoDecayOnBiases", "+optimizer.weight_decay=0.5")
    train(
        *POINTS,
        *own,
        "+policy=exponential",
        "policy.exponential.target=optimizer.weight_decay",
        "run_dir=run",
    )
    groups = state("run")["shared"]["optimizer"]["param_groups"]
    assert [group["weight_decay"] for group in groups] == [0.45, 0]
