"""Images, text and histograms, wherever a scalar goes."""

import io

import numpy as np
import PIL.Image
import pytest
import torch

from helpers import (
    DATES,
    LANGUAGE,
    POINTS,
    SIGNALLER,
    Process,
    assert_same_run,
    state,
    stop_and_resume,
    tensorboard_media,
    train,
    values,
)
from steadytrain.boundary.media import as_logged, from_plain, to_plain
from steadytrain.contracts import Histogram, Image
from steadytrain.errors import UsageError

PLAIN = (*POINTS, "model.dropout=0.2", "+policy=ema", SIGNALLER)
SHOWN = (*PLAIN, "+policy.gallery._target_=watchers.Gallery", "task._target_=watchers.Showing")


@pytest.mark.many_runs
def test_media_reach_tensorboard_change_no_number_and_resume(monkeypatch):
    train(*PLAIN, "run_dir=plain")
    train(*SHOWN, "run_dir=run")
    assert values("run", "train/loss_step") == values("plain", "train/loss_step")
    assert values("run", "policy/gallery/bias")[-1] == state("run")["shared"]["averages"]["head.bias"][0]
    media = tensorboard_media("run")
    assert media["policy/gallery/note_step"] == [(step, f"    <b>step</b> *{step}*") for step in (4, 8, 12)]
    assert [(epoch, count) for epoch, (count, _, _) in media["policy/gallery/first"]] == [(0, 48), (1, 48)]
    assert [len(media[tag]) for tag in ("train/inputs_step", "val/inputs", "policy/gallery/noise")] == [
        12,
        2,
        2,
    ]
    noise = torch.rand(3, 4, 5, generator=torch.Generator().manual_seed(0))
    shown = np.asarray(PIL.Image.open(io.BytesIO(media["policy/gallery/noise"][1][1])))
    assert np.array_equal(shown, (255 * noise).round().permute(1, 2, 0))
    stop_and_resume(monkeypatch, 9, *SHOWN, like="run")


@pytest.mark.processes
def test_media_after_the_last_checkpoint_go_with_a_kill():
    overrides = (*SHOWN, "update._target_=watchers.Telling", "trainer.validate_every=5")
    train(*overrides, "run_dir=straight")
    Process("train", *overrides, "run_dir=killed", SIGNAL_AT=11, SIGNAL="SIGKILL").wait(-9)
    train(*overrides, "run_dir=killed")
    assert_same_run("straight", "killed")
    media = tensorboard_media("killed")
    assert [step for step, _ in media["policy/gallery/noise_step"]] == [5, 10]
    assert len(media["update/gradient_step"]) == 12


@pytest.mark.parametrize(
    ("overrides", "mark"), [(LANGUAGE, "    ["), (DATES, "    output: ")], ids=["language", "translation"]
)
def test_text_runs_log_samples(overrides, mark):
    train(*overrides, "trainer.max_steps=2", "trainer.test=false", "trainer.log_samples=2", "run_dir=run")
    ((_, text),) = tensorboard_media("run")["val/samples"]
    assert text.count(mark) == 2


def test_every_layout_of_an_image_gives_the_same_pixels():
    pixels = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
    channels_first = torch.from_numpy(pixels).permute(2, 0, 1)
    for given in (
        pixels,
        pixels / 255,
        channels_first,
        channels_first.numpy(),
        channels_first / 255,
        PIL.Image.fromarray(pixels),
    ):
        assert np.array_equal(from_plain(to_plain({"a": as_logged(Image(given), "a")}))["a"].pixels, pixels)
    grid = as_logged(Image(channels_first.expand(3, -1, -1, -1)), "a").pixels
    assert grid.shape == (14, 16, 3)
    assert np.array_equal(grid[8:13, 1:7], pixels)
    with pytest.raises(UsageError, match=r"a: an Image takes .* not \(7, 5, 6\)"):
        as_logged(Image(torch.ones(7, 5, 6)), "a")


def test_a_histogram_counts_the_finite_values():
    histogram = as_logged(Histogram([0, 0, 64, float("nan")]), "a")
    assert (histogram.values, histogram.edges) == ([2, *[0] * 62, 1], list(range(65)))
    assert sum(as_logged(Histogram(torch.ones(5)), "a").values) == 5
