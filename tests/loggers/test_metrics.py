import math
from pathlib import Path

import pytest
import torch

from helpers import lines, record, tensorboard, train


def test_metrics_and_tensorboard_have_the_documented_tags():
    train("experiment=smoke", "run_dir=run")
    steps, epochs = lines("run", "step"), lines("run", "epoch")
    assert [line["step"] for line in steps] == list(range(1, 61))
    assert [(line["epoch"], line["step"]) for line in epochs] == [(0, 20), (1, 40), (2, 60)]
    assert {
        "train/loss_step",
        "train/loss_step/activation",
        "train/lr",
        "train/grad_norm",
        "time/step",
    } <= set(steps[0])
    timing = (
        "epoch train validation checkpoint total_batch_iter total_train_step avg_batch_iter avg_train_step"
    )
    assert {
        "speed/tokens_per_second",
        "speed/examples_per_second",
        "memory/rss_mb",
        *(f"time/{name}" for name in timing.split()),
    } <= set(epochs[0])
    last = epochs[-1]
    assert last["val/ppl"] == pytest.approx(math.exp(last["val/loss"]))
    assert last["val/bpc"] == pytest.approx(last["val/loss"] / math.log(2))
    assert (
        last["time/total_batch_iter"] + last["time/total_train_step"]
        <= last["time/train"]
        <= last["time/epoch"]
    )
    expected = {}
    for line in lines("run"):
        for tag in line.keys() - {"axis", "step", "epoch"}:
            expected.setdefault(tag, []).append((line[line["axis"]], pytest.approx(line[tag], rel=1e-6)))
    assert tensorboard("run/tensorboard") == expected
    assert Path("run/plots/memory.png").read_bytes().startswith(b"\x89PNG")
    assert record("run")["provenance"]["versions"]["torch"] == torch.__version__
    assert "epoch 2" in Path("run/train.log").read_text()
