from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from helpers import (
    COMMON,
    DATES,
    LANGUAGE,
    POINTS,
    assert_weights,
    lines,
    plain_batches,
    record,
    seeded,
    train,
    values,
)
from methods import GAN, PLAIN, Tuned

TEST = "+data.test={_target_:toys.Points,size:900,seed:2}"


def unlimited(overrides):
    return [one for one in overrides if not one.startswith(("trainer.max_", "trainer.log_"))]


@pytest.mark.parametrize(
    "base", [LANGUAGE, DATES, GAN, ("data=spirals", *COMMON)], ids=["text", "dates", "gan", "spirals"]
)
def test_quick_does_a_little_of_everything(base):
    train(*unlimited(base), "debug=quick", "run_dir=run")
    assert [line["step"] for line in lines("run", "epoch")] == [3, 6]
    assert len(values("run", "train/loss_step")) == 6
    assert ("test/loss" in record("run")["metrics"]) == (base is not GAN)


def test_quick_reads_two_batches_of_each_held_out_set_and_still_validates_by_step(monkeypatch):
    monkeypatch.setenv("TRACE_READS", "reads")
    train(
        *unlimited(POINTS),
        TEST,
        "debug=quick",
        "data.allow_overlap=true",  # or start-up would read these small sets, to compare them
        "trainer.validate_every=1000",
        "checkpoint.metric=val/loss_step",
        "run_dir=run",
    )
    reads = [tuple(map(int, line.split())) for line in Path("reads").read_text().splitlines()]
    assert [max(index for seed, index in reads if seed == split) for split in (1, 2)] == [31, 31]
    assert len(values("run", "val/loss_step")) == 3


def test_overfit_is_a_plain_loop_on_the_first_batch():
    train(*unlimited(PLAIN), "debug=overfit", "trainer.clip_norm=null", "trainer.max_steps=45", "run_dir=run")
    train("resume=run", "trainer.max_steps=null")
    model, (_, x, y) = seeded(Tuned), plain_batches()[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(300):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert_weights("run", model, rtol=1e-3, atol=1e-4)


def test_overfit_memorises_a_batch_of_text():
    train(
        *unlimited(LANGUAGE),
        "model=lstm",
        "model.dropout=0",
        "optimizer=adam",
        "optimizer.lr=0.03",
        "debug=overfit",
        "trainer.max_epochs=5",
        "run_dir=run",
    )
    assert values("run", "train/loss")[-1] < 0.2 < 4 < values("run", "val/loss")[-1]


@pytest.mark.many_runs
def test_anomaly_names_the_forward_line_and_otherwise_changes_nothing():
    rooted = (*PLAIN, "task.loss=toys.root_loss")
    train(*rooted, "run_dir=silent", expect=3)
    with pytest.warns(UserWarning, match=r"(?s)in root_loss.*sqrt"):
        assert "returned nan" in train(*rooted, "debug=anomaly", "run_dir=told", expect=1).err
        assert "returned nan" in train("resume=silent", "trust=true", "debug=anomaly", expect=1).err
    assert not torch.is_anomaly_enabled()
    train(*PLAIN, "run_dir=plain")
    train(*PLAIN, "debug=anomaly", "run_dir=anomaly")
    assert values("anomaly", "train/loss_step") == values("plain", "train/loss_step")
