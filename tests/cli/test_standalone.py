"""An .onnx or .pt2 file gives `predict`'s numbers, with none of our code."""

import csv
import datetime
import io
import json
import random
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn

import steadytrain
from helpers import COMMON, ROOT, command, doc_blocks, refused, train
from pretrained import tiny
from steadytrain.errors import UsageError
from toys import draw_bars

pytestmark = pytest.mark.extras


SPELLINGS = (
    "%Y-%m-%d",
    "%Y-%m-%dT%H:%M:%S.5-05:30",
    "%d/%m/%y %H:%M",
    "%b %d, %Y %I:%M %p",
    "%Y-%m",
    "%Y-W%W",
)
ALONE = "import runpy, sys; sys.modules.update(torch=None, steadytrain=None, pyarrow=None); sys.argv.pop(0); runpy.run_path(sys.argv[0])"


def manuals_script(name, *arguments):
    (script,) = (text for _, text in doc_blocks("evaluation.md") if text.startswith(f"# {name}"))
    assert len(script.splitlines()) <= 15
    Path(name).write_text(script)
    return subprocess.run([sys.executable, "-c", ALONE, name, *arguments], capture_output=True, text=True)


def predicted(run, path, prefix):
    rows = csv.DictReader(io.StringIO(command("predict", run, path).out))
    return np.array([[float(cell) for name, cell in row.items() if name.startswith(prefix)] for row in rows])


def write_mixed(path, seed, separator):
    draw, rows = random.Random(seed), []
    for _ in range(150):
        mass, when = (
            draw.uniform(-2000, 9000),
            datetime.datetime(1990, 1, 1) + datetime.timedelta(draw.uniform(0, 9000)),
        )
        spelt = f"{mass * (1 + 99 * seed * (draw.random() < 0.1)):,.2f}"
        rows.append(
            {
                "mass": draw.choice(
                    ["NA", "-999", *[spelt.translate({44: ".", 46: ","} if separator == ";" else {})] * 9]
                ),
                "town": draw.choice(
                    ["Paris", "Zürich", "", "St  John’s", "St John's", *["PARIS", "Oslo", "N/A"] * seed]
                ),
                **{
                    f"day {at}": when.strftime(one) * (draw.random() < 0.9)
                    for at, one in enumerate(SPELLINGS)
                },
                "quarter": f"Q{1 + when.month // 4} {when.year}",
                "price": round(300_000 + 20 * mass),
                "weight": "" if draw.random() < 0.1 else round(mass / 1000),
                "kind": draw.choice(["a", "=b", "c"]),
                "heavy": int(mass > 3000),
                "late": "yes" if when.year > 2000 else "no",
            }
        )
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])


@pytest.mark.processes
@pytest.mark.parametrize(
    ("separator", "prefix", "overrides"),
    [
        (",", "probability", ["data.target=kind"]),
        (";", "prediction", ["data.target=price", "task=regression", "model=mlp"]),
        (",", "prediction", ["data.target=[price,weight]", "task=regression"]),
        ("\t", "probability", ["data.target=[heavy,late]"]),
    ],
)
def test_the_manuals_script_gives_predicts_numbers_from_a_raw_file(separator, prefix, overrides):
    write_mixed("old.csv", 0, separator), write_mixed("new.csv", 1, separator)
    table = (
        "data=table",
        "data.path=old.csv",
        "data.missing=[-999]",
        "data.time=false",
        "trainer.max_epochs=3",
    )
    train(*table, *overrides, *COMMON, "run_dir=run")
    Path("old.csv").unlink()
    command("export", "run", "model.onnx")
    done = manuals_script("predict_table.py", "model.onnx", "new.csv")
    names, *rows = csv.reader(io.StringIO(done.stdout))
    expected = predicted("run", "new.csv", prefix)
    assert names in (["=b", "a", "c"], ["price"], ["price", "weight"], ["heavy", "late"]), done.stderr
    np.testing.assert_allclose(np.array(rows, float), expected, rtol=1e-5, atol=1e-5)
    assert str(ROOT).encode() not in Path("model.onnx").read_bytes()

    Path("bad.csv").write_text(Path("new.csv").read_text().replace("-999", "12 kg"))
    assert "each cell must be a number" in manuals_script("predict_table.py", "model.onnx", "bad.csv").stderr


def test_a_stored_runs_pt2_file_takes_numbers_and_indices():
    shutil.copytree(ROOT / "tests/fixtures/format_2", "old")
    command("export", "old/run", "model.pt2", "--trust")
    module = torch.export.load("model.pt2", extra_files=(extra := {"steadytrain": ""})).module()
    about, rows = (
        json.loads(extra["steadytrain"]),
        csv.DictReader(Path("old/table.csv").read_text().splitlines()),
    )
    values = [[about["categories"]["colour"].index(row["colour"]), float(row["width"])] for row in rows]
    printed = csv.reader(io.StringIO(command("predict", "old/run", "old/table.csv", "--trust").out))
    expected = np.array([row[-3:] for row in printed][1:], float)
    np.testing.assert_allclose(module(torch.tensor(values).double()).detach(), expected, atol=1e-5)
    with zipfile.ZipFile("model.pt2") as archive:
        assert not any(str(ROOT).encode() in archive.read(name) for name in archive.namelist())


@pytest.mark.processes
@pytest.mark.parametrize("kind", ["stretch", "crop", "pretrained"])
def test_an_image_of_any_size_gives_predicts_numbers(kind):
    draw_bars("bars")
    overrides = (
        tiny("resnet")
        if kind == "pretrained"
        else ("data=image_folder", "data.path=bars", f"data.fit={kind}")
    )
    train(*overrides, "trainer.max_epochs=4", *COMMON, "run_dir=run")
    command("export", "run", "model.onnx"), command("export", "run", "model.pt2")
    module = torch.export.load("model.pt2").module()
    for name, shape in {
        "a.png": (9, 31, 4),
        "b.jpg": (50, 41, 3),
        "c.jpg": (40 if kind == "crop" else 300, 400, 3),
    }.items():
        Image.fromarray(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)).save(name)
        (expected,), done = (
            predicted("run", name, "probability"),
            manuals_script("predict_image.py", "model.onnx", name),
        )
        assert json.loads(done.stdout) == pytest.approx(
            {"lying": expected[0], "standing": expected[1]}, abs=1e-5
        )
    found = module(torch.tensor(np.asarray(Image.open("c.jpg")))[None])
    assert found[0].tolist() == pytest.approx(expected, abs=1e-5)


class Pair(nn.Module):
    def __init__(self, noise=0.0):
        super().__init__()
        self.words, self.head, self.noise = nn.Embedding(9, 4), nn.Linear(6, 3), noise

    def forward(self, tokens, extra):
        logits = self.head(torch.cat([self.words(tokens).mean(1), extra], 1))
        return logits + self.noise * torch.rand_like(logits) if self.noise else logits


def fitted(model):
    rows = [
        {"tokens": torch.arange(5) + at % 3, "extra": torch.randn(2), "target": at % 3} for at in range(40)
    ]
    return steadytrain.fit("trainer.max_epochs=1", *COMMON, model=model, train=rows[:30], valid=rows[30:])


def test_a_module_of_ones_own_is_exported_with_its_inputs_names():
    run, inputs = fitted(Pair()), {"tokens": torch.randint(9, (7, 5)), "extra": torch.randn(7, 2)}
    run.export("model.onnx"), run.export("model.pt2")
    expected = run.model(**inputs).softmax(1).detach()
    (found,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {name: one.numpy() for name, one in inputs.items()}
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(*inputs.values()), expected)


@pytest.mark.many_runs
def test_an_export_that_differs_from_the_run_is_not_written():
    with pytest.raises(UsageError, match="differ from the run's"):
        fitted(Pair(noise=1.0)).export("model.pt2")
    assert not Path("model.pt2").exists()
    train("experiment=smoke", "trainer.max_steps=1", *COMMON, "run_dir=run")
    assert "to a .pt file" in refused("export", "run", "model.pt2")
