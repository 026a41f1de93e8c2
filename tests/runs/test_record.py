"""run.json as a `RunRecord`."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from helpers import POINTS, ROOT, record, train
from steadytrain.files.trees import leaves
from steadytrain.runs import RunFolder
from steadytrain.runs.record import RunRecord, as_json

RELEASED = sorted((ROOT / "tests/fixtures").glob("**/run.json"))


def assert_nothing_is_lost(saved):
    read = RunRecord.from_json(saved)
    written = json.loads(
        json.dumps(as_json({field.name: getattr(read, field.name) for field in fields(read)}))
    )
    assert dict(leaves(saved)).items() <= dict(leaves(written)).items()


def test_the_record_holds_all_that_a_run_writes():
    train(*POINTS, "until=8", "run_dir=run")
    train("resume=run", "optimizer.lr=0.01")
    assert_nothing_is_lost(record("run"))
    (resume,) = RunFolder("run").record().resumes
    assert (resume.step, resume.changes["optimizer.lr"]["to"]) == (8, 0.01)


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_the_record_holds_all_that_a_release_wrote(path):
    assert_nothing_is_lost(json.loads(path.read_text()))


def test_a_misspelt_field_is_not_written():
    with pytest.raises(TypeError, match="staus"):
        RunFolder("run").update(staus="completed")
    assert not Path("run").exists()
