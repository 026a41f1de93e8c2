"""The project as people get it: installed, or forked."""

import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from itertools import chain, takewhile
from pathlib import Path

import pytest

from helpers import ROOT, assert_same_run, doc_blocks, doc_commands, file_named_in, record, values
from toys import draw_bars

HOUSES = """
import torch

class Houses(torch.utils.data.Dataset):
    def __init__(self, split):
        self.rooms = torch.rand(100, 3, generator=torch.Generator().manual_seed(len(split)))

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return self.rooms[index], self.rooms[index].sum()

class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(3, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, 1))
"""
MINE = """# @package _global_
defaults:
  - override /data: dataset
  - override /task: regression
  - override /model: custom
data:
  train: {_target_: my_project.Houses, split: train}
  valid: {_target_: my_project.Houses, split: valid}
  batch_size: 32
model: {_target_: my_project.Net, width: 64}
"""


def shell(script, folder="."):
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("PYTHONPATH", "MAKEFLAGS", "PYTEST_ADDOPTS")
    }
    environment["PATH"] = f"{Path(folder, '.venv', 'bin').absolute()}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def clone():
    ignored = shutil.ignore_patterns(".git", ".venv", "outputs", "__pycache__", ".*_cache")
    shutil.copytree(ROOT, "clone", ignore=ignored)
    shell(
        "git init -q . && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test",
        "clone",
    )
    return Path("clone").absolute()


def make_environment(folder):
    """A new environment that borrows this one's packages, but not its copy of the project."""
    subprocess.run([sys.executable, "-m", "venv", Path(folder, ".venv")], check=True)
    (packages,) = Path(folder).glob(".venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for tool in ("ruff", "mypy", "pytest", "lint-imports"):
        content = Path(sysconfig.get_path("scripts"), tool).read_bytes()
        if content.startswith(b"#!"):
            content = (
                f"#!{Path(folder, '.venv/bin/python').absolute()}\n".encode() + content.partition(b"\n")[2]
            )
        Path(folder, ".venv/bin", tool).write_bytes(content)
        Path(folder, ".venv/bin", tool).chmod(0o755)
    for stamp in (".trains", ".ready"):
        Path(folder, ".venv", stamp).touch()


@pytest.mark.network
@pytest.mark.processes
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_resumes_and_evaluates(source):
    checkout = clone()
    make_environment(".")
    if source == "wheel":
        shell("pip wheel -q --no-deps ./clone")
    shell(
        f"pip install -q --no-deps --ignore-installed {'*.whl' if source == 'wheel' else f'git+file://{checkout}'}"
    )
    shutil.rmtree(checkout)
    shell("steadytrain train optimizer=ntasgd trainer.max_steps=3 run_dir=default")
    assert "Status: completed" in shell("steadytrain report default")
    Path("my_project.py").write_text(HOUSES)
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text(MINE)
    shell("steadytrain train --config-dir mine experiment=mine run_dir=straight")
    shell("steadytrain train --config-dir mine experiment=mine run_dir=stopped trainer.max_steps=6")
    shell("steadytrain train resume=stopped trainer.max_steps=null")
    assert_same_run("straight", "stopped")
    assert (
        json.loads(shell("steadytrain evaluate stopped"))["val/loss"]
        == record("straight")["best"]["value"]
        < 0.1
    )


@pytest.mark.network
@pytest.mark.processes
def test_the_readmes_own_data_lines_work_from_a_wheel():
    checkout = clone()
    make_environment(".")
    shell("pip wheel -q --no-deps ./clone && pip install -q --no-deps --ignore-installed *.whl")
    shutil.rmtree(checkout)
    draw_bars("photos")
    Path("penguins.csv").write_text(
        "mass,species\n" + "".join(f"{at % 2 * 900 + at % 7},{'AG'[at % 2]}\n" for at in range(40))
    )
    Path("chats.jsonl").write_text(
        "".join(f'{{"prompt": "{at} + 1?", "completion": "{at + 1}"}}\n' for at in range(9))
    )
    (block,) = (
        one
        for one in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
        if "data=table" in one
    )
    shell(block)
    assert [record(run)["status"] for run in Path("outputs").iterdir()] == ["completed"] * 3
    assert record("outputs/photos")["best"]["value"] < 0.5
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert [row["prediction"] for row in rows] == ["A", "G"] * 20
    shutil.rmtree("outputs")


@pytest.mark.processes
@pytest.mark.parametrize(
    "page",
    [
        "trust.md",
        "policies.md methods.md",
        "resuming.md",
        "data.md",
        "sweeps.md",
        "paper.md",
        "report.md",
        "logging.md",
        "images.md",
        "tables.md evaluation.md",
    ],
)
def test_a_pages_example_says_what_its_comments_quote(page):
    follow_example(page)


@pytest.mark.network
@pytest.mark.processes
@pytest.mark.parametrize("page", ["pretrained.md", "chat.md", "recipes.md"])
def test_a_pages_example_with_a_published_model(page):
    follow_example(page)
    if page == "chat.md":
        Path("ask.py").write_text(doc_blocks(page)[-1][1])
        assert "Arr, that be Oslo!" in shell(f"{sys.executable} ask.py")
    if page == "recipes.md":
        first = shell(
            f"{sys.executable} -m steadytrain train branch=outputs/dpo@0 trainer.log_every=1 until=1 run_dir=first"
        )
        assert values("first", "train/loss_step") == pytest.approx([math.log(2)]), first
    shutil.rmtree("outputs")  # pytest keeps its last folders, and these are large


def follow_example(page):
    for language, block in chain(*map(doc_blocks, page.split())):
        if language == "python" and block.startswith("# "):
            file_named_in(block).write_text(block)
    # The range test diverges on purpose, and has a test of its own.
    commands = chain(*map(doc_commands, page.split()))
    for words, quoted in takewhile(lambda line: "policy.exponential" not in line[0], commands):
        assert quoted in shell(f"PATH={sysconfig.get_path('scripts')}:$PATH; {words} 2>&1"), words


def renamed_fork_after_the_guide():
    fork, old = clone(), "steadytrain"
    make_environment(fork)
    shell("make rename NAME=another_rather_long_name", fork)
    assert shell(f"git add -A && git grep -il {old} || true", fork) == ""
    for language, block in doc_blocks("guide.md", fork):
        if language == "sh":
            shell(block, fork)
        elif language != "text":
            (fork / file_named_in(block)).write_text(block)
    return fork


@pytest.mark.network
@pytest.mark.processes
def test_a_renamed_fork_follows_the_guide():
    fork = renamed_fork_after_the_guide()
    assert shell("git diff --name-only", fork) == ""
    for run in ("bars", "hinge"):
        assert record(fork / "outputs" / run)["reason"] == "good enough"


@pytest.mark.network
@pytest.mark.processes
def test_such_a_fork_passes_lint_and_tests():
    fork = renamed_fork_after_the_guide()
    shell(
        "make lint && make test ARGS='-k \"format_1 or mistake or a_seed or signal_saves or download\"'", fork
    )


def wheel_of_torch(build):
    Path(build).mkdir()
    with zipfile.ZipFile(f"{build}/torch-2.13.0+{build}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch.py", f"print({build!r})")
        files = {
            "METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: 2.13.0+{build}\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }
        for name, text in files.items():
            wheel.writestr(f"torch-2.13.0+{build}.dist-info/{name}", text)
    return f"TORCH=\"'torch>=2.13' --isolated --no-index --find-links {build}\""


@pytest.mark.processes
def test_make_setup_swaps_the_build_of_torch_and_keeps_the_choice():
    for name in "Makefile", "pyproject.toml", ".constraints.txt":
        shutil.copy(ROOT / name, name)

    def build_after(choice):
        shell(f"make setup INSTALL=true PYTHON={sys.executable} {choice}")
        return shell("python -c 'import torch'").strip()

    assert [*map(build_after, (wheel_of_torch("cpu"), wheel_of_torch("cu130"), ""))] == [
        "cpu",
        "cu130",
        "cu130",
    ]
    assert "--find-links cu130" in shell("make --dry-run setup")
