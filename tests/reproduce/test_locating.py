"""`verify` and `diff` with two versions of the code, each in processes of its own."""

import json
from pathlib import Path

import pytest

import edited
import steadytrain
from helpers import Process, fingerprint, two_processes

pytestmark = pytest.mark.processes

RUN = [word.replace("edited.", "project.") for word in edited.RUN]


def edit(names):
    source = Path(edited.__file__).read_text()
    Path("project.py").write_text(source.replace('os.environ.get("EDIT", "")', repr(names)))


def answer(*words, expect=4):
    (process := Process(*words, "--json")).wait(expect)
    found = json.loads(process.output.splitlines()[-1])
    return tuple(found.get(key) for key in ("step", "stage", "where", "kind")), process.output


@pytest.fixture(autouse=True)
def _unedited(_in_scratch_folder, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    edit("")


def test_rounding_hides_no_change_after_a_resume_and_fused_layers_do_not_mislead():
    Process("train", *RUN, "until=6", "run_dir=run").wait(0)
    Process("train", "resume=run", "optimizer.lr=0.02").wait(0)
    before = fingerprint("run")
    edit("data rounds,kernel,fused,later")
    found, told = answer("verify", "run")
    assert found == (9, "forward", "model", "change")
    assert "Before that they differ only in rounding, from step 1 on, in the batch" in told
    assert fingerprint("run") == before


def test_renaming_passes_and_a_later_change_is_found_from_a_checkpoint():
    Process("train", *RUN, "+data.test={_target_:project.Rows,size:9}", "run_dir=run").wait(0)
    edit("renamed")
    assert "other names" in answer("verify", "run", expect=0)[1]
    edit("renamed,later")
    found, told = answer("verify", "run")
    assert found == (9, "forward", "model", "change") and "from step 6" in told


def test_a_shift_in_the_random_numbers_is_traced_to_the_draw():
    Process("train", *RUN, "run_dir=run").wait(0)
    edit("draws")
    found, told = answer("verify", "run")
    assert found == (1, "forward", "model", "change")
    assert "random numbers shift" in told and "At step 2, drop" in told


def test_a_sample_of_the_second_process_is_named():
    two_processes(*RUN, "run_dir=run")
    edit("kernel,sample")
    found, told = answer("verify", "run")
    assert found == (3, "batch", "sample 37", "change"), told


def test_diff_finds_only_rounding_between_two_versions():
    Process("train", *RUN, "run_dir=a").wait(0)
    edit("kernel,fused,renamed")
    Process("train", *RUN, "run_dir=b").wait(0)
    edit("eps")  # Each run has its own code, and today's has no part.
    (process := Process("diff", "a", "b", "--locate")).wait(0)
    assert "step 1, in the forward pass, at mixer.0" in process.output
    assert "nothing but rounding up to step 12." in process.output


def test_rounding_passes_on_request_but_only_if_float64_has_shown_it():
    Process("train", *RUN, "until=3", "run_dir=run").wait(0)
    edit("float32 only,faint")
    found, told = answer("verify", "run", "--allow-rounding")
    assert found[:3] == (1, "forward", "model") and "so it does not pass" in told
    edit("kernel")
    assert answer("verify", "run", "--allow-rounding", expect=0)[0][3] == "rounding"


def test_a_change_in_validation_is_found_though_the_score_barely_moves():
    Process("train", *RUN, "until=6", "run_dir=run").wait(0)
    edit("kernel,faint eval")
    assert answer("verify", "run", "--allow-rounding")[0] == (6, "validation", "model", "change")


def test_a_change_of_the_data_is_named_though_the_model_normalises_it_away():
    edit("normalised")
    Process("train", *RUN, "until=2", "run_dir=run").wait(0)
    edit("normalised,doubled")
    assert answer("verify", "run")[0] == (1, "batch", "sample 0", "change")


def test_a_step_goes_with_the_code_that_trained_it():
    Process("train", *RUN, "until=7", "run_dir=run").wait(0)
    edit("added")
    Process("train", "resume=run").wait(0)
    (process := Process("evaluate", "run", "--checkpoint", 6)).wait(0)
    assert "has changed since step 6 was trained: project.py" in process.output
    for step, logged in zip((6, 12), steadytrain.load("run").history("val/loss"), strict=True):
        (process := Process("evaluate", "run", "--checkpoint", step, "--saved-code")).wait(0)
        assert json.loads(process.output.splitlines()[-1])["val/loss"] == logged
        assert "has changed" not in process.output


def test_a_run_that_logged_only_nan_does_not_pass_an_edit():
    edit("poison")
    Process("train", *RUN, "run_dir=run").wait(3)
    edit("poison,eps")
    assert answer("verify", "run")[0] == (1, "forward", "norm", "change")
