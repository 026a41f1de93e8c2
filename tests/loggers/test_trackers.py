"""Loggers beside TensorBoard: the protocol, and W&B and MLflow read back through their own libraries."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from helpers import POINTS, SIGNALLED, SIGNALLER, Process, assert_same_run, record, refused, train, values
from steadytrain.loggers import trackers

pytestmark = pytest.mark.extras

DIARY = "+logger.diary._target_=watchers.Diary"
RANDOM = (*POINTS, "model.dropout=0.2", SIGNALLER)
GALLERY = (
    *RANDOM,
    "+policy.gallery._target_=watchers.Gallery",
    "+data.test={_target_:toys.Points,size:9,seed:2}",
)


def diary(*kinds):
    calls = map(json.loads, Path("diary.jsonl").read_text().splitlines())
    return [call for call in calls if call[0] in kinds]


def test_a_logger_follows_resumes_and_rollbacks(monkeypatch):
    alarm = (
        "+policy.asker={_target_:toys.Asker,request:alarm,step:9}",
        "policy.spike.action=rollback",
        "policy.spike.every=4",
    )
    monkeypatch.setenv("SIGNAL_AT", "3")
    train(*RANDOM, *alarm, DIARY, "run_dir=run", expect=SIGNALLED)
    monkeypatch.delenv("SIGNAL_AT")
    train("resume=run")
    run_id = record("run")["id"]
    assert diary("open", "rewind", "close") == [
        ["open", run_id, 0.3, []],
        ["close", "interrupted", False],
        ["open", run_id, 0.3, [1, 2, 3]],
        ["rewind", 3],
        ["rewind", 4],
        ["close", "completed", True],
    ]
    assert [step for _, axis, step in diary("write") if axis == "step"] == [*range(1, 10), *range(5, 13)]


@pytest.mark.many_runs
def test_a_moved_run_keeps_its_id_and_a_copy_gets_another():
    train(*POINTS, DIARY, "trainer.max_steps=1", "run_dir=run")
    shutil.move("run", "moved")
    train("resume=moved", "trainer.max_steps=2")
    shutil.copytree("moved", "copy")
    train("resume=copy", "trainer.max_steps=3", "trust=true")
    train("resume=moved", "trainer.max_steps=3")
    first, moved, copy, again = (call[1] for call in diary("open"))
    assert first == moved == again != copy


@pytest.mark.many_runs
def test_a_failing_logger_ends_no_run_and_changes_no_number(monkeypatch):
    train(*RANDOM, "run_dir=alone")
    monkeypatch.setenv("FAIL_IN", "write")
    said = train(*RANDOM, DIARY, "run_dir=followed").err
    assert said.count("logger.diary has failed to write: ConnectionError") == 1
    assert_same_run("alone", "followed")
    assert diary("open")[-1][-1] == list(range(1, 13))  # it may catch up at the end
    monkeypatch.setenv("FAIL_IN", "open")
    monkeypatch.setattr(trackers, "_FIRST_REST_SECONDS", 0)
    assert train(*RANDOM, DIARY, "run_dir=never").err.count("has failed to open") > 10
    assert "contracts.Logger" in refused("train", *POINTS, "+logger.odd._target_=toys.Counter")


def kill_and_resume(logger):
    overrides = (*GALLERY, f"logger={logger}", "run_dir=outputs/run")
    Process("train", *overrides, SIGNAL_AT=10, SIGNAL="SIGKILL").wait(-9)
    Process("train", *overrides, SIGNAL_AT=11).wait(SIGNALLED)
    last = Process("train", "resume=outputs/run", "trainer.max_epochs=3")
    last.wait(0)
    assert "has failed" not in last.output
    return list(enumerate(values("outputs/run", "train/loss_step"), 1))


@pytest.mark.processes
def test_mlflow_has_one_run_with_each_point_once():
    import mlflow

    curve = kill_and_resume("mlflow")
    client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/outputs/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("steadytrain").experiment_id])

    def history(tag):
        return sorted((one.step, one.value) for one in client.get_metric_history(run.info.run_id, tag))

    assert history("train/loss_step") == curve
    assert history("val/loss") == list(zip((6, 12, 18), values("outputs/run", "val/loss"), strict=True))
    assert len(history("time/step")) == 18
    assert (
        run.info.status,
        run.data.params["trainer.max_epochs"],
        run.data.tags["now.trainer.max_epochs"],
    ) == ("FINISHED", "2", "3")
    assert run.data.metrics["test/loss"] == record("outputs/run")["metrics"]["test/loss"]
    assert len(client.list_artifacts(run.info.run_id, "media/policy_gallery_noise")) == 3


def wandb_records(path):
    """W&B's log is LevelDB's: after 7 bytes, pieces of records in blocks of 32 kB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, begun = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        begun, at = begun + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(begun)
            begun = b""


@pytest.mark.processes
def test_wandb_has_one_run_with_the_whole_curve():
    curve = kill_and_resume("wandb")
    records = [
        one
        for path in sorted(Path("outputs/run/wandb").glob("offline-run-*/*.wandb"))
        for one in wandb_records(path)
    ]
    assert {one.run.run_id for one in records if one.HasField("run")} == {record("outputs/run")["id"][:16]}
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in one.history.item}
        for one in records
        if one.HasField("history")
    ]
    assert (
        sorted({(row["step"], row["train/loss_step"]) for row in rows if "train/loss_step" in row}) == curve
    )
    assert {row["epoch"] for row in rows if "policy/gallery/noise/_type" in row} == {0, 1, 2}
    assert any(one.metric.step_metric == "step" for one in records)


def test_a_tracker_added_on_resume_gets_the_whole_curve_and_one_that_is_down_ends_nothing():
    import mlflow

    train(*POINTS, "run_dir=run")
    train("resume=run", "logger=mlflow", "trainer.max_epochs=3")
    client = mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")
    (run,) = client.search_runs(["1"])
    assert len(client.get_metric_history(run.info.run_id, "train/loss_step")) == 18
    said = train("resume=run", "logger.mlflow.tracking_uri=nowhere://a", "trainer.max_epochs=4").err
    assert "logger.mlflow has failed to open" in said
    assert (record("run")["status"], record("run")["step"]) == ("completed", 24)
