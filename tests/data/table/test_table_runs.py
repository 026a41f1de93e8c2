"""From a table to a run, and from the run to predictions."""

import csv
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import steadytrain
from helpers import COMMON, SIGNALLER, command, record, refused, stop_and_resume, train, two_processes, values

FLOWERS = ("data=table", "data.path=flowers.csv", "data.target=kind", "trainer.max_epochs=3", *COMMON)


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def predictions(*arguments):
    return list(csv.DictReader(io.StringIO(command("predict", *arguments).out)))


@pytest.fixture
def flowers():
    random = np.random.default_rng(0)
    rows = [["width", "colour", "price", "kind"]]
    for at in range(120):
        width, colour = random.normal(at % 3), ["red", "blue"][random.integers(2)]
        rows.append(
            [
                f"{width:.3f}",
                colour,
                round(50_000 + 9000 * width + 4000 * (colour == "red")),
                ["iris", "=rose", "tulip"][at % 3],
            ]
        )
    write("flowers.csv", rows)
    return rows


@pytest.mark.many_runs
def test_predict_agrees_with_validation_without_the_source(flowers):
    train(*FLOWERS, "run_dir=run")
    best = record("run")["best"]["step"] // 6 - 1
    Path("flowers.csv").unlink()
    shutil.move("run", "moved")
    held_out = predictions("moved", "moved/data/valid.parquet")
    accuracy = np.mean([row["prediction"] == row["kind"] for row in held_out])
    assert len(held_out) == pytest.approx(24, rel=0.2)
    assert 0.5 < accuracy == values("moved", "val/accuracy")[best] < 1
    likelihoods = [float(row[f"probability_{row['kind'].lstrip(chr(39))}"]) for row in held_out]
    assert -np.log(likelihoods).mean() == pytest.approx(values("moved", "val/loss")[best], rel=1e-4)
    assert json.loads(command("evaluate", "moved").out)["val/loss"] == values("moved", "val/loss")[best]
    assert all(row["width"] == flowers[1 + int(row["row in source"])][0] for row in held_out)

    # Another order of columns and rows, another case and separator, no target, and strange cells.
    new = [
        [f"@{at}", row["price"], row["colour"], row["width"].replace(".", ",")]
        for at, row in enumerate(held_out)
    ][::-1]
    new += [["-1", "1", "green", ""], ['=HYPERLINK("x")', "1", "+red", "-0,5"]]
    Path("new.csv").write_text(
        "Title\n" + "".join(";".join(row) + "\n" for row in [["note", "PRICE", "Colour", "width"], *new])
    )
    assert "In 'colour', 2 rows" in command("predict", "moved", "new.csv", "--output", "out/new.csv").err
    found = list(csv.DictReader(Path("out/new.csv").read_text().splitlines()))
    assert [row["prediction"] for row in found[: len(held_out)]] == [
        row["prediction"] for row in held_out[::-1]
    ]
    assert [(row["note"], row["width"]) for row in found[-2:]] == [
        ("-1", ""),
        ('\'=HYPERLINK("x")', "-0,5"),
    ]
    assert {row["prediction"] for row in found} == {"iris", "'=rose", "tulip"}

    write("lacking.csv", [["width", "price"], [1, 2]])
    assert "has no column 'colour'" in refused("predict", "moved", "lacking.csv")
    write("bad.csv", [["width", "price", "colour"], [1, 2, "red"], ["wide", 2, "red"]])
    before = Path("out/new.csv").read_text()
    assert "line 3, column 'width'" in refused("predict", "moved", "bad.csv", "--output", "out/new.csv")
    assert Path("out/new.csv").read_text() == before
    assert "is the input" in refused("predict", "moved", "new.csv", "--output", "new.csv")


@pytest.mark.many_runs
def test_predict_does_not_carry_a_decimal_mark_to_another_kind_of_file(flowers):
    train(*FLOWERS, "trainer.max_epochs=1", "run_dir=run")
    Path("commas.csv").write_text("width,colour,price\n1.234,red,51000\n")
    Path("semicolons.csv").write_text("width;colour;price\n1,234;red;51.000\n")
    assert "line 2, column 'price'" in refused("predict", "run", "semicolons.csv")
    (stated,), (plain,) = (
        predictions("run", "semicolons.csv", "--decimal", "comma"),
        predictions("run", "commas.csv"),
    )
    assert stated["probability_iris"] == plain["probability_iris"]
    assert "writes CSV" in refused("predict", "run", "commas.csv", "--output", "a.parquet")
    write("flowers.csv", [[cell if cell != "iris" else "lily" for cell in row] for row in flowers])
    assert "had other classes" in train(*FLOWERS, "trainer.max_epochs=1", "init_from=run").err


def test_regression_is_reported_and_predicted_in_the_targets_units(flowers):
    train(
        *FLOWERS,
        "task=regression",
        "data.target=price",
        "trainer.max_epochs=12",
        "checkpoint.every_epochs=null",
        "run_dir=run",
    )
    errors = np.array(
        [
            float(row["prediction"]) - float(row["price"])
            for row in predictions("run", "run/data/valid.parquet")
        ]
    )
    scores = json.loads(command("evaluate", "run").out)
    expected = {
        "val/loss": (errors**2).mean(),
        "val/rmse": (errors**2).mean() ** 0.5,
        "val/mae": abs(errors).mean(),
    }
    assert {tag: scores[tag] for tag in expected} == pytest.approx(expected, rel=1e-3)
    assert 10 < scores["val/rmse"] < 1500  # the prices deviate by 12,000


@pytest.mark.many_runs
def test_a_table_resumes_exactly_and_notices_a_change(flowers, monkeypatch):
    overrides = (*FLOWERS, SIGNALLER, "data.sampler=balanced", "model.dropout=0.2")
    train(*overrides, "run_dir=straight")
    stop_and_resume(monkeypatch, 4, *overrides, like="straight")
    write("flowers.csv", flowers[:-1])
    assert "data has changed" in refused("train", "resume=stopped", "trainer.max_epochs=4")


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"{steadytrain.__name__}.data.table")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(steadytrain.data, "table", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert f"pip install '{steadytrain.__name__}[table]'" in refused("train", *FLOWERS)


@pytest.mark.processes
def test_two_processes_train_the_table_as_one_does(flowers):
    train(*FLOWERS, "model.dropout=0", "run_dir=one")
    two_processes(*FLOWERS, "model.dropout=0", "run_dir=two")
    for tag in ("val/loss", "val/mcc"):
        torch.testing.assert_close(values("two", tag), values("one", tag), rtol=1e-4, atol=0)


@pytest.mark.corpora
def test_penguins(corpora):
    train("data=table", f"data.path={corpora / 'penguins'}", "data.target=species", "run_dir=run")
    held_out = predictions("run", "run/data/valid.parquet")
    accuracy = np.mean([row["prediction"] == row["species"] for row in held_out])
    assert accuracy == json.loads(command("evaluate", "run").out)["val/accuracy"] >= 0.95
