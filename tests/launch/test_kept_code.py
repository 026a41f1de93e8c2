"""The code is part of the run: what is kept, what is said of a change, and using the kept code."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import steadytrain
from helpers import (
    COMMON,
    LANGUAGE,
    OWN,
    ROOT,
    Process,
    assert_same_run,
    command,
    fingerprint,
    record,
    refused,
    train,
    two_processes,
    values,
)
from steadytrain.files.limits import SOURCE_BYTES
from steadytrain.launch import keeping_code
from steadytrain.launch.sources import line_with_credential, named_for_credentials

RUN = (*OWN, "model._target_=lab.nets.Net", "optimizer=sgd")
NETS = """
from torch import nn

from lab.parts import squash


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(squash(self.first(x)))
"""
PARTS = "def squash(x):\n    return x.tanh()\n"
WORSE = "def squash(x):\n    return -0.1 * x.tanh()\n"
CHANGED = "The code has changed since this run was trained: lab/parts.py."


def forget():
    for name in [name for name in sys.modules if name.partition(".")[0] == "lab"]:
        del sys.modules[name]
    importlib.invalidate_caches()


def write(name, text):
    """The next command imports it afresh, as a new process would."""
    path = Path("lab", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    forget()


@pytest.fixture(autouse=True)
def _project(_in_scratch_folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in {"__init__.py": "", "nets.py": NETS, "parts.py": PARTS}.items():
        write(name, text)
    yield
    forget()


def apart(*words, expect=0):
    process = Process(*words)
    process.wait(expect)
    return process.output


def loss_in(output):
    return json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["val/loss"]


def kept(run, version=0):
    folder = Path(run, "code", str(version))
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def listing(run, version=0):
    return json.loads(Path(run, "code", f"{version}.json").read_text())


def test_a_run_keeps_what_it_imported_but_no_data_secrets_or_large_files():
    write("table.csv", "a,b\n")
    write(".env", "A=1\n")
    write(".hidden.py", "")
    write("unused.py", "")
    write("late.py", "")
    write("remote.py", "HOST = 'db'\nPASSWORD = 'opensesame'\n")
    write("credentials.py", "A = 'letmein-please'\n")
    write("large.py", "#" * SOURCE_BYTES + "\n")
    imports = "import runpy\nfrom lab import credentials, large, remote\nrunpy.run_path('lab/.hidden.py')\n"
    parts = imports + PARTS.replace("    return", "    import lab.late\n    return")
    write("parts.py", parts)
    said = train(*RUN, "run_dir=run").err

    names = kept("run")
    assert {name for name in names if name.startswith("lab/")} == {
        f"lab/{name}.py" for name in ("__init__", "nets", "parts", "late")
    }
    assert Path("run/code/0/lab/parts.py").read_text() == parts
    assert Path("run/code/0/src/train.py").read_bytes() == (ROOT / "src" / "train.py").read_bytes()
    assert "steadytrain/engine/trainer.py" in names
    assert [name for name in names if name.startswith(("torch", "hydra", "json")) or name[-3:] != ".py"] == []
    assert listing("run")["packages"]["torch"] == importlib.metadata.version("torch")
    for name, reason in {
        "remote": "line 2 seems to hold a secret",
        "credentials": "its name says that it holds secrets",
        "large": "it is larger than 1 MB",
    }.items():
        assert said.count(f"lab/{name}.py is not kept with the run, only its checksum: {reason}.") == 1
    written = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert b"opensesame" not in written and b"letmein" not in written

    write("remote.py", "HOST = 'another'\n")
    assert "was trained: lab/remote.py." in command("evaluate", "run").err


def test_past_the_limit_for_all_files_the_largest_are_left_out(monkeypatch):
    monkeypatch.setattr(keeping_code, "CODE_BYTES", 2000)
    said = train(*RUN, "trainer.max_steps=1", "run_dir=run").err
    assert "trainer.py is not kept with the run, only its checksum: the run's code would be larger" in said
    assert "lab/parts.py" in kept("run")
    assert sum(Path("run/code/0", name).stat().st_size for name in kept("run")) <= 2000


def test_none_of_our_own_source_is_mistaken_for_a_secret():
    paths = list((ROOT / "src").rglob("*.py"))
    assert len(paths) > 100
    assert {path: line for path in paths if (line := line_with_credential(path.read_bytes()))} == {}
    assert not named_for_credentials("steadytrain.config.secrets")


@pytest.mark.parametrize(
    "line",
    [
        "API_KEY = 'abcdef'",
        "db_password: str = 'opensesame'",
        "os.environ['WANDB_API_KEY'] = '0123abcd'",
        "login(token='hf_" + "a1" * 17 + "')",
        "settings = {'client_secret': 'opensesame'}",
        "password = 'my_password'",
        "URL = 'postgres://me:opensesame@db/x'",
        "wandb.login(key='" + "0a" * 20 + "')",
        "PEM = '-----BEGIN RSA PRIVATE KEY-----'",
        "HEADERS = {'Authorization': 'Bearer made-up-4711-abc'}",
        "URL = 'https://db.invalid/rows?token=made-up-4711-abc&page=2'",
        "connect('from-the-environment')",
    ],
)
def test_a_secret_is_found(line, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-the-environment")
    assert line_with_credential(f"import os\n{line}\n".encode()) == 2


@pytest.mark.parametrize(
    "line",
    [
        "api_key = os.environ['API_KEY']",
        "pad_token = '<pad>'",
        "key = 'encoder.layers.0.attention.weight'",
        "password_variable = 'DB_PASSWORD'",
        "URL = f'postgres://{user}:{password}@db/x'",
        "HEADERS = {'Authorization': f'Bearer {token}'}",
        "rows.sort(key=first_2_letters_of)",
        "secretary = 'Someone'",
        "# The password: ask the team",
    ],
)
def test_ordinary_code_is_no_secret(line):
    assert line_with_credential(line.encode()) is None


@pytest.mark.many_runs
def test_a_resume_with_other_code_records_it_and_withdraws_the_best():
    train(*RUN, "run_dir=run")
    before = record("run")["best"]
    assert "has changed" not in command("evaluate", "run").err
    write("parts.py", WORSE)
    evaluated = command("evaluate", "run")
    assert f"{CHANGED} For the code that it kept, add --saved-code." in evaluated.err
    assert loss_in(evaluated.out) > before["value"]

    said = train("resume=run", "trainer.max_steps=13", "trainer.max_epochs=3").err
    assert f"{CHANGED} For the code that it kept, add saved_code=true." in said
    assert f"The val/loss of {before['value']:.6g} at step 12 is withdrawn" in said
    (resume,) = record("run")["resumes"]
    assert (resume["code"], resume["code_changes"], resume["withdrawn"]) == (1, ["lab/parts.py"], before)
    assert [Path(f"run/code/{n}/lab/parts.py").read_text() for n in (0, 1)] == [PARTS, WORSE]
    evaluated = command("evaluate", "run")
    assert "has changed" not in evaluated.err
    assert before["value"] < record("run")["best"]["value"] == loss_in(evaluated.out)

    train("resume=run", "trainer.max_steps=14")
    assert record("run")["resumes"][-1]["code"] == 1 and not Path("run/code/2").exists()
    assert before["value"] < record("run")["best"]["value"] == loss_in(command("evaluate", "run").out)


@pytest.mark.many_runs
def test_a_harmless_edit_keeps_the_best_and_the_bits():
    run = (*RUN, "data.shuffle=true", "+data.train.jitter=0.1")
    train(*run, "run_dir=straight")
    train(*run, "until=8", "run_dir=run")
    write("parts.py", f"# A comment.\n{PARTS}")
    said = train("resume=run").err
    assert CHANGED in said and "withdrawn" not in said
    (resume,) = record("run")["resumes"]
    assert resume["code_changes"] == ["lab/parts.py"] and "withdrawn" not in resume
    assert_same_run("straight", "run")
    assert "A changed after step 8: lab/parts.py" in command("diff", "run", "straight").out
    train("branch=run@10", "run_dir=branch")
    assert "Code: the same" in command("diff", "run", "branch").out

    shutil.rmtree("run/code")
    assert "Verified: steps 1 to 12" in command("verify", "run").out


def test_a_folder_of_format_1_says_that_it_has_no_code():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format_1", "old")
    assert "has no code" in command("evaluate", "old/run", "--device", "cpu").err
    assert "has no code" in refused("evaluate", "old/run", "--saved-code", "--trust")
    assert "has no code" in refused("train", "resume=old/run", "saved_code=true", "trust=true")
    assert "has no code" in train("resume=old/run", "data.path=old/text.txt", "trainer.max_steps=7").err
    assert "src/train.py" in kept("old/run")
    assert "has no code" not in command("evaluate", "old/run", "--device", "cpu").err


def test_kept_code_that_is_a_strangers_or_damaged_is_refused():
    train(*RUN, "until=1", "run_dir=run")
    shutil.copytree("run", "theirs")
    assert "add --trust" in refused("evaluate", "theirs", "--saved-code")
    assert "add trust=true" in refused("train", "resume=theirs", "saved_code=true")
    train("resume=theirs", "until=2")  # which runs none of their code, and does not adopt it
    assert "add --trust" in refused("evaluate", "theirs", "--saved-code")
    assert "needs resume=RUN" in refused("train", *RUN, "saved_code=true")

    Path("run/code/0/lab/parts.py").write_text(WORSE)
    assert "parts.py is missing or does not match its checksum" in refused("evaluate", "run", "--saved-code")
    Path("run/code/0.json").write_text("{")
    assert "0.json is damaged" in refused("evaluate", "run", "--saved-code")
    assert "changes to its code cannot be named" in train("resume=run", "until=2").err
    assert Path("run/code/1/lab/parts.py").read_text() == PARTS


@pytest.mark.processes
def test_saved_code_gives_the_original_score_and_bits():
    train(*RUN, "run_dir=straight")
    train(*RUN, "until=8", "run_dir=run")
    best = record("straight")["best"]["value"]
    write("parts.py", WORSE)
    before = fingerprint("straight")
    said = apart("evaluate", "straight", "--saved-code")
    assert loss_in(said) == best and "has changed" not in said
    assert fingerprint("straight") == before

    said = apart("train", "resume=run", "saved_code=true")
    assert "has changed" not in said and said.count("Resuming from step 8") == 1
    assert_same_run("straight", "run")
    assert record("run")["resumes"][0]["code"] == 0 and not list(Path("run").rglob("*.pyc"))

    apart("train", "branch=straight@3", "saved_code=true", "run_dir=branch")
    assert record("branch")["best"]["value"] == best

    shutil.copytree("run", "theirs")
    shutil.rmtree("lab")
    assert loss_in(apart("evaluate", "theirs", "--saved-code", "--trust")) == best
    assert "add --trust" in refused("evaluate", "theirs", "--saved-code")


@pytest.mark.processes
def test_two_processes_withdraw_a_best_together():
    two_processes(*RUN, "until=8", "run_dir=run")
    before = record("run")["best"]
    write("parts.py", WORSE)
    assert two_processes("resume=run").err.count("is withdrawn") == 1
    assert record("run")["resumes"][0]["withdrawn"] == before
    best = record("run")["best"]["value"]
    assert before["value"] < best == pytest.approx(loss_in(command("evaluate", "run").out), rel=1e-6)


@pytest.mark.processes
def test_a_fork_resumes_with_its_kept_package_and_script():
    shutil.copytree(ROOT / "conf", "fork/conf")
    shutil.copytree(ROOT / "src", "fork/src", ignore=shutil.ignore_patterns("__pycache__"))

    def in_fork(*words):
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([os.path.abspath("fork/src"), str(ROOT / "tests")]),
        }
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stderr
        return done.stderr

    in_fork("fork/src/train.py", *RUN, "until=8", "run_dir=run")
    script, lifecycle = Path("fork/src/train.py"), Path("fork/src/steadytrain/engine/lifecycle.py")
    script.write_text(script.read_text().replace("return run_job(cfg, build)", "raise KeyError"))
    with lifecycle.open("a") as file:
        file.write("fit = None\n")
    with Path("fork/src/steadytrain/reproduce/diff.py").open("a") as file:
        file.write("# The run has not imported this, so it is not named.\n")
    said = in_fork("-m", "steadytrain", "evaluate", "run")
    assert "was trained: src/train.py, steadytrain/engine/lifecycle.py." in said
    assert "has changed" not in in_fork("fork/src/train.py", "resume=run", "saved_code=true")
    train(*RUN, "run_dir=straight")
    assert_same_run("straight", "run")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("run", "words"),
    [
        (LANGUAGE, ("generate", "run", "--length", "5")),
        (("data=table", "data.path=rows.csv", "data.target=y", *COMMON), ("predict", "run", "rows.csv")),
    ],
    ids=["generate", "predict"],
)
def test_the_other_tools_name_a_change_and_use_the_kept_code(run, words):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n / 7},{'ab'[n % 2]}\n" for n in range(60)))
    write("parts.py", "from steadytrain.contracts import Policy\n\n\nclass Idle(Policy):\n    pass\n")
    train(*run, "+policy.idle._target_=lab.parts.Idle", "trainer.max_steps=2", "run_dir=run")
    write("parts.py", f"# A comment.\n{Path('lab/parts.py').read_text()}")
    result = command(*words)
    assert CHANGED in result.err
    said = apart(*words, "--saved-code")
    assert result.out.strip() and result.out.replace("\r", "") in said and "has changed" not in said


@pytest.mark.processes
@pytest.mark.skipif(steadytrain.__name__[:6] != "steady", reason="the kept package has the old name")
def test_a_released_run_goes_on_with_the_code_that_it_kept():
    """1613eeb wrote this run, in a folder that no longer exists, and paused it after 6 of its 12 steps."""
    with tarfile.open(ROOT / "tests/fixtures/format_2_code.tar.xz") as archive:
        archive.extractall(filter="data")
    released = json.loads(Path("continued.json").read_text())
    shutil.copytree("run", "plain")
    assert loss_in(apart("evaluate", "run", "--saved-code", "--trust")) == pytest.approx(released[0])
    apart("train", "resume=run", "saved_code=true", "trust=true")
    assert not Path("run/.checksums").exists()  # which today's code would have written
    assert "Verified: steps 9 to 12" in apart("verify", "run", "--saved-code", "--trust", "--steps", "4")
    train("resume=plain")
    for run in ("run", "plain"):
        assert values(run, "val/loss") == pytest.approx(released)
