"""What the benchmarks share. Contestants alternate, each in a fresh process, and medians are compared."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROUNDS = int(os.environ.get("ROUNDS", 3))
ONE_THREAD = {"OMP_NUM_THREADS": "1"}
MLP = (
    "data=dataset",
    "+data.train._target_=benchmarks.loops.Samples",
    "data.batch_size=16",
    "model.layers=1",
    "model.output_size=10",
    "trainer.clip_norm=null",
)
YARDSTICK = "+policy.yardstick._target_=benchmarks.probes.Yardstick"
UNSCORED = ("trainer.validate=false", "trainer.test=false", "trainer.max_epochs=2")
INSTRUCTIONS_URL = (
    "https://raw.githubusercontent.com/rasbt/LLMs-from-scratch/"
    "28c65cdfbc3338e2e040016eea4b7fdf556e4d57/ch07/01_main-chapter-code"
)
INSTRUCTIONS_SHA256 = "7e09a9af353722ca15c18bc580f093f9c39d3178335a75177319cb1e1d163944"


def corpus(name):
    """The corpus's folder in DATA, or else in the download cache."""
    if os.environ.get("STEADYTRAIN_DATA"):
        return Path(os.environ["STEADYTRAIN_DATA"], name).absolute()
    from steadytrain import data

    if name == "cola":
        from steadytrain.data.table import CoLA

        return Path(CoLA()._locate())
    if name == "instructions":
        from steadytrain.data.download import download

        return download(name, INSTRUCTIONS_URL, {"instruction-data.json": INSTRUCTIONS_SHA256})
    source = {"ptb": data.PennTreebank, "tinyshakespeare": data.Shakespeare, "multi30k": data.Multi30k}[name]
    path = source()._locate()
    return path if path.is_dir() else path.parent


def run(*words, **environment):
    """Returns the seconds that `python WORDS` took, and what it printed."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def call(function, *arguments, **environment):
    """Calls a module's function in a fresh process. Returns the process's seconds, and the result."""
    code = f"import json, {function.rpartition('.')[0]}; print(json.dumps({function}(*json.loads({json.dumps(arguments, default=str)!r}))))"
    seconds, printed = run("-c", code, **environment)
    return seconds, json.loads(printed.splitlines()[-1])


def result_of(function, *arguments, **environment):
    return lambda: call(f"benchmarks.{function}", *arguments, **environment)[1]


@contextmanager
def trained(*overrides, launcher=(), project=ROOT, **environment):
    """Yields a run of ours: the process's seconds, its folder, and its epoch lines."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        seconds, _ = run(
            *launcher, project / "src" / "train.py", *overrides, f"run_dir={folder}", **environment
        )
        lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        yield seconds, folder, [line for line in lines if line["axis"] == "epoch"]


def last_epoch(tag, *overrides, **options):
    with trained(*overrides, **options) as (_, _, epochs):
        return epochs[-1][tag]


def medians(contestants, rounds=ROUNDS):
    results = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            results[name].append(measure())
    return {name: statistics.median(found) for name, found in results.items()}


def compare(results, baseline, unit):
    for name, value in results.items():
        figure = f"{value:,.2f}" if value < 100 else f"{value:,.0f}"
        print(f"  {name:<22}{figure:>10} {unit:<10}{value / results[baseline]:>8.3f} x {baseline}")
