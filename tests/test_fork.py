"""What a forker does to the source: edits src/train.py, adds a group and a command, and deletes optional folders."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from helpers import (
    COMMON,
    LANGUAGE,
    POINTS,
    ROOT,
    assert_same_run,
    doc_blocks,
    file_named_in,
    record,
    state,
    train,
    values,
    write_table,
)
from steadytrain.errors import OPTIONAL_FOLDERS

pytestmark = pytest.mark.processes

SCRIPT, PACKAGE = Path("fork/src/train.py"), Path("fork/src/steadytrain")
BUILDS_THE_MODEL = '    return make("model", config["model"], **context.facts, **context.pretrained)\n'

# Runs several commands in one process, since importing torch takes longer than they do.
COMMANDS = """
import json, sys
from helpers import command
import steadytrain
assert "fork" in steadytrain.__file__
print(json.dumps([command(*words, expect=None) for words in json.loads(sys.argv[1])]))
"""


@pytest.fixture(autouse=True)
def _fork(_in_scratch_folder):
    for folder in ("conf", "src"):
        shutil.copytree(ROOT / folder, f"fork/{folder}")


def run(words, folder="."):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([os.path.abspath("fork/src"), str(ROOT / "tests")]),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    done = subprocess.run(words, capture_output=True, text=True, env=environment, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(*words):
    return run([sys.executable, *words])


def in_fork(*commands):
    """The exit code, output and errors of each command."""
    return json.loads(python("-c", COMMANDS, json.dumps(commands)))


def outputs(*commands):
    results = in_fork(*commands)
    assert [error for code, _, error in results if code] == []
    return [output for _, output, _ in results]


def edit(path, old, new):
    text = Path(path).read_text()
    assert text.count(old) == 1
    Path(path).write_text(text.replace(old, new))


def test_every_tool_follows_an_edit_to_build_model():
    """The edit adds no weight, so a tool that ignored it would load the checkpoint and give other answers."""
    edit(
        SCRIPT,
        BUILDS_THE_MODEL,
        BUILDS_THE_MODEL.replace("return", "model =")
        + "    model.register_forward_hook(lambda module, inputs, scores: -scores)\n    return model\n",
    )
    table = (*write_table("rows.csv"), "model=mlp", "optimizer.lr=0.1", "trainer.max_epochs=8")
    _, evaluated, predicted, *_ = outputs(
        ("train", *table, "run_dir=run"),
        ("evaluate", "run"),
        ("predict", "run", "rows.csv"),
        ("watch", "run"),
        ("verify", "run"),
        ("export", "run", "model.pt2"),
        ("train", "branch=run@3", "run_dir=branch"),
    )
    best = record("run")["best"]["value"]
    assert best < 0.3 and json.loads(evaluated)["val/loss"] == best
    rows = list(csv.DictReader(io.StringIO(predicted)))
    assert [row["prediction"] for row in rows] == [row["kind"] for row in rows] == list("abc") * 20
    (watched,) = Path("run/watch/valid").glob("step_*.json")
    assert json.loads(watched.read_text())["metrics"]["val/loss"] == values("run", "val/loss")[-1]
    assert values("branch", "val/loss") == values("run", "val/loss")
    about = {"steadytrain": ""}
    exported = torch.export.load("model.pt2", extra_files=about).module()
    cells = [[float(row[name]) for name in json.loads(about["steadytrain"])["columns"]] for row in rows]
    assert exported(torch.tensor(cells, dtype=torch.float64)).argmax(1).tolist() == [0, 1, 2] * 20
    in_python = f"""
import steadytrain
print(steadytrain.load("run").evaluate()["val/loss"], steadytrain.fit(*{table!r}).best["value"])
"""
    assert list(map(float, python("-c", in_python).split())) == [best, best]


def test_generate_follows_an_edit_to_build_model():
    only_one_word = """
    model.head.register_forward_hook(lambda module, inputs, scores: scores.index_fill(-1, word, 1e3))
    word = __import__("torch").tensor(5)
    return model
"""
    edit(SCRIPT, BUILDS_THE_MODEL, BUILDS_THE_MODEL.replace("return", "model =") + only_one_word)
    _, text = outputs(
        ("train", *LANGUAGE, "trainer.max_steps=2", "run_dir=run"), ("generate", "run", "--length", "30")
    )
    assert len(text.split()) == 30 and len(set(text.split())) == 1


def test_the_tools_refuse_a_run_that_a_copy_of_the_script_built():
    shutil.copy(SCRIPT, "fork/src/mine.py")
    edit("fork/src/mine.py", BUILDS_THE_MODEL, BUILDS_THE_MODEL.rstrip() + ".apply(lambda part: None)\n")
    python("fork/src/mine.py", *POINTS, "run_dir=mine")
    ((code, _, error),) = in_fork(("evaluate", "mine"))
    assert code == 2 and "mine.py built this run" in error
    (kept,) = outputs(("runs", "mine", "--json"))
    scores = python("-m", "steadytrain", "evaluate", "mine", "--saved-code")
    assert json.loads(scores)["val/loss"] == json.loads(kept)[0]["best"]["value"]


# For each optional folder, something that needs it.
NEEDS = {
    "reproduce": [("verify", "run"), ("diff", "run", "run"), ("train", "branch=run@6")],
    "sweeps": [("train", "-m", *POINTS, "seed=0,1")],
    "notebook": [],
    "checks": [("check", *POINTS)],
    "report": [("report", "run")],
    "huggingface": [("train", "data=spirals", "model=hf", "model.name=any")],
    "data/text": [("generate", "run"), ("evaluate", "run", "--pointer"), ("train", *COMMON)],
    "data/chat": [("train", "data=chat", "data.path=chats.jsonl", "model.name=any")],
    "data/table": [("train", "data=table", "data.path=rows.csv", "data.target=kind")],
    "data/images": [("train", "data=image_folder", "data.path=.")],
}
# What must go on working while its own folder is there.
OTHERS = {
    "checks": ("check", *POINTS),
    "report": ("report", "run"),
    "reproduce": ("verify", "run"),
    "sweeps": ("train", "-m", *POINTS, "seed=0,1", "run_dir=sweep"),
}


@pytest.mark.parametrize("deleted", [*OPTIONAL_FOLDERS, "all"])
def test_an_optional_folder_can_be_deleted(deleted):
    folders = OPTIONAL_FOLDERS if deleted == "all" else [deleted]
    for folder in folders:
        shutil.rmtree(PACKAGE / folder)
    write_table("rows.csv")
    working = [("train", *POINTS, "until=8", "run_dir=run"), ("train", "resume=run"), ("evaluate", "run")]
    working += [words for folder, words in OTHERS.items() if folder not in folders]
    missing = [(folder, words) for folder in folders for words in NEEDS[folder]]
    results = in_fork(*working, *(words for _, words in missing))

    assert [(words, result) for words, result in zip(working, results, strict=False) if result[0]] == []
    train(*POINTS, "run_dir=straight")
    assert_same_run("straight", "run")
    assert json.loads(results[2][1])["val/loss"] == record("straight")["best"]["value"]
    for (folder, words), (code, _, error) in zip(missing, results[len(working) :], strict=True):
        (line,) = error.splitlines()
        # A chat run also needs its pretrained model, which is looked for first.
        named = "huggingface" if (deleted, folder) == ("all", "data/chat") else folder
        assert code == 2 and f"src/steadytrain/{named}/, which this fork has deleted" in line, words
    if deleted == "all":
        shutil.copy(ROOT / "pyproject.toml", "fork")
        run(["lint-imports", "--no-cache"], "fork")
    if "notebook" in folders:
        asks = "import steadytrain\ntry:\n    steadytrain.fit\nexcept Exception as error:\n    print(error)"
        assert "notebook/, which this fork has deleted" in python("-c", asks)


@pytest.mark.parametrize("choice", ["launcher=joblib", "launcher=slurm", "search=optuna"])
def test_a_sweep_says_how_to_install_the_plugin_that_make_train_leaves_out(choice):
    without_plugins = "import sys; sys.modules['hydra_plugins'] = None\n" + COMMANDS
    ((code, _, error),) = json.loads(
        python("-c", without_plugins, json.dumps([("train", "-m", *POINTS, choice)]))
    )
    assert code == 2 and "make setup" in error and "steadytrain[sweeps]" in error


def follow(page, until=None):
    """Does as a page says, in the fork: writes its files, applies its diffs and runs its commands. Returns their output."""
    said = ""
    for language, block in doc_blocks(page)[:until]:
        if language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                words, _, quoted = line.partition("#")
                if words and not words.startswith("make "):
                    said += (output := run(["bash", "-c", f"{words} 2>&1"], "fork"))
                    assert quoted.strip() in output, words
        elif language == "diff":
            lines = block.splitlines(keepends=True)[1:]
            old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
            edit("fork" / file_named_in(block), old, new)
        else:
            path = "fork" / file_named_in(block)
            path.parent.mkdir(exist_ok=True)
            path.write_text(block)
    return said


def test_the_tours_config_group_and_command_work():
    train(*POINTS, "run_dir=earlier")
    said = follow("code.md")
    saved = state("fork/outputs/orthogonal", record("fork/outputs/orthogonal")["best"]["step"])
    for name, weight in saved["shared"]["model"].items():
        assert f"{name} {weight.norm().item()}" in said
    barely = ("train", *POINTS, "init=orthogonal", "init.gain=0.5", "optimizer.lr=1e-30", "run_dir=run")
    started, changed, misspelt, *earlier = in_fork(
        barely,
        ("train", "resume=run", "init.gain=2"),
        ("train", *POINTS, "init=orthogonal", "init.gain=much"),
        ("evaluate", "earlier"),
        ("train", "resume=earlier", "trainer.max_epochs=3"),
    )
    assert [result[0] for result in (started, changed, misspelt, *earlier)] == [0, 2, 2, 0, 0]
    assert "init.gain" in changed[2] and "init.gain" in misspelt[2]
    first = next(iter(state("run")["shared"]["model"].values()))
    torch.testing.assert_close(first.T @ first, 0.25 * torch.eye(4))


def test_the_readmes_first_screen_works():
    said = follow("../README.md", until=5)
    quoted = re.findall(r"^#   (.*)", (ROOT / "README.md").read_text(), re.M)
    assert quoted and all(line in said for line in quoted) and "layers/" in said
    assert "Verified" in said and "Branching from" in said and "model.width=" in said
    assert record("fork/outputs/mine")["metrics"]["val/accuracy"] > 0.6


@pytest.mark.parametrize(("page", "blocks"), [("training.md", 1), ("python.md", 2)])
def test_a_pages_first_example_works(page, blocks):
    follow(page, blocks)
    (folder,) = Path("fork/outputs").iterdir()
    assert record(folder)["status"] == "completed" and record(folder)["metrics"]["val/accuracy"] > 0.6
