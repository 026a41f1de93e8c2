"""`until=` and `branch=`."""

import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import steadytrain
from faults import die_at_rename
from helpers import (
    COMMON,
    OWN,
    POINTS,
    Process,
    assert_same_run,
    assert_weights,
    checkpoint_steps,
    command,
    comparable,
    drop_checksums,
    fingerprint,
    lines,
    plain_batches,
    record,
    refused,
    seeded,
    train,
    two_processes,
    values,
)
from toys import Net, Points

RUN = (*POINTS, "model.dropout=0.2", "trainer.max_epochs=3", "scheduler=cosine", "checkpoint.keep_last=1")
# Step 38 is poisoned, and its rollback skips steps 35 to 38.
ROLLED_BACK = (
    *POINTS,
    "data.train.size=800",
    "data.shuffle=false",
    "+data.train.poison=607",
    "trainer.max_epochs=1",
    "policy.spike.action=rollback",
    "policy.spike.every=10",
)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    path = tmp_path_factory.mktemp("parent") / "run"
    train(*RUN, f"run_dir={path}")
    return path


@pytest.mark.many_runs
def test_a_paused_run_ends_as_one_that_never_paused(parent):
    for step in (4, 6):  # within an epoch, and at its end
        train(*RUN, f"until={step}", "run_dir=run")
        assert (record("run")["status"], record("run")["step"]) == ("paused", step)
        assert checkpoint_steps("run")[-1] == step
    assert "6" in refused("train", "resume=run", "until=2")
    train("resume=run")
    assert_same_run(parent, "run")


@pytest.mark.parametrize("step", [0, 6, 8, 18])
def test_a_branch_equals_its_parent(parent, step):
    assert 8 not in checkpoint_steps(parent)
    before = fingerprint(parent)
    train(f"branch={parent}@{step}", "run_dir=branch")
    assert_same_run(parent, "branch")
    assert fingerprint(parent) == before


@pytest.mark.many_runs
def test_a_new_rate_holds_from_the_next_update_and_diff_says_so():
    train(*OWN, "model._target_=toys.Net", "optimizer=sgd", "optimizer.lr=0.1", "run_dir=parent")
    said = train("branch=parent@4", "optimizer.lr=0.3", "run_dir=branch").err
    assert f"Branching from {Path('parent').resolve()} at step 4. optimizer.lr: 0.1 -> 0.3" in said
    model = seeded(Net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (_, inputs, labels) in enumerate(plain_batches(2), 1):
        optimizer.param_groups[0]["lr"] = 0.1 if step <= 4 else 0.3
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert_weights("branch", model)
    told = command("diff", "parent", "branch").out
    assert "Config:\n  B changed after step 4: optimizer.lr: 0.1 -> 0.3\nCode: the same" in told
    assert "first differ at step 5:" in told
    shutil.rmtree("parent")
    assert "Verified: steps 1 to 12" in command("verify", "branch").out


def test_a_branch_that_cannot_be_made_is_refused(parent):
    assert "only step 18" in refused("train", f"branch={parent}@19", "run_dir=branch")
    assert "RUN@STEP" in refused("train", f"branch={parent}", "run_dir=branch")
    assert "model.hidden_size" in refused(
        "train", f"branch={parent}@3", "model.hidden_size=8", "run_dir=branch"
    )
    assert not Path("branch/config.yaml").exists()


def test_a_branch_needs_its_rerun_to_match_the_record(parent):
    drop_checksums(shutil.copytree(parent, "edited"))
    path, loss = Path("edited/metrics.jsonl"), values("edited", "train/loss_step")[1]
    path.write_text(path.read_text().replace(repr(loss), "0.5"))
    assert "first differs at step 2" in refused("train", "branch=edited@3", "trust=true", "run_dir=branch")
    assert not Path("branch/config.yaml").exists()


@pytest.mark.many_runs
def test_a_branch_goes_on_without_its_parent(parent):
    train(*RUN, "run_dir=own")
    train("branch=own@8", "until=8", "run_dir=branch")
    assert comparable(lines("branch")) == comparable([one for one in lines("own") if one["step"] <= 8])
    shutil.rmtree("own")
    train("branch=own@8", "until=10", "run_dir=branch")
    train("resume=branch")
    assert_same_run(parent, "branch")


@pytest.mark.many_runs
@pytest.mark.parametrize("step", [3, 7, 9])
def test_a_branch_makes_the_changes_that_its_parent_made_on_resume(step):
    train(*RUN, "until=7", "run_dir=parent")
    train("resume=parent", "optimizer.lr=0.02")
    train(f"branch=parent@{step}", "run_dir=branch")
    assert_same_run("parent", "branch")


@pytest.mark.many_runs
@pytest.mark.parametrize("pause", [5, 7, 9])
def test_a_branch_of_a_paused_branch_makes_the_changes_that_are_still_to_come(pause):
    train(*RUN, "until=7", "run_dir=parent")
    train("resume=parent", "optimizer.lr=0.02")
    train("branch=parent@3", f"until={pause}", "run_dir=paused")
    train("branch=paused@last", "run_dir=branch")
    assert_same_run("parent", "branch")


@pytest.mark.many_runs
def test_a_function_in_a_change_still_to_come_is_trusted_only_in_ones_own_run():
    hypot = ("+policy=function", "policy.function.function=math.hypot", "policy.function.args=[0.01]")
    train(*RUN, *hypot, "until=7", "run_dir=parent")
    train("resume=parent", "policy.function.function=toys.halving")
    train("branch=parent@3", "until=5", "run_dir=paused")
    train("branch=paused@last", "run_dir=branch")
    assert_same_run("parent", "branch")

    shutil.copytree("paused", "strangers")
    told = train("branch=strangers@last", "run_dir=doubted", expect=1).err
    assert "policy.function.function=toys.halving" in told and "trust=true" in told


@pytest.mark.many_runs
@pytest.mark.parametrize("step", [20, 36, 44])
def test_a_branch_before_in_or_after_a_rollback_equals_its_parent(step):
    train(*ROLLED_BACK, "run_dir=parent")
    assert [line["step"] for line in lines("parent") if "train/skipped_step" in line] == [35, 36, 37, 38]
    train(f"branch=parent@{step}", "run_dir=branch")
    assert_same_run("parent", "branch")


@pytest.mark.processes
@pytest.mark.parametrize("rename", [2, 5, 9])
def test_the_same_command_mends_a_branch_that_was_killed(parent, rename):
    words = ("train", f"branch={parent}@8", "run_dir=branch")
    assert Process(*words, prepare=partial(die_at_rename, rename)).wait() != 0
    command(*words)
    assert_same_run(parent, "branch")


@pytest.mark.processes
def test_a_branch_on_two_processes_equals_its_parent():
    two_processes(*RUN, "run_dir=parent")
    two_processes("branch=parent@8", "until=10", "run_dir=branch")
    shutil.copytree("branch", "alone")
    two_processes("resume=branch")
    assert_same_run("parent", "branch")
    train("resume=alone", "trust=true")
    assert "processes: 2 -> 2, then 1 after step 10" in command("diff", "parent", "alone").out


@pytest.mark.many_runs
def test_a_sweep_of_branches(parent):
    words = ("-m", f"branch={parent}@8", "optimizer.lr=0.01,0.02", "hydra.sweep.dir=sweep")
    train(*words, "until=10")
    jobs = sorted(path.parent for path in Path("sweep").glob("*/run.json"))
    assert [record(job)["status"] for job in jobs] == ["paused", "paused"]
    first, second = (values(job, "train/loss_step") for job in jobs)
    assert first[:9] == second[:9] == values(parent, "train/loss_step")[:9]
    assert first[9] != second[9]
    result = train(*words)
    command(
        *shlex.split((result.out + result.err).partition("Reproduce: ")[2].splitlines()[0])[1:],
        "run_dir=again",
    )
    assert values("again", "train/loss_step") in [values(job, "train/loss_step") for job in jobs]


@pytest.mark.many_runs
def test_fit_branches_a_run_of_live_objects():
    def objects():
        return {"model": seeded(Net, dropout=0.2), "train": Points(90, 0), "valid": Points(41, 1)}

    steadytrain.fit(*COMMON, "data.batch_size=16", "trainer.max_epochs=2", "run_dir=parent", **objects())
    steadytrain.fit("branch=parent@4", "run_dir=branch", **objects())
    assert_same_run("parent", "branch")
    assert "live objects" in refused("verify", "parent")
