import pytest
import torch
import torch.nn.functional as F

from helpers import (
    LANGUAGE,
    assert_same_run,
    comparable,
    lines,
    plain_batches,
    refused,
    seeded,
    state,
    train,
    two_processes,
    values,
)
from methods import PLAIN, Tuned

FROZEN = (*PLAIN, "+model.noisy=true", "+policy=freeze", "policy.freeze.match=backbone.*")


def unmoved(run, step):
    """The modules of which no weight and no statistic has changed."""
    start, now = (
        comparable(seeded(Tuned, noisy=True).state_dict()),
        comparable(state(run, step)["shared"]["model"]),
    )
    modules = {name: name.rpartition(".")[0] for name in start}
    return set(modules.values()) - {modules[name] for name in start if start[name] != now[name]}


def test_stages_thaw_in_turn_and_statistics_rest_until_then():
    stem = ("+policy@policy.a_stem=freeze", "policy.a_stem.match=backbone.0.*", "policy.a_stem.until_epoch=2")
    train(
        *FROZEN,
        "policy.freeze.until_epoch=1",
        *stem,
        "optimizer.weight_decay=0.1",
        "checkpoint.keep_last=3",
        "run_dir=run",
    )
    assert unmoved("run", 6) == {"backbone.0.0", "backbone.0.2", "backbone.1"}
    assert unmoved("run", 12) == {"backbone.0.0", "backbone.0.2"}
    assert unmoved("run", 18) == set()


def test_a_rollback_past_the_thaw_freezes_again():
    base = (*FROZEN, "policy.freeze.until_epoch=1", "policy.spike.action=rollback", "policy.spike.lookback=1")
    alarm = "+policy.ask={_target_:toys.Asker,request:alarm,step:9}"
    train(*base, alarm, "policy.spike.every=100", "run_dir=far")  # goes back to step 0
    train(*base, alarm, "policy.spike.every=1", "run_dir=near")
    assert [line["step"] for line in lines("far") if "train/skipped_step" in line] == [8, 9]
    assert values("far", "train/loss_step") == values("near", "train/loss_step")


@pytest.mark.processes
@pytest.mark.parametrize("mode", ["parallel=auto", "parallel=fsdp"])
def test_a_backbone_that_arrives_frozen_thaws_on_two_processes(mode):
    base = (*FROZEN, "model.noisy=false", "policy.freeze.until_epoch=1")
    train(*base, "run_dir=one")
    two_processes(*base, "+model.frozen=true", mode, "run_dir=two")
    torch.testing.assert_close(state("two")["shared"]["model"], state("one")["shared"]["model"])


def test_a_resume_may_thaw():
    train(*FROZEN, "policy.freeze.until_epoch=1", "run_dir=planned")
    train(*FROZEN, "trainer.max_epochs=1", "run_dir=later")
    train("resume=later", "trainer.max_epochs=3", "policy.freeze.until_epoch=1")
    assert_same_run("planned", "later")


@pytest.mark.parametrize(
    "averager", [("+policy=ema", "policy.ema.decay=0.8", "policy.ema.warmup=false"), ("optimizer=asgd",)]
)
def test_averages_count_the_frozen_stretch(averager):
    train(
        *FROZEN,
        "model.noisy=false",
        "policy.freeze.until_epoch=1",
        "trainer.clip_norm=null",
        *averager,
        "run_dir=run",
    )

    model = seeded(Tuned)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    rule = (
        {"multi_avg_fn": torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)} if "+policy=ema" in averager else {}
    )
    averaged = torch.optim.swa_utils.AveragedModel(model, **rule)
    for epoch, x, y in plain_batches():
        model.backbone.requires_grad_(epoch >= 1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        averaged.update_parameters(model)
    torch.testing.assert_close(state("run")["shared"]["averages"], dict(averaged.module.state_dict()))


def test_a_tied_weight_is_frozen_by_either_name():
    train(
        *LANGUAGE,
        "optimizer=adamw",
        "+policy=freeze",
        "policy.freeze.match=head.weight",
        "trainer.steps_per_epoch=2",
        "run_dir=run",
    )
    before, after = (comparable(state("run", step)["shared"]["model"]) for step in (4, 6))
    assert {name for name in before if before[name] == after[name]} == {"embedding.weight", "head.weight"}


@pytest.mark.parametrize(
    ("match", "told"),
    [
        ("backbone", "policy.freeze: match: 'backbone' matches no parameter"),
        ("*", "nothing to train"),
        ("???", "policy.freeze.match"),
    ],
)
def test_a_mistaken_pattern_is_refused(match, told):
    assert told in refused("train", *FROZEN, f"policy.freeze.match={match}")
