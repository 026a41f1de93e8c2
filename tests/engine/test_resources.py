"""Memory, processes and devices: what a run takes, and gives back."""

import os
import signal
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

from faults import cap_memory
from heavy import survivors_of_a_kill
from helpers import (
    COMMON,
    OWN,
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    checkpoint_steps,
    record,
    refused,
    train,
    values,
    wait_until,
)
from steadytrain.data.table import Table, parsing
from steadytrain.engine import evaluation
from steadytrain.runs import Checkpoints, RunFolder
from swept import jobs


def test_after_running_out_of_memory_the_rerun_has_room():
    said = train(*OWN, "model._target_=heavy.ShortOfMemory", "run_dir=run", expect=1).err
    assert "could not be saved" not in said
    assert checkpoint_steps("run")[-1] == 9


def test_the_rerun_lets_a_save_on_a_slow_disk_finish(monkeypatch):
    sync, delays = os.fsync, [1.0]

    def slow_at_first(descriptor):
        sync(descriptor)
        if delays and threading.current_thread().name.startswith("checkpoint"):
            time.sleep(delays.pop())

    monkeypatch.setattr(os, "fsync", slow_at_first)
    train(*OWN, "model._target_=heavy.ShortOfMemory", "run_dir=run", expect=1)
    assert checkpoint_steps("run") == [6, 9]


@pytest.mark.processes
def test_a_sample_that_ends_the_process_costs_no_step():
    run = (*POINTS, "task._target_=heavy.DiesWhileSampling", "trainer.log_samples=1", "run_dir=run")
    Process("train", *run).wait(-signal.SIGKILL)
    assert "Resuming from step 6" in train("resume=run", "trainer.log_samples=0").err
    train(*POINTS, "run_dir=straight")
    assert values("run", "val/loss") == values("straight", "val/loss")


def test_an_optimizers_counter_is_not_cast_to_its_bfloat16_weights():
    run = (*OWN, "model._target_=heavy.InBfloat16", "optimizer=muon", "trainer.max_epochs=46")
    train(*run, "run_dir=straight")
    train(*run, "until=259", "run_dir=stopped")  # which bfloat16 cannot hold
    train("resume=stopped")
    assert_same_run("straight", "stopped")


@pytest.mark.processes
def test_a_sweep_keeps_no_earlier_model():
    Process(
        "train", "-m", *POINTS, "+policy.count._target_=heavy.CountsModels", "seed=0,1,2", "run_dir=sweep"
    ).wait(0)
    assert [values(job, "policy/count/earlier_models")[0] for job in jobs("sweep")] == [0, 0, 0]


def test_a_validation_keeps_nothing_in_the_heap_between_batches(monkeypatch):
    """One small array there can keep a block as large as the logits from being used again."""
    made, most, flatten = [], [0], evaluation.flatten

    def watched(tree):
        most[0] = max(most[0], sum(array() is not None for array in made))
        arrays = flatten(tree)
        made.extend(map(weakref.ref, arrays.values()))
        return arrays

    monkeypatch.setattr(evaluation, "flatten", watched)
    train(*POINTS, "data.eval_batch_size=1", "trainer.max_epochs=1")
    assert len(made) > 40 and most[0] == 0


@pytest.mark.parametrize("cells", [("0.25", "-1.5"), ("3", "40"), ("AA", "AG")], ids=lambda cells: cells[0])
def test_a_plain_column_is_not_tried_against_every_spelling(cells, monkeypatch):
    """Arrow compiles each of those patterns anew, which is what a wide table's time went to."""
    tried, matches = [], parsing._matches
    monkeypatch.setattr(
        parsing, "_matches", lambda *given, **more: tried.append(1) or matches(*given, **more)
    )
    rows = [[f"c{at}" for at in range(200)], *([cells[row % 2]] * 200 for row in range(30))]
    Path("wide.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    table = Table(path="wide.csv", target="c0", categorical="c0", valid_fraction=0)
    table.prepare()
    assert table.facts()["input_size"] == 199 * (2 if cells[0] == "AA" else 1)
    assert len(tried) < 20


@pytest.mark.processes
@pytest.mark.parametrize(("data", "name"), [("text", "text.jsonl"), ("parallel_text", "pairs.tsv")])
def test_a_line_without_end_is_refused_in_little_memory(data, name):
    with open(name, "w") as file:
        file.write('{"text": "a"}\t\n{"text": "')
        file.writelines(["word " * 2**20] * 60)
    process = Process("train", f"data={data}", f"data.path={name}", *COMMON, prepare=cap_memory)
    process.wait(2)
    assert f"{name}, line 2, is past a limit" in process.output


def test_an_image_size_beyond_use_is_refused():
    assert "data.size must be at most 4,096" in refused("train", "data=image_folder", "data.size=50000")


@pytest.mark.processes
@pytest.mark.parametrize(
    "more",
    [
        ("data.train={_target_:heavy.Large}", "~data.train.size", "~data.train.seed", "data.num_workers=2"),
        ("-m", "seed=0,1", "launcher=joblib"),
    ],
    ids=["loader", "joblib"],
)
def test_a_killed_run_leaves_no_worker(more):
    sizes = ("model.input_size=4", "task.input_key=input")
    process = Process(
        "train", *POINTS, SIGNALLER, *sizes, "run_dir=run", *sorted(more, key="-m".__eq__), HOLD_AT=2
    )
    wait_until(lambda: len(list(Path().glob("holding-*"))) == (2 if "-m" in more else 1))
    assert survivors_of_a_kill(process) == []


@pytest.mark.processes
@pytest.mark.parametrize("visible", ["2,3", None])
def test_a_local_submitit_job_sees_the_commands_gpus(visible, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    words = (
        "-m",
        *POINTS,
        "+policy.says._target_=heavy.SaysItsGPUs",
        "launcher=submitit_local",
        "run_dir=sweep",
    )
    Process("train", *words, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})).wait(0)
    assert Path("visible.txt").read_text() == (visible or "all")
    assert record(jobs("sweep")[0])["status"] == "completed"


def test_the_saving_thread_is_on_its_processs_gpu(monkeypatch):
    chosen = {}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: chosen.update({threading.get_ident(): gpu}))
    seen, checkpoints = [], Checkpoints(folder=RunFolder(os.getcwd()))
    summary = {"step": 1, "epoch": 0, "best": None, "metrics": {}, "cut_short": False}
    checkpoints.save(
        {"shared": {}, "rank": {}}, summary, lambda: seen.append(chosen.get(threading.get_ident()))
    )
    checkpoints.wait()
    checkpoints.close()
    assert seen == [3]
