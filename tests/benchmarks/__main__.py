"""`make bench`, or `make bench ARGS="loop startup"`. ROUNDS=N sets the number of repeats."""

import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from omegaconf import OmegaConf

from benchmarks import sweeping
from benchmarks.measuring import ROOT, ROUNDS, call, compare, corpus, last_epoch, medians, run, trained

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
MLP = (
    "data=dataset",
    "+data.train._target_=benchmarks.loops.Samples",
    "data.batch_size=16",
    "model.layers=1",
    "model.output_size=10",
    "trainer.clip_norm=null",
)
ZAREMBA_STEPS = 2324  # an epoch of PTB in batches of 20 x 20
YARDSTICK = "+policy.yardstick._target_=benchmarks.probes.Yardstick"
UNSCORED = ("trainer.validate=false", "trainer.test=false", "trainer.max_epochs=2")


def result_of(function, *arguments, **environment):
    return lambda: call(f"benchmarks.{function}", *arguments, **environment)[1]


def _loop(noise, peers=("bare", "ignite", "accelerate", "lightning")):
    turns = (
        f"+data.train.noise=[{noise}]",
        f"+policy.yardstick.noise=[{noise}]",
        f"+policy.yardstick.names=[{','.join(peers)}]",
        "trainer.steps_per_epoch=1000",
        f"trainer.max_epochs={7 * ROUNDS + 1}",
    )
    with trained(*MLP, YARDSTICK, *turns, **ONE_THREAD) as (_, _, (_, *epochs)):
        results = {name: statistics.median(line[f"time/{name}_step_us"] for line in epochs) for name in peers}
        results["ours"] = statistics.median(1e6 / 1000 * line["time/epoch"] for line in epochs)
    compare(results, "bare", "µs/step")


def loop():
    """Cost of the loop: MLP 32-64-10, batch 16, an ordinary Dataset, torch's fused AdamW, one thread"""
    _loop("")


def noisy_loop():
    """The same, where each sample draws from torch's generator; and then from Python's and NumPy's too"""
    _loop("torch")
    _loop("torch,numpy,python", peers=("bare",))


def lstm():
    """Same model, same batches: PTB, 2 x 200 LSTM, batch 20, window 35, float32"""
    ours = (
        "data=ptb",
        f"data.path={corpus('ptb')}",
        "model=lstm",
        "model.dropout=0",
        "model.unigram_bias=false",
        "optimizer=sgd",
        "trainer.steps_per_epoch=40",
        *UNSCORED,
    )
    results = medians(
        {
            "torch": result_of("baselines.ptb", corpus("ptb"), 0.0, 80),
            "ours": partial(last_epoch, "speed/tokens_per_second", *ours),
        }
    )
    compare(results, "torch", "tokens/s")
    gflops_per_token = 6 * (2 * 8 * 200**2 + 200 * 10_000) / 1e9
    for library, rate in result_of("baselines.matmul_gflops")().items():
        shares = ", ".join(f"{name} {speed * gflops_per_token / rate:.0%}" for name, speed in results.items())
        print(f"  share of the {library} matrix-multiply rate, {rate:.0f} GFLOP/s: {shares}")


def seq2seq():
    """Same model: Multi30k, width 128, 2 + 2 layers, 8,000 words a side, 64 sentences, float32"""
    ours = (
        "data=multi30k",
        f"data.path={corpus('multi30k')}",
        "data.vocab_size=8000",
        "model.tied=false",
        "trainer.steps_per_epoch=60",
        *UNSCORED,
    )
    contestants = {
        "torch": result_of("baselines.multi30k", corpus("multi30k"), 30),
        "ours": partial(last_epoch, "speed/tokens_per_second", *ours),
    }
    compare(medians(contestants), "torch", "tokens/s")


def _race(baseline, experiments, folder, tag):
    """Whole processes. Each round is another seed of ours; the baseline runs in the first."""
    seconds, score = call(*baseline)
    print(f"  baseline: {seconds:.1f} s, {tag} {score:.4g}")
    for experiment in experiments:
        times, scores, incidents = [], [], 0
        for seed in range(ROUNDS):
            with trained(f"experiment={experiment}", f"data.path={folder}", f"seed={seed}") as (
                taken,
                path,
                epochs,
            ):
                times.append(taken)
                scores.append(epochs[-1][tag])
                incidents += len(list(path.glob("incidents/step_*")))
        taken, shown = statistics.median(times), ", ".join(f"{score:.4g}" for score in scores)
        print(
            f"  {experiment}: {taken:.1f} s ({taken / seconds:.3f} x baseline), mean {tag} {statistics.mean(scores):.4g} ({shown}), {incidents} incidents"
        )


def shakespeare():
    """Tiny Shakespeare against nanoGPT's CPU recipe"""
    folder = corpus("tinyshakespeare")
    _race(
        ("benchmarks.baselines.shakespeare", folder), ("shakespeare_fast", "shakespeare"), folder, "val/loss"
    )


def ptb():
    """PTB against one epoch of the 2 x 200 LSTM with dropout 0.2"""
    _race(("benchmarks.baselines.ptb", corpus("ptb"), 0.2), ("ptb_fast",), corpus("ptb"), "val/ppl")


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


def ddp():
    """Two single-threaded DDP processes against one: model=transformer, window 64"""
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1")
    for batch, steps in ((64, 16), (256, 5)):
        overrides = (
            "model=transformer",
            "data.window=64",
            f"data.batch_size={batch}",
            f"trainer.steps_per_epoch={steps}",
        )
        speed = partial(last_epoch, "speed/tokens_per_second", *overrides, *UNSCORED, **ONE_THREAD)
        one = f"one, batch {batch}"
        compare(medians({one: speed, "two": partial(speed, launcher=torchrun)}), one, "tokens/s")


def whole_runs():
    """The time of experiment=ptb and zaremba_small, projected from 100 steps and a validation"""

    def minutes(name):
        limits = OmegaConf.load(ROOT / "conf" / "experiment" / f"{name}.yaml").trainer
        short = ("trainer.steps_per_epoch=100", "trainer.max_epochs=1", "trainer.test=false")
        with trained(f"experiment={name}", f"data.path={corpus('ptb')}", *short) as (_, _, (line,)):
            steps = limits.get("steps_per_epoch", ZAREMBA_STEPS)
            return limits.max_epochs * (line["time/train"] / 100 * steps + line["time/validation"]) / 60

    compare(
        medians({name: partial(minutes, name) for name in ("zaremba_small", "ptb")}),
        "zaremba_small",
        "minutes",
    )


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


BENCHMARKS = {
    one.__name__: one
    for one in (
        loop,
        noisy_loop,
        lstm,
        seq2seq,
        shakespeare,
        ptb,
        startup,
        checkpoint,
        frozen,
        table,
        kept,
        recorder,
        ddp,
        whole_runs,
        flat,
        corpus_size,
        runs,
        sweeping.halving,
        sweeping.repeat,
        sweeping.report,
        sweeping.plots,
    )
}

if unknown := set(sys.argv[1:]) - set(BENCHMARKS):
    sys.exit(f"No benchmark is named {', '.join(unknown)}. Choose from: {' '.join(BENCHMARKS)}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"{name}. {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name]()
