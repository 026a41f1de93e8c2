"""The quick reader of metrics.jsonl, against a plain one."""

import json
import random
from pathlib import Path

import pytest

from helpers import POINTS, lines, refused, train
from steadytrain.errors import DamagedError
from steadytrain.loggers import curves
from steadytrain.runs import RunFolder


def read(run):
    found = curves.read_curves(RunFolder(run))
    return {
        tag: repr(list(zip(steps.tolist(), values.tolist(), strict=True)))
        for tag, (steps, values) in found.items()
    }


def plainly(logged):
    tags = {tag for line in logged for tag in line} - {"axis", "step", "epoch"}
    return {
        tag: repr([(float(line["step"]), float(line[tag])) for line in logged if tag in line]) for tag in tags
    }


@pytest.mark.parametrize("odd_tag", ["val/größe", 'val/"quoted"'])
@pytest.mark.parametrize("ending", ["", '{"axis": "step", "st'])
def test_tags_that_come_and_go_and_values_that_are_not_finite(odd_tag, ending):
    draw, logged = random.Random(0), []
    for step in range(1, 4000):
        tags = draw.sample(["a", "b", "c", odd_tag, f"late{step // 1500}"], draw.randint(1, 4))
        values = {tag: draw.choice([draw.gauss(0, 1e9), draw.random(), 0, "nan", "-inf"]) for tag in tags}
        logged.append({"axis": draw.choice(["step", "epoch"]), "step": step, "epoch": 0, **values})
    Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in logged) + ending)
    assert read(".") == plainly(logged)


def test_an_ended_run_is_read_in_bulk_and_a_changed_digit_is_noticed(monkeypatch):
    train(*POINTS, "run_dir=run")
    with monkeypatch.context() as patch:
        patch.delattr(curves, "read_metrics")
        assert read("run") == plainly(lines("run"))
    path = Path("run/metrics.jsonl")
    path.write_text(path.read_text().replace('"step": 3,', '"step": 4,'))
    with pytest.raises(DamagedError):
        read("run")
    assert "line 3 is damaged" in refused("report", "run")
