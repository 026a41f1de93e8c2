"""What users' code saves comes back."""

import collections
import json
import pickle
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ordinary
from helpers import (
    OWN,
    POINTS,
    SIGNALLER,
    command,
    comparable,
    record,
    refused,
    seeded,
    state,
    stop_and_resume,
    train,
    values,
)
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.runs import storage
from steadytrain.state.packing import copied, pack
from toys import Points

RELEASED = {
    "numbers": [np.float32(0.1), np.float64(2), np.int8(-3), np.bool_(True), np.str_("é"), 2**80, 1j],
    "arrays": (np.arange(6.0).reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 2), ">i4"), np.array(1)),
    "deque": collections.deque([(1, torch.ones(2)), np.float16(1)], maxlen=5),
    "sets": [{1}, frozenset({("a", np.int64(2))}), collections.deque()],
    "paths": [Path("a/b"), PurePosixPath("/c")],
    "keys": collections.OrderedDict({np.int64(1): b"\xff", (1, 2): b""}),
    "torch": [torch.Size([1, 2]), torch.float16, collections.Counter("aab")],
}
VALUES = RELEASED | {
    "more": [
        collections.defaultdict(list, a=[np.ones(1)]),
        range(1, 9, 2),
        np.zeros(2, [("a", "f4"), ("b", "M8[s]")]),
    ]
}


def through_disk(value):
    storage.write_state(Path("state"), {"shared": {"value": value}, "rank": {}}, {}, Processes())
    return storage.read_state(Path("state"))["shared"]["value"]


def test_values_come_back_as_they_were():
    assert repr(through_disk(pack(VALUES, "values"))) == repr(VALUES)
    torch.load("state/shared.pt", weights_only=True)
    copy = copied(VALUES)
    copy["arrays"][0][:], copy["deque"][0][1][:] = 7, 7
    assert (VALUES["arrays"][0][0, 0], VALUES["deque"][0][1][0]) == (0, 1)


def test_values_that_the_release_pickled_are_read():
    assert repr(through_disk(RELEASED)) == repr(RELEASED)


class ForgedPointers:
    def __reduce__(self):
        return np.ndarray, ((1,), np.dtype(object), b"AAAAAAAA")


@pytest.mark.parametrize(
    "value", [np.array([{}]), ForgedPointers(), ["__packed__", "array", ("|O", (1,)), torch.ones(8).byte()]]
)
def test_arrays_of_objects_are_not_read(value):
    with pytest.raises(UsageError, match="more than tensors"):
        through_disk(value)


@pytest.mark.parametrize(
    "value", [np.array([{}]), np.random.default_rng(), collections.namedtuple("Pair", "a")(1), pickle]
)
def test_anything_else_is_refused_with_its_path(value):
    with pytest.raises(UsageError, match=rf"x\['a'\]\[1\] is a {type(value).__name__}"):
        pack({"a": collections.deque([0, value])}, "x")


def test_an_unsavable_state_is_refused_at_start_up():
    error = refused("train", *POINTS, "+policy.mine={_target_:ordinary.Smoothed,also:true}", "run_dir=run")
    assert "policies['mine']['state']['more'][0] is a module" in error
    assert not Path("run").exists()


RESTLESS = (
    *OWN,
    "model._target_=ordinary.Codebook",
    "+policy.smoothed._target_=ordinary.Smoothed",
    "+task.loss._target_=ordinary.RunningMean",
    SIGNALLER,
)


@pytest.mark.many_runs
def test_the_start_up_check_leaves_no_trace_and_a_resume_restores_all(monkeypatch):
    train(*RESTLESS, "run_dir=run")
    data = Points(90, 0)
    first = ordinary.RunningMean()(seeded(ordinary.Codebook)(data.points[:16]), data.labels[:16])
    assert values("run", "train/loss_step")[0] == pytest.approx(first.item(), rel=1e-6)
    stop_and_resume(monkeypatch, 8, *RESTLESS, like="run")
    assert (
        json.loads(command("evaluate", "run", "--checkpoint", "last").out)["val/loss"]
        == values("run", "val/loss")[-1]
    )
    assert "_extra_state" in refused("export", "run", "weights.safetensors")


THAWING = (
    "+policy.thaws._target_=ordinary.Thaws",
    "+model.frozen=true",
    "+model.dropout=true",
    "+model.buffer=true",
)


def test_a_resume_restores_modes_and_requires_grad(monkeypatch):
    run = (*OWN, "model._target_=ordinary.Assorted", *THAWING, SIGNALLER)
    train(*run, "run_dir=run")
    assert state("run")["shared"]["model"]["stem.1.num_batches_tracked"] == 9
    stop_and_resume(monkeypatch, 4, *run, like="run")


@pytest.mark.many_runs
@pytest.mark.parametrize(
    "run", [RESTLESS, (*OWN, "model._target_=ordinary.Assorted", *THAWING)], ids=["state", "flags"]
)
def test_a_rollback_restores_them_too(run):
    """From step 0 and from step 4, which the alarm leaves as it was, it must come to the same."""
    alarm = (
        "+policy.asker={_target_:toys.Asker,request:alarm,step:5}",
        "policy.spike.action=rollback",
        "policy.spike.lookback=0",
    )
    for every in (1, 100):
        train(*run, *alarm, f"policy.spike.every={every}", f"run_dir=every_{every}")
    assert values("every_100", "train/skipped_step") == [1]
    assert values("every_100", "train/loss_step") == values("every_1", "train/loss_step")


def test_a_dropped_update_leaves_a_parameter_that_forward_moves():
    skip = "+policy.asker={_target_:toys.Asker,request:skip,step:3}"
    train(
        *RESTLESS,
        skip,
        "checkpoint.every_steps=1",
        "checkpoint.keep_last=9",
        "trainer.max_steps=4",
        "run_dir=run",
    )
    second, third, fourth = (comparable(state("run", step)["shared"]["model"]["code"]) for step in (2, 3, 4))
    assert second == third != fourth


def test_dropping_the_freeze_policy_on_a_resume_thaws():
    train(
        *OWN,
        "model._target_=ordinary.Assorted",
        "+policy=freeze",
        "policy.freeze.match=head.*",
        "trainer.max_epochs=1",
        "run_dir=run",
    )
    frozen = state("run")["shared"]["model"]["head.bias"]
    train("resume=run", "policy.freeze=null", "trainer.max_epochs=2")
    assert not state("run")["shared"]["model"]["head.bias"].equal(frozen)


def test_plain_attributes_resume_beside_a_driven_one(monkeypatch):
    driven = ("+policy=exponential", "policy.exponential.target=model.gain")
    run = (*OWN, "model._target_=ordinary.Counting", *driven, SIGNALLER)
    train(*run, "run_dir=run")
    stop_and_resume(monkeypatch, 8, *run, like="run")
    data = Points(90, 0)
    first = F.cross_entropy(seeded(ordinary.Counting)(data.points[:16]), data.labels[:16])
    assert values("run", "train/loss_step")[0] == pytest.approx(first.item(), rel=1e-6)


def test_evaluate_and_the_test_restore_the_tasks_state():
    cooling = ("task=custom", "task._target_=ordinary.Cooling", "checkpoint.mode=max")
    train(*POINTS, *cooling, "+data.test={_target_:toys.Points,size:41,seed:1}", "run_dir=run")
    first = values("run", "val/loss")[0]
    assert record("run")["best"]["value"] == record("run")["metrics"]["test/loss"] == first
    assert json.loads(command("evaluate", "run").out)["val/loss"] == first


def test_a_tasks_own_parameters_are_refused_by_name_unless_they_are_a_teachers():
    own = (*POINTS, "task=custom", "task._target_=ordinary.OwnLayer")
    assert "task.heads['extra'].weight is a parameter of the task" in refused("train", *own)
    train(*own, "+task.teacher=true")
