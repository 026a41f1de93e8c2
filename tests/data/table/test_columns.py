"""No data is dropped. What is ambiguous is refused, and each setting that the refusal offers works."""

import csv
import datetime
import io
import json
import random
import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch

from helpers import COMMON, command, refused, train
from steadytrain.contracts import Shard
from steadytrain.data.table import Table
from steadytrain.errors import UsageError

DRAW = random.Random(0)
NOISE = [round(DRAW.gauss(0, 1), 3) for _ in range(120)]
PLAIN = {"x": NOISE, "y": ["yes" if x > 0 else "no" for x in NOISE]}
TRAIN = ("data=table", "data.path=t.csv", "data.target=y", "trainer.max_steps=1", "policy=[]", *COMMON[1:])


def write(path="t.csv", **columns):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def read(path="t.csv", **settings):
    """Returns the inputs and the targets in the file's order, and the facts."""
    data = Table(**{"path": path, "target": "y", "valid_fraction": 0, "batch_size": 10**6, **settings})
    data.prepare()
    batch = next(data.stream("train", 0, Shard()))
    return *(tensor[torch.tensor(batch.samples).argsort()] for tensor in batch.data), data.facts()


def width_with(column, name="c", **settings):
    write(**PLAIN, **{name: list(column)})
    return read(**settings)[2]["input_size"] - 1


def offered(message):
    return [shlex.split(words) for words in re.findall(r"^  (\S.*?)  # ", message, re.M)]


@pytest.mark.parametrize(
    ("name", "column", "width"),
    [
        ("year", range(1900, 2020), 1),
        ("season", range(1900, 2020), 1),
        ("season", [f"{2009 + at % 5}-{10 + at % 5}" for at in range(120)], 5),
        (
            "seen",
            [f"2024-{1 + at // 10:02}-{1 + at % 10 * 3:02} {at * 7 % 24:02}:00" for at in range(120)],
            5,
        ),
        ("dose", range(1, 121), 1),
        ("PassengerId", range(1, 121), 0),
        ("ticket", [f"{'PC ' * (at % 4 == 0)}{10_000 + at * 7919 % 9000}" for at in range(120)], 0),
        ("genotype", ["AABB", "AaBb", "aabb", "AAbb"] * 30, 4),
        ("genotype", ["AA", "Aa", "aa"] * 40, 3),
        ("smokes", ["Yes", "YES", "no", "No"] * 30, 2),
        ("town", ["Paris", "Rome"] * 59 + ["PARIS", "rome"], 2),
        ("country", ["NA", "DE", "", "FR"] * 30, 4),
    ],
)
def test_a_column_keeps_all_that_it_says(name, column, width):
    assert width_with(column, name) == width


def test_short_codes_can_be_joined_across_case_too():
    write(x=NOISE, y=["Y", "y", "N", "n"] * 30)
    assert read(ignore_case="y")[1].tolist() == [1, 1, 0, 0] * 30


def test_every_category_has_an_input_of_its_own():
    write(shop=[f"shop {at % 300}" for at in range(900)], y=[at % 2 for at in range(900)])
    inputs = read()[0]
    assert (inputs.shape[1], len(inputs.unique(dim=0)), inputs.sum(1).unique().tolist()) == (300, 300, [1])


AMBIGUOUS = {
    "a class named NA": ({"x": NOISE, "y": ["EU", "NA", "AS"] * 40}, ["2 categories", "3 categories"]),
    "prices": (
        {"x": NOISE, "y": [100 * (at % 30) for at in range(120)]},
        ["target: numbers", "30 categories"],
    ),
    "letter case": ({**PLAIN, "c": ["Aaa", "AAA", "Baa"] * 40}, ["c: 2 categories", "c: 3 categories"]),
    "a sorted file's counter": (
        {"n": range(120), **PLAIN, "y": sorted(PLAIN["y"])},
        ["as:\n  x:", "n: numbers"],
    ),
    "odd cells": (
        {**PLAIN, "it's, $ [a]": ["?", 'n"a', *NOISE[2:]]},
        ["some missing", "categories: '-", "as:\n  x:"],
    ),
    "day or month": (
        {**PLAIN, "d": [f"{1 + at % 7}/{1 + at % 5}/2024" for at in range(120)]},
        ["%d/%m", "%m/%d"],
    ),
    "a comma": (
        {"c": [f"{1 + at % 9},{100 + at}" for at in range(120)], "y": PLAIN["y"]},
        ["from 1100", "from 1.1"],
    ),
}


@pytest.mark.many_runs
@pytest.mark.parametrize("case", AMBIGUOUS)
def test_each_choice_of_a_refusal_gives_its_reading(case):
    columns, readings = AMBIGUOUS[case]
    write(**columns)
    choices = offered(refused("train", *TRAIN, "data.time=false"))
    for words, reading in zip(choices, readings, strict=True):
        assert reading in train(*TRAIN, "data.time=false", *words, f"run_dir={readings.index(reading)}").err


def test_a_choice_keeps_what_the_setting_had_and_never_drops_the_target():
    write(x=NOISE, y=["-", "?", *NOISE[2:]])
    with pytest.raises(UsageError) as caught:
        read(target_kind="number", missing="-")
    assert offered(str(caught.value)) == [['data.missing=["-","?"]']]


@pytest.mark.parametrize(
    ("spelling", "months"),
    [("%Y-%m", 1), ("%b %Y", 1), ("%B %Y", 1), ("%m/%Y", 1), ("%b-%y", 1), ("%YM%m", 1), ("%d/%m/%y", 9)],
)
def test_months_and_short_years_are_the_dates_that_they_stand_for(spelling, months):
    days = [
        datetime.date(1931 + at * months // 12, at * months % 12 + 1, 1 if months == 1 else 20)
        for at in range(120)
    ]
    write(day=days, y=PLAIN["y"])
    expected = read()[0]
    write(day=[day.strftime(spelling) for day in days], y=PLAIN["y"])
    # Another century has the same order, and nearly the same distances.
    torch.testing.assert_close(read()[0][:, 0], expected[:, 0], atol=1e-3, rtol=0)


def test_a_stated_format_makes_dates_of_the_columns_that_have_it():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(3 * at) for at in range(120)]
    write(day=days, other=days[::-1], y=PLAIN["y"])
    expected = read()[0]
    write(day=[f"{day:%Y%m%d}" for day in days], other=days[::-1], y=PLAIN["y"])
    assert torch.equal(read(date_format="%Y%m%d")[0], expected)


def test_an_outlier_does_not_flatten_the_other_values():
    write(**PLAIN)
    clean = read()[0]
    write(x=[1e12, *NOISE[1:]], y=PLAIN["y"])
    inputs = read()[0]
    torch.testing.assert_close(inputs[1:], clean[1:], atol=0.1, rtol=0)
    assert inputs[1:].max() < inputs[0] < 40


def test_a_workbook_and_json_give_what_the_csv_file_gives():
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(at * 37 % 200) for at in range(120)]
    columns = {
        **PLAIN,
        "day": days,
        "count": [None, *(at % 7 for at in range(119))],
        "code": ["007", "010"] * 60,
    }
    write(**columns)
    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    lines = (
        json.dumps({key: one for key, one in row.items() if one is not None}, default=str) for row in records
    )
    Path("t.jsonl").write_text("\n".join(lines))
    Path("t.json").write_text(json.dumps(records, default=str, indent=1))
    book = openpyxl.Workbook()
    book.active.append(["Notes on y"])
    sheet = book.create_sheet("Data")
    for row in ["A title"], [], [None, *columns], *([None, *row.values()] for row in records):
        sheet.append(row)
    book.save("t.xlsx")
    for path in ("t.jsonl", "t.json", "t.xlsx"):
        torch.testing.assert_close(read(path)[:2], read()[:2], rtol=0, atol=0)

    book.copy_worksheet(sheet).title = "Old data"
    sheet["B9"] = "wide"
    book.save("t.xlsx")
    with pytest.raises(UsageError, match='sheet="Old data"'):
        read("t.xlsx")
    with pytest.raises(UsageError, match="sheet 'Data', row 9, column 'x': 'wide'"):
        read("t.xlsx", sheet="data")
    assert len(read("t.xlsx", sheet="Old data")[0]) == 120
    Path("t.jsonl").write_text('{"x": 1, "y": 2}\n\n{"x": 1')
    with pytest.raises(UsageError, match="line 3 is not JSON"):
        read("t.jsonl")


def test_ucis_test_file_is_the_test_split():
    Path("census").mkdir()
    Path("census/adult.data").write_text("".join(f"{x}, {y}\n" for x, y in zip(*PLAIN.values(), strict=True)))
    Path("census/adult.test").write_text("|1x3 Cross validator\n1.5, yes.\n-1.5, no.\n")
    data = Table(path="census", target="y", columns=["x", "y"])
    data.prepare()
    assert data.facts()["class_names"] == ["no", "yes"]
    assert sorted(next(data.stream("test", 0, Shard())).data[1].tolist()) == [0, 1]


@pytest.mark.many_runs
def test_predict_bounds_strange_values_and_offers_only_its_own_flags():
    days = [f"{13 + at % 15}/{1 + at // 15}/2023" for at in range(120)]
    write(day=days, x=NOISE, y=[10 * x + at / 10 for at, x in enumerate(NOISE)])
    train(*TRAIN, "task=regression", "data.time=false", "trainer.max_steps=60", "run_dir=run")

    def predicted(*flags):
        rows = csv.DictReader(io.StringIO(command("predict", "run", "new.csv", *flags).out))
        return [float(row["prediction"]) for row in rows]

    write("new.csv", day=["14/3/2023", "14/3/23", "14/3/2023", "14/3/2023"], x=[1, 1, 1e6, 1e30])
    long, short, far, farther = predicted()
    assert long == short < far == farther < 100
    assert "In 'x', 2 rows have a value far beyond" in command("predict", "run", "new.csv").err

    write("new.csv", day=days[:3], x=["", "NA", ""])
    assert "'x' of new.csv has no values" in refused("predict", "run", "new.csv")
    assert np.isfinite(predicted("--allow-empty")).all()
    for content in (
        b"day,x\n14/3/23,?\n14/3/23,1\n",
        b"day;x\n14/3/23;1,200\n",
        b"day,x\n3/4/23,1\n3/14/23,1\n",
        b"day,x,\xe9\n14/3/23,1,1\n",
    ):
        Path("new.csv").write_bytes(content)
        message = refused("predict", "run", "new.csv")
        assert "data." not in message.partition("Error")[2]
        assert predicted(*offered(message)[0])
