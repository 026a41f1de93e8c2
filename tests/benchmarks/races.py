"""Training speed, beside another way to do the same work."""

import os
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from operator import truediv
from pathlib import Path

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
    corpus,
    last_epoch,
    medians,
    result_of,
    trained,
)

RELEASE = os.environ.get("RELEASE", "a34884a")


def _loop(noise, peers=("bare", "ignite", "accelerate", "lightning")):
    turns = (
        f"+data.train.noise=[{noise}]",
        f"+policy.yardstick.noise=[{noise}]",
        f"+policy.yardstick.names=[{','.join(peers)}]",
        "trainer.steps_per_epoch=1000",
        f"trainer.max_epochs={10 * ROUNDS + 1}",
    )
    with trained(*MLP, YARDSTICK, *turns, **ONE_THREAD) as (_, _, (_, *epochs)):
        times = {name: [line[f"time/{name}_step_us"] for line in epochs] for name in peers}
        times["ours"] = [1e6 / 1000 * line["time/epoch"] for line in epochs]
    # Each turn is set against the bare loop's beside it: the machine's speed changes by more than they differ.
    ratios = {name: statistics.median(map(truediv, turns, times["bare"])) for name, turns in times.items()}
    compare(
        {name: ratio * statistics.median(times["bare"]) for name, ratio in ratios.items()}, "bare", "µs/step"
    )


def loop():
    """Cost of the loop: MLP 32-64-10, batch 16, an ordinary Dataset, torch's fused AdamW, one thread"""
    _loop("")


def noisy_loop():
    """The same, where each sample draws from torch's generator; and then from Python's and NumPy's too"""
    _loop("torch")
    _loop("torch,numpy,python", peers=("bare",))


def cola():
    """DistilBERT on CoLA, batch 32, AdamW: the first 100 steps, against Hugging Face's Trainer"""
    ours = (
        "experiment=cola",
        f"data.path={corpus('cola')}",
        "trainer.steps_per_epoch=100",
        "trainer.max_epochs=1",
    )
    step = partial(last_epoch, "time/train", *ours, "trainer.validation_batches=1")
    contestants = {
        "Trainer": result_of("trainers.cola", corpus("cola"), 100, False),
        "Trainer at its best": result_of("trainers.cola", corpus("cola"), 100, True),
        "ours": step,
        "ours, float32": partial(step, "trainer.precision=fp32"),
    }
    compare(medians(contestants), "Trainer", "s")


def awd_lstm():
    """experiment=awd_lstm_ptb against an earlier commit, which RELEASE names"""
    with tempfile.TemporaryDirectory() as scratch:
        if (archive := subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)).returncode:
            print(f"  This clone has no commit {RELEASE}.")
            return
        subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
        (text := Path(scratch, "text")).mkdir()
        shutil.copy(corpus("ptb") / "ptb.train.txt", text)
        (text / "ptb.valid.txt").write_text((corpus("ptb") / "ptb.valid.txt").read_text()[:1000])
        short = (
            "experiment=awd_lstm_ptb",
            f"data.path={text}",
            "trainer.steps_per_epoch=8",
            "trainer.max_epochs=2",
        )
        for precision in ("fp32", "bf16"):
            speed = partial(last_epoch, "speed/tokens_per_second", *short, f"trainer.precision={precision}")
            earlier = partial(speed, project=Path(scratch), PYTHONPATH=f"{scratch}/src")
            compare(
                medians({f"{RELEASE}, {precision}": earlier, "ours": speed}),
                f"{RELEASE}, {precision}",
                "tokens/s",
            )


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
        ("benchmarks.baselines.shakespeare", folder),
        ("shakespeare_transformer", "shakespeare_fast", "shakespeare"),
        folder,
        "val/loss",
    )


def ptb():
    """PTB against one epoch of the 2 x 200 LSTM with dropout 0.2"""
    _race(("benchmarks.baselines.ptb", corpus("ptb"), 0.2), ("ptb_fast",), corpus("ptb"), "val/ppl")


def adaptive():
    """One epoch of experiment=ptb_best, with the whole softmax and with the adaptive one"""
    epoch = (
        "experiment=ptb_best",
        f"data.path={corpus('ptb')}",
        "trainer.max_epochs=1",
        "trainer.test=false",
    )
    for cutoffs in ("null", "[2000,4500]"):
        with trained(*epoch, f"model.adaptive_cutoffs={cutoffs}") as (_, _, (line,)):
            print(
                f"  {cutoffs:<14}{line['speed/tokens_per_second']:>8,.0f} tokens/s, val/ppl {line['val/ppl']:.1f}"
            )


def whole_runs():
    """The time of the Penn Treebank's experiments, projected from 100 steps and a validation"""

    def minutes(name, steps):
        epochs = OmegaConf.load(ROOT / "conf" / "experiment" / f"{name}.yaml").trainer.max_epochs
        short = ("trainer.steps_per_epoch=100", "trainer.max_epochs=1", "trainer.test=false")
        with trained(f"experiment={name}", f"data.path={corpus('ptb')}", *short) as (_, _, (line,)):
            return epochs * (line["time/train"] / 100 * steps + line["time/validation"]) / 60

    steps_of_an_epoch = {"zaremba_small": 2324, "ptb": 690, "ptb_best": 554}
    contestants = {name: partial(minutes, name, steps) for name, steps in steps_of_an_epoch.items()}
    compare(medians(contestants), "zaremba_small", "minutes")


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
