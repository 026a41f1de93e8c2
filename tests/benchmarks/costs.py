"""The time, memory and disk of what goes on around the steps."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from omegaconf import OmegaConf

from benchmarks.measuring import (
    MLP,
    ONE_THREAD,
    ROOT,
    ROUNDS,
    UNSCORED,
    YARDSTICK,
    call,
    compare,
    last_epoch,
    medians,
    result_of,
    run,
    trained,
)


def startup():
    """From the start of the process: to the end of `import torch`, and of experiment=smoke's first step"""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def first_step():
        started = time.time()
        with trained("experiment=smoke") as (_, folder, _):
            return (
                EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss_step")[0].wall_time
                - started
            )

    compare(
        medians({"import torch": lambda: run("-c", "import torch")[0], "ours": first_step}, 2 * ROUNDS - 1),
        "import torch",
        "s",
    )


def locating():
    """`verify` of experiment=smoke, as a whole process: as it stands, and where it has to locate an edit"""
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "fork")
        for name in "src", "conf":
            shutil.copytree(ROOT / name, project / name)
        model, source = project / "src/steadytrain/models/awd_lstm.py", {"PYTHONPATH": str(project / "src")}
        text, penalty = model.read_text(), "self.alpha * dropped.float().square().mean()"
        edits = {
            "no edit": (penalty, None),
            "a change": (f"1.01 * {penalty}", "change"),
            "rounding, to the last step": (
                "self.alpha * (dropped.float().square() / dropped.numel()).sum()",
                "rounding",
            ),
        }

        def verify(edited, kind):
            model.write_text(text.replace(penalty, edited))
            started, words = (
                time.perf_counter(),
                [sys.executable, "-m", "steadytrain", "verify", folder, "--json"],
            )
            done = subprocess.run(words, capture_output=True, text=True, env=os.environ | source)
            assert json.loads(done.stdout).get("kind") == kind, done.stderr
            return time.perf_counter() - started

        with trained("experiment=smoke", project=project) as (_, folder, _):
            compare(medians({name: partial(verify, *edit) for name, edit in edits.items()}), "no edit", "s")


def checkpoint():
    """Stall of training for a checkpoint of 300 MB"""
    stalls, plain, added = result_of("probes.checkpoint_stall")()
    results = {
        "torch.save + fsync": statistics.median(plain),
        "ours": statistics.median(stalls),
        "ours, the first": stalls[0],
    }
    compare({name: 1000 * seconds for name, seconds in results.items()}, "torch.save + fsync", "ms")
    print(f"  memory added: {added:.0f} MB")


def frozen():
    """A frozen model of 1 GB with a small trained head: 3 epochs, the test, and then a resume"""
    model = (
        "data=spirals",
        "model=custom",
        "model._target_=benchmarks.probes.FrozenBody",
        "trainer.max_epochs=3",
    )
    for label, megabytes, more in (
        ("no frozen part", 0, ()),
        ("1 GB frozen", 1000, ()),
        ("1 GB of buffers", 1000, ("+model.as_buffers=true",)),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            first = result_of(
                "probes.peak_megabytes", *model, f"+model.megabytes={megabytes}", *more, f"run_dir={folder}"
            )()
            line = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
            again = result_of(
                "probes.peak_megabytes", f"resume={folder}", f"run_dir={folder}", "trainer.max_epochs=4"
            )()
            last, whole = (
                sum(file.stat().st_size for file in one.rglob("*"))
                for one in (max(folder.glob("checkpoints/*")), folder)
            )
        print(
            f"  {label:<18}peak {first:,.0f} MB, on resume {again:,.0f} MB; a checkpoint {last / 1e3:,.0f} kB, "
            f"the folder {whole / 1e6:,.0f} MB; {1e3 * line['time/avg_train_step']:.2f} ms a step"
        )


def table():
    """A CSV file of 50 columns: the whole process of a run of one step, and its peak memory"""
    for rows in (1000, 250_000, 1_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "table.csv")
            call("benchmarks.probes.write_table", path, rows)
            one_step = (
                "data=table",
                f"data.path={path}",
                "data.target=label",
                "trainer.max_steps=1",
                "trainer.validate=false",
            )
            seconds, peak = call("benchmarks.probes.peak_megabytes", *one_step)
            print(f"  {rows:>9,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, {peak:,.0f} MB")


def kept():
    """A step of the MLP with a whole save after it, as a mean over the last 1,000 of 2,000"""
    every_step = (*MLP, *UNSCORED, "checkpoint.every_steps=1", "trainer.steps_per_epoch=1000")
    contestants = {
        f"{count} kept": partial(last_epoch, "time/epoch", *every_step, f"checkpoint.keep_last={count}")
        for count in (2, 1000)
    }
    compare(medians(contestants), "2 kept", "ms")


def recorder():
    """The flight recorder's share of the default run's first 5 epochs"""
    print(f"  {result_of('probes.recorder_share')():.2%}")


def flat():
    """200,000 steps of the MLP, by tenths"""
    long = (
        *MLP,
        "trainer.max_epochs=50",
        "checkpoint.keep_last=50",
        YARDSTICK,
    )
    with trained(*long, **ONE_THREAD) as (_, folder, epochs):
        sizes = [
            sum(file.stat().st_size for file in path.iterdir())
            for path in sorted(folder.glob("checkpoints/step_*"))
        ]
    rows = {
        "µs per step": [1e6 / 4000 * line["time/epoch"] for line in epochs],
        "% of a bare step": [1e8 / 4000 * line["time/epoch"] / line["time/bare_step_us"] for line in epochs],
        "MB of memory": [line["memory/rss_mb"] for line in epochs],
        "bytes per checkpoint": sizes,
    }
    for name, series in rows.items():
        tenths = (statistics.median(series[start : start + 5]) for start in range(0, 50, 5))
        print(f"  {name:<22}" + "".join(f"{value:>8,.0f}" for value in tenths))


def corpus_size():
    """Preparing a file of one line, and starting again from the cache"""
    for megabytes in (0.01, 100, 1000):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "text.txt")
            call("benchmarks.probes.write_text", path, megabytes)
            (first, heap), (second, _) = (
                result_of("probes.prepare_text", path, STEADYTRAIN_CACHE=scratch)() for _ in range(2)
            )
        print(f"  {megabytes:g} MB: {first:.2f} s with {heap:.0f} MB of heap; again, {second:.2f} s")


def runs():
    """The whole process of `steadytrain runs`, on copies of experiment=smoke with their own seed and rate"""
    with trained("experiment=smoke") as (_, folder, _), tempfile.TemporaryDirectory() as scratch:
        config = OmegaConf.load(folder / "config.yaml")
        for number in range(1000):
            copy = Path(scratch, str(number))
            copy.mkdir()
            for name in ("run.json", ".lock"):
                shutil.copy(folder / name, copy)
            config.seed, config.optimizer.lr, config.run_dir = number, 1 / (number + 1), str(copy)
            OmegaConf.save(config, copy / "config.yaml")

        def measure(path):
            before = sum(os.times()[2:4])
            return run("-m", "steadytrain", "runs", path)[0], sum(os.times()[2:4]) - before

        for label, path in (("1 run", folder), ("1,000 runs", scratch)):
            seconds, cpu = map(statistics.median, zip(*(measure(path) for _ in range(ROUNDS)), strict=True))
            print(f"  {label}: {seconds:.2f} s, {cpu:.2f} s of CPU time")


def growth():
    """The whole process at a usual size and at ten times that: validation rows, classes, columns and a sweep's jobs"""

    def classifier(rows, classes):
        datasets = (
            f"+data.{split}={{_target_:heavy.ManyClasses,rows:{count},classes:{classes}}}"
            for split, count in (("train", 64), ("valid", rows))
        )
        return "data=dataset", f"model.output_size={classes}", *datasets

    def wide_table(columns):
        cells = np.random.default_rng(0).normal(size=(200, columns))
        header = ",".join([*(f"x{at}" for at in range(columns)), "label"])
        np.savetxt(path, np.c_[cells, cells[:, 0] > 0], "%.3f", ",", header=header, comments="")
        return "data=table", f"data.path={path}", "data.target=label"

    def sweep(jobs):  # of 64 MB of weights each
        return (
            "-m",
            "data=spirals",
            "model.hidden_size=4000",
            "model.layers=2",
            "trainer.max_steps=1",
            f"seed=range({jobs})",
        )

    kinds = {
        "rows, of 10,000 classes": (10_000, lambda rows: classifier(rows, 10_000)),
        "classes, in 100,000 rows": (1000, partial(classifier, 100_000)),
        "columns, of 200 rows": (3000, wide_table),
        "jobs": (3, sweep),
    }
    for name, (usual, overrides) in kinds.items():
        for size in usual, 10 * usual:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "table.csv")
                seconds, peak = call(
                    "benchmarks.probes.peak_megabytes", *overrides(size), "trainer.max_epochs=1"
                )
            print(f"  {size:>7,} {name}: {seconds:.1f} s, {peak:,.0f} MB", flush=True)
