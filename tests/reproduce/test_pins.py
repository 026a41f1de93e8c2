"""`pin`, and through it, what the comparison of two traces makes of each kind of edit."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from edited import RUN
from helpers import ROOT, command, refused
from steadytrain.reproduce.locate.summaries import distance, summarise

PINS = ROOT / "tests" / "pins"


@pytest.fixture(scope="module")
def pin(tmp_path_factory):
    command("pin", path := tmp_path_factory.mktemp("pin") / "net.json", "--steps", 10, *RUN)
    return path


@pytest.mark.many_runs
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("init", (0, "init", "head.bias", "change")),
        ("sample", (3, "batch", None, "change")),
        ("eps", (1, "forward", "norm", "change")),
        ("16 bits", (1, "forward", "model", "change")),
        ("added", (1, "forward", "added", "change")),
        ("mask", (1, "forward", "model", "change")),
        ("smoothing", (1, "loss", None, "change")),
        ("steep", (1, "loss", None, "change")),
        ("faint eval", (6, "validation", "model", "change")),
        ("backward", (1, "gradient", "attention", "change")),
        ("beta", (2, "update", "first.weight", "change")),
        ("rate", (1, "update", "first.weight", "change")),
        ("eval", (6, "validation", "model", "change")),
        ("draws at init", (0, "init", None, "change")),
        ("kernel", (1, "forward", "attention", "rounding")),
        ("fused adam", (1, "update", "first.weight", "rounding")),
        ("data rounds", (1, "batch", "sample 0", "rounding")),
        ("kernel,fused,renamed", (1, "forward", "mixer.0", "rounding")),
        ("kernel,fused,renamed,smoothing", (1, "loss", None, "change")),
        ("renamed,backward", (1, "gradient", "mixer.0", "change")),
        ("kernel,later", (9, "loss", None, "change")),
        ("late buffer", (8, "forward", None, "change")),
        ("kernel,late buffer", (8, "forward", None, "change")),
        ("kernel,late autocast", (5, "forward", None, "change")),
        ("kernel,gradients in 16 bits", (1, "update", None, "change")),
        ("eval in 16 bits", (6, "validation", "model", "change")),
        ("renamed", None),
        ("counter", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_kind_of_edit_gets_its_stage_place_and_kind(pin, monkeypatch, edit, expected):
    monkeypatch.setenv("EDIT", edit)
    found = json.loads(command("verify", pin, "--json", expect=4 if expected else 0).out)
    assert tuple(found[key] for key in ("step", "stage", "where", "kind") if found) == (expected or ())


@pytest.mark.many_runs
def test_a_cast_to_16_bits_is_given_with_its_line(pin, monkeypatch):
    monkeypatch.setenv("EDIT", "kernel,gradients in 16 bits")
    lines = (ROOT / "tests" / "edited.py").read_text().splitlines()
    number = next(number for number, line in enumerate(lines, 1) if "grad.bfloat16()" in line)
    assert f"in the update (edited.py:{number})" in command("verify", pin, expect=4).out


@pytest.mark.parametrize("shape", [(7,), (300, 64), (4093, 3)])
@pytest.mark.parametrize("size", [1e-12, 1e-5, 0.1])
def test_summaries_give_the_size_of_a_difference(shape, size):
    old, noise = torch.randn(2, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for change in noise, torch.ones(shape), torch.zeros(shape).index_fill(0, torch.tensor(5), 1):
        new = old + size * old.norm() * change.double() / change.norm()
        assert 0.3 * size < distance(summarise(old), summarise(new)) < 3 * size
    assert distance(summarise(old), summarise(old.flip(0))) > 0.3
    assert distance(summarise(old), summarise(old[None].mT)) == 0


@pytest.mark.processes
def test_another_processor_passes_within_rounding_but_hides_no_change(pin):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs vector instructions to turn off")
    for edit, code, told in ("", 0, "Verified within rounding"), ("eps", 4, "at norm (edited.py:"):
        done = subprocess.run(
            [sys.executable, "-m", "steadytrain", "verify", pin],
            env=os.environ | {"ATEN_CPU_CAPABILITY": "default", "EDIT": edit},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, told in done.stdout) == (code, True), done.stdout + done.stderr


@pytest.mark.many_runs
def test_without_float64_no_small_change_passes_for_rounding(pin, monkeypatch):
    contents = json.loads(pin.read_text())
    contents["machine"]["processor"] = "another"
    Path("elsewhere.json").write_text(json.dumps(contents))
    monkeypatch.setenv("EDIT", "float32 only")
    assert "may fail on another machine" in command("pin", "narrow.json", "--steps", 2, *RUN).err
    assert "the same bits" in command("verify", "narrow.json").out
    monkeypatch.setenv("EDIT", "float32 only,faint")
    for words in ("elsewhere.json",), ("narrow.json", "--allow-rounding"):
        assert "so it does not pass" in command("verify", *words, expect=4).out


@pytest.mark.processes
def test_git_bisect_finds_the_one_bad_commit_among_16():
    def git(*words):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output(["git", *identity, *words], text=True, env=environment)

    git("init", "-q")
    source = (ROOT / "tests" / "edited.py").read_text()
    for number in range(17):
        edits = ["renamed"] * (number >= 3) + ["kernel"] * (number >= 6) + ["eps"] * (number >= 11)
        Path("bisected.py").write_text(
            f"# {number}\n" + source.replace('os.environ.get("EDIT", "")', repr(",".join(edits)))
        )
        git("add", "bisected.py")
        git("commit", "-qm", f"commit {number}")
        if not number:
            command("pin", "net.json", "--steps", 2, *(word.replace("edited.", "bisected.") for word in RUN))
    git("bisect", "start", "HEAD", "HEAD~16")
    git("bisect", "run", sys.executable, "-m", "steadytrain", "verify", "net.json", "--allow-rounding")
    assert git("log", "-1", "--format=%s", "refs/bisect/bad").strip() == "commit 11"


@pytest.mark.many_runs
def test_a_pin_is_renewed_and_bad_input_is_refused(pin, monkeypatch):
    shutil.copy(pin, "net.json")
    monkeypatch.setenv("EDIT", "eps")
    command("pin", "net.json")
    assert "10 steps of net.json give the same bits" in command("verify", "net.json").out

    Path("mine.json").write_text('{"precious": 1}')
    assert "is not a pin, or is damaged (Object missing required field" in refused("pin", "mine.json", *RUN)
    assert Path("mine.json").read_text() == '{"precious": 1}'
    assert "Leave out run_dir" in refused("pin", "new.json", "run_dir=run")
    contents = json.loads(pin.read_text())
    Path("cut.json").write_text(json.dumps(contents | {"traces": contents["traces"][:400]}))
    assert "is damaged" in refused("verify", "cut.json")
    stranger = [*RUN, "model._target_=os.mkdir", "+model.path=made"]
    Path("stranger.json").write_text(json.dumps(contents | {"overrides": stranger}))
    assert "add --trust" in refused("verify", "stranger.json") and not Path("made").exists()


@pytest.mark.many_runs
def test_a_pin_follows_a_further_config_dir(pin):
    Path("more/experiment").mkdir(parents=True)
    (mine := Path("more/experiment/mine.yaml")).write_text("# @package _global_\nseed: 1\n")
    command("pin", "net.json", "--steps", 1, *RUN, "seed=5")
    told = command("pin", "net.json", "--steps", 1, "--config-dir", "more", "experiment=mine", *RUN).err
    assert "no longer has: seed=5" in told
    Path("net.json").write_text(Path("net.json").read_text(), encoding="utf-8-sig")
    command("verify", "net.json")
    mine.write_text("# @package _global_\nseed: 2\n")
    assert "the first weights" in command("verify", "net.json", expect=4).out
    Path("stranger.json").write_text(
        json.dumps(json.loads(pin.read_text()) | {"overrides": ["--config-dir=more"]})
    )
    assert "add --trust" in refused("verify", "stranger.json")


def own_pins():
    for path in sorted(PINS.glob("*.json")):
        corpus = next(
            (name for name in ("ptb", "shakespeare", "multi30k", "zaremba") if name in path.stem), None
        )
        folder = {"shakespeare": "tinyshakespeare", "zaremba": "ptb"}.get(corpus, corpus)
        yield pytest.param(
            path, folder, id=path.stem, marks=pytest.mark.corpora if corpus else pytest.mark.many_runs
        )


@pytest.mark.parametrize(("path", "folder"), list(own_pins()))
def test_our_experiments_keep_their_numbers(path, folder, request):
    made_with = json.loads(path.read_text())["machine"]["python"]
    if path.stem in ("default", "smoke") and made_with != platform.python_version():
        pytest.skip(f"its text is the documentation of Python {made_with}")
    data = ["--data-path", request.getfixturevalue("corpora") / folder] if folder else []
    result = command("verify", path, *data, expect=None)
    assert result.code == 0, result.out + result.err


def test_each_experiment_has_a_pin():
    experiments = {path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml")}
    assert experiments - {path.stem for path in PINS.glob("*.json")} == {"cola"}  # whose model is on the Hub
