"""Folders of images as people have them."""

import csv
import io
import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers import COMMON, ROOT, SIGNALLER, assert_same_run, command, refused, stop_and_resume, train, values
from steadytrain.contracts import Shard
from steadytrain.data.images import ImageFolder
from steadytrain.data.images.pictures import read_image
from steadytrain.errors import UsageError
from toys import draw_bars

BARS = (
    "data=image_folder",
    "data.path=bars",
    "model.stages=2",
    "model.width=8",
    "data.batch_size=8",
    *COMMON,
)
GREY = (np.arange(60).reshape(6, 10) * 4).astype(np.uint8)


def prepared(path="bars", **settings):
    data = ImageFolder(path=path, **settings)
    data.prepare()
    return data


def test_every_mode_and_rotation_gives_the_same_picture():
    grey, exif = Image.fromarray(GREY), Image.Exif()
    exif[0x0112] = 6
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        grey.convert(mode).save(f"{mode}.png")
    grey.convert("CMYK").save("cmyk.tiff")
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(GREY.astype(np.float32) / 255).save("float.tif")
    grey.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    for path in Path().iterdir():
        assert np.array_equal(read_image(path), np.dstack([GREY] * 3)), path
    Image.new("RGBA", (2, 2)).save("clear.png")
    assert np.asarray(read_image(Path("clear.png"))).min() == 255
    Image.fromarray(GREY.astype(np.int32) * 10**6).save("counts.tif")
    with pytest.raises(UsageError, match="on no known scale"):
        read_image(Path("counts.tif"))


def test_litter_is_passed_over_and_splits_are_found_in_any_case():
    draw_bars("bars", 3, splits=("Train", "val"))
    clean = prepared()
    for name in (
        "Train/.DS_Store",
        "Train/lying/._0.png",
        "Train/.checkpoints/a.png",
        "__MACOSX/a.png",
        "val/lying/Thumbs.db",
    ):
        Path("bars", name).parent.mkdir(exist_ok=True)
        Path("bars", name).write_text("litter")
    Path("bars/Train/lying/loop").symlink_to(Path("bars/Train/lying").absolute())
    assert (prepared().checksums(), prepared().facts()) == (clean.checksums(), clean.facts())
    shutil.rmtree("bars/val/lying")
    Path("bars/val/standing").rename("bars/val/Standing")
    shutil.copytree("bars/val/Standing", "bars/test")
    data = prepared()
    assert (data.splits, data.facts()["class_names"]) == (["train", "valid"], ["lying", "standing"])
    assert next(data.stream("valid", 0, Shard())).data[1].tolist() == [1, 1, 1]
    Path("bars/val/Standing").rename("bars/val/leaning")
    with pytest.raises(UsageError, match="'leaning', which has no training images"):
        prepared()


def test_a_class_may_be_named_train():
    draw_bars("bars", 5)
    Path("bars/lying").rename("bars/train")
    assert prepared().facts()["class_names"] == ["standing", "train"]


def test_a_splits_folder_may_have_a_longer_name():
    draw_bars("bars", 3, splits=("training_set", "seg_test"))
    data = prepared()
    assert (data.splits, data.facts()["class_names"]) == (["train", "valid", "test"], ["lying", "standing"])
    Path("bars/seg_test").rename("bars/bus")
    assert prepared().facts()["class_names"] == ["bus", "training_set"]


def test_damaged_and_oversized_images_are_named_before_training():
    draw_bars("bars", 4)
    prepared()
    Path("bars/lying/4.JPG").write_bytes(Path("bars/lying/4.JPG").read_bytes()[:-40])
    Path("bars/lying/page.png").write_text("<html>")
    Image.new("1", (10_000, 9000)).save("bars/standing/huge.png")
    said = refused("train", *BARS, "run_dir=run")
    assert all(
        one in said for one in ("4.JPG cannot be read", "page.png cannot be read", "huge.png is past a limit")
    )
    assert not Path("run").exists()


def test_only_training_is_augmented_and_anew_in_each_pass():
    draw_bars("bars", 5)

    def passes(split, **settings):
        stream = prepared(**settings).stream(split, 0, Shard())
        return [
            batch.data[0][torch.tensor(batch.samples).argsort()] for batch in (next(stream), next(stream))
        ]

    for augment in (True, "flip", ["crop"], "shift"):
        assert not torch.equal(*passes("train", augment=augment))
    assert torch.equal(*passes("train", augment=False))
    assert torch.equal(*passes("valid", augment=True))


@pytest.mark.many_runs
def test_images_train_resume_and_predict(monkeypatch):
    draw_bars("bars")
    overrides = (
        *BARS,
        SIGNALLER,
        "trainer.max_epochs=6",
        "data.augment=true",
        "checkpoint.every_epochs=null",
    )
    train(*overrides, "run_dir=straight")
    stop_and_resume(monkeypatch, 6, *overrides, like="straight")
    rows = list(csv.DictReader(io.StringIO(command("predict", "stopped", "bars").out)))
    assert [row["file"] for row in rows[:6]] == [
        f"lying/{name}" for name in ("0.png", "2.bmp", "4.JPG", "6.png", "8.bmp", "10.JPG")
    ]
    held_out = json.loads(Path("stopped/data/valid.json").read_text())
    truths = [
        float(row[f"probability_{Path(row['file']).parent}"]) for row in rows if row["file"] in held_out
    ]
    assert -np.log(truths).mean() == pytest.approx(min(values("stopped", "val/loss")), rel=1e-3)
    assert np.mean([row["file"].startswith(row["prediction"]) for row in rows]) > 0.9
    Image.fromarray(GREY).save("bars/lying/0.png")
    assert "data has changed" in refused("evaluate", "stopped")


@pytest.mark.processes
def test_workers_change_no_result():
    draw_bars("bars")
    for workers in (0, 2):
        train(
            *BARS,
            "trainer.max_epochs=3",
            "data.augment=true",
            "data.sampler=balanced",
            f"data.num_workers={workers}",
            f"run_dir={workers}",
        )
    assert_same_run("0", "2")


def save_deep_colour(path, values):
    """Pillow cannot write 16-bit colour."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_sixteen_bit_files_are_scaled_by_the_bits_in_use(bits):
    levels = np.arange(256).reshape(16, 16)
    deep = (levels * (2**bits - 1) / 255).round().astype(np.uint16)
    Path("p/dim").mkdir(parents=True), Path("p/bright").mkdir()
    Image.fromarray(deep).save("p/bright/grey.tif")
    save_deep_colour("p/bright/colour.png", np.dstack([deep] * 3))
    Image.fromarray(np.where(levels == 255, 65535, deep // 5).astype(np.uint16)).save("p/dim/hot pixel.png")
    batch = next(prepared("p", valid_fraction=0, augment=False).stream("train", 0, Shard()))
    colour, grey, dim = (batch.data[0][torch.tensor(batch.samples).argsort()] + 1) * 127.5
    for found in colour, grey:
        np.testing.assert_allclose(found, np.stack([levels] * 3), atol=1e-3)
    np.testing.assert_allclose(dim[0, :-1], levels[:-1] / 5, atol=1)


def test_a_wide_picture_keeps_its_sides():
    for name, column in ("left", 0), ("right", -1):
        Path("p", name).mkdir(parents=True)
        pixels = np.zeros((8, 40), np.uint8)
        pixels[:, column] = 255
        Image.fromarray(pixels).save(f"p/{name}/0.png")
    train(
        "data=image_folder",
        "data.path=p",
        "data.valid_fraction=0",
        "trainer.max_steps=30",
        "checkpoint.metric=train/loss",
        "checkpoint.every_epochs=null",
        *COMMON,
        "run_dir=run",
    )
    assert values("run", "train/loss")[-1] < 0.1


def test_a_stored_run_predicts_as_it_did():
    """It has wide pictures, a large JPEG and a 12-bit one, all of which a new run would read otherwise."""
    shutil.copytree(ROOT / "tests/fixtures/format_2_images", "old")
    before, now = Path("old/predicted.csv").read_text(), command("predict", "old/run", "old/pictures").out
    found, expected = (np.loadtxt(text.splitlines()[1:], delimiter=",", usecols=2) for text in (now, before))
    np.testing.assert_allclose(found, expected, atol=2e-6)
