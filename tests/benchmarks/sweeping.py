"""The benchmarks of sweeps, of their page, and of plots."""

import csv
import json
import math
import os
import random
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.measuring import ROOT, ROUNDS, compare, corpus, medians, run, trained
from steadytrain.files.io import sha256
from steadytrain.runs import checksums

TRAIN = ROOT / "src" / "train.py"


def halving():
    """Successive halving against the whole grid: 27 LSTMs of 540 steps on Tiny Shakespeare"""
    keys = {
        "optimizer.lr": "0.004,0.02,0.1",
        "model.hidden_size": "32,64,128",
        "model.dropout": "0.0,0.1,0.3",
    }
    words = [
        "-m",
        "experiment=shakespeare_fast",
        f"data.path={corpus('tinyshakespeare')}",
        "trainer.max_steps=540",
    ]
    words += ["trainer.test=false", *(f"{key}={values}" for key, values in keys.items())]
    seconds, steps, rows = {}, {}, {}
    for name, more in ("grid", ()), ("halving", ("search=halving",)):
        with tempfile.TemporaryDirectory() as sweep:
            seconds[name], _ = run(TRAIN, *words, *more, f"run_dir={sweep}")
            steps[name] = sum(json.loads(path.read_text())["step"] for path in Path(sweep).glob("*/run.json"))
            rows[name] = list(csv.DictReader(Path(sweep, "leaderboard.csv").read_text().splitlines()))
    compare(steps, "grid", "steps")
    compare({name: float(found[0]["mean"]) for name, found in rows.items()}, "grid", "val/loss")
    compare(seconds, "grid", "s")
    (same,) = (row for row in rows["grid"] if all(row[key] == rows["halving"][0][key] for key in keys))
    print(
        f"  halving's winner is number {same['rank']} of the grid, whose worst has {float(rows['grid'][-1]['mean']):.3f}"
    )


def repeat():
    """The whole process of repeating a finished sweep"""
    words = ("-m", "data=spirals", "trainer.max_steps=2", "optimizer=sgd,adamw")
    grids = {"2 jobs": ("seed=0",), "200 jobs": ("optimizer.lr=range(0.01,0.205,0.01)", "seed=range(5)")}
    results = {}
    for name, grid in grids.items():
        with tempfile.TemporaryDirectory() as sweep:
            times = [run(TRAIN, *words, *grid, f"run_dir={sweep}")[0] for _ in range(1 + ROUNDS)]
        results[name] = statistics.median(times[1:])
    compare(results, "2 jobs", "s")


def write_long_log(source, log, steps, number):
    """A made-up line for every step, and an epoch's line for every thousandth, with their checksums."""
    lines = [json.loads(line) for line in (source / "metrics.jsonl").read_text().splitlines()]
    by_step, by_epoch, noise = lines[0], lines[-1], random.Random(number)
    with log.open("w") as file:
        for step in range(1, steps + 1):
            level = 1 + number / 10 + 3 * math.exp(-5 * step / steps)
            for line in (by_step, by_epoch) if step % 1000 == 0 else (by_step,):
                made_up = {tag: level * (1 + noise.random() / 20) for tag in line if "/" in tag}
                file.write(json.dumps({**line, "step": step, **made_up}) + "\n")
    checksums.add_to_list(log, map(checksums.checksum_of, log.read_bytes().splitlines()))


def write_long_runs(source, folder, runs, steps):
    """Runs in pairs of seeds. Making a log up is slow, so all but the first ten have copies."""
    config, ended = (source / "config.yaml").read_text(), checksums.read_json(source / "run.json")
    for number in range(runs):
        copy = folder / f"run{number}"
        if number < 10:
            shutil.copytree(source / "checkpoints", copy / "checkpoints")
            write_long_log(source, log := copy / "metrics.jsonl", steps, number)
            sizes = {log.name: log.stat().st_size}
            checksums.write_json(
                copy / "run.json", ended | {"step": steps, "log_sizes": sizes, "log_checksum": sha256(log)}
            )
        else:
            shutil.copytree(folder / f"run{number % 10}", copy)
        (copy / "config.yaml").write_text(
            config.replace("seed: 0", f"seed: {number % 2}\nwidth: {number // 2}", 1)
        )
    os.sync()  # or the disk would still be busy while the report is timed


def report():
    """The page of 200 runs of 100,000 steps, with every step logged, beside parsing their lines on one core"""
    from browsing import open_page

    with (
        trained("experiment=smoke", "trainer.log_every=1") as (_, source, _),
        tempfile.TemporaryDirectory() as scratch,
    ):
        write_long_runs(source, Path(scratch), 200, 100_000)
        runs, output = sorted(Path(scratch).iterdir()), Path(scratch, "page.html")
        seconds, _ = run("-m", "steadytrain", "report", *runs, "--output", output)
        started = time.perf_counter()
        for line in (runs[0] / "metrics.jsonl").open():
            json.loads(line)
        parsing = len(runs) * (time.perf_counter() - started)
        compare({"json.loads alone": parsing, "the report": seconds}, "json.loads alone", "s")
        print(f"  the page has {output.stat().st_size / 1e6:.1f} MB")
        with open_page(output) as page:
            page.show("train/loss_step")
            actions = {
                "opening": lambda: (page.browser.reload(), page.show("train/loss_step")),
                "log scale": lambda: page.choose("scale", "log"),
                "each repeat": lambda: page.choose("bands", False),
                "smoothing": lambda: page.choose("smoothing", "0.5"),
                "time axis": lambda: page.choose("axis", "time"),
                "zoom": lambda: page.zoom("train/loss_step"),
            }
            for name, act in actions.items():
                started = time.perf_counter()
                act()
                print(f"  {name:<22}{time.perf_counter() - started:>10.2f} s")


def plots():
    """The longest of 20,000 steps of an MLP, with a memory plot every 5 s and with none"""
    words = ("data=spirals", "trainer.steps_per_epoch=20000", "trainer.max_epochs=1", "trainer.log_every=1")

    def longest(*more):
        with trained(*words, *more) as (_, folder, _):
            lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()[100:])
            return 1000 * max(line.get("time/step", 0) for line in lines)

    for label, threads in ("one thread", 1), ("all cores", "null"):
        contestants = {
            name: partial(longest, f"trainer.threads={threads}", f"policy.memory.plot_seconds={seconds}")
            for name, seconds in (("no plot", 1000), (f"plots, {label}", 5))
        }
        compare(medians(contestants), "no plot", "ms")
