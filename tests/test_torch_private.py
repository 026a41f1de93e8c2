"""torch's private parts are used in one module, and a run is the same without them."""

import ast
import json
import re
import subprocess
import sys

import pytest
import torch

import faults
from helpers import LANGUAGE, OWN, ROOT, assert_same_run, train, two_processes, values
from steadytrain.hardware import torch_private

PRIVATE = re.compile(r"_[a-zA-Z]\w*(?<!_)_?")
BACKBONE = ("model._target_=toys.Net", "+model.norm=true", "+model.dropout=0.1", "trainer.max_epochs=3")
THAWING = ("+policy=freeze", "policy.freeze.match=first.*", "policy.freeze.until_epoch=1")
RUNS = {
    "sgd": (*OWN, *BACKBONE, "optimizer=sgd", "optimizer.momentum=0.9", "optimizer.weight_decay=0.01"),
    "muon": (*OWN, *BACKBONE, "optimizer=muon", "+policy=ema", "data.num_workers=1"),
    "adamw": (*OWN, *BACKBONE, "optimizer=adamw", "optimizer.weight_decay=0.1"),
    "adam": (*OWN, *BACKBONE, "optimizer=adam", "optimizer.weight_decay=0.1"),
    "averaged": (*OWN, *BACKBONE, "optimizer=asgd"),
}
TEXT = (*LANGUAGE, "trainer.max_steps=6")
# Runs steadytrain with a torch whose private names cannot be found.
WITHOUT = """
import builtins, json, sys
import torch

def getattr_or_hide(owner, name, *default, real=getattr):
    is_hidden = name.startswith("_") and sys._getframe(1).f_globals["__name__"].endswith("torch_private")
    return default[0] if is_hidden and default else real(owner, name, *default)

builtins.getattr, real = getattr_or_hide, getattr
from steadytrain import torch_private
builtins.getattr, torch_private.getattr = real, getattr_or_hide
assert torch_private.write_count(torch.ones(1)) is None and torch_private.may_be_hooked(torch.nn.ReLU())

import steadytrain
for overrides in json.loads(sys.argv[1]):
    steadytrain.fit(*overrides)
"""


def private_names_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "torch":
            yield from (*node.module.split("."), *(one.name for one in node.names))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield node.attr


def test_no_other_module_uses_a_private_name_of_torch():
    of_others = {"_target_", "_replace", "_make", "_asdict", "_exit", "_getframe", "_quote", "_OFFSET"}
    of_others |= {"_from_config", "_model_mapping"}  # transformers'
    found = {
        (path.name, name)
        for path in (ROOT / "src").rglob("*.py")
        for name in private_names_in(path)
        if PRIVATE.fullmatch(name) and name not in of_others
    }
    assert {file for file, _ in found} == {"torch_private.py"}, found


@pytest.mark.slow
def test_runs_are_the_same_without_them():
    runs = [[*overrides, f"run_dir=public/{name}"] for name, overrides in (RUNS | {"text": TEXT}).items()]
    subprocess.run([sys.executable, "-c", WITHOUT, json.dumps(runs)], check=True)
    for name, overrides in RUNS.items():
        train(*overrides, f"run_dir=private/{name}")
        assert_same_run(f"private/{name}", f"public/{name}")
    # An output layer that may have hooks is not fused with the loss, and so rounds otherwise.
    train(*TEXT, "run_dir=text")
    assert values("public/text", "val/loss") == pytest.approx(values("text", "val/loss"), rel=1e-5)


@pytest.mark.slow
def test_ddp_follows_a_thaw_without_them():
    run = (*OWN, *BACKBONE, *THAWING)
    two_processes(*run, "run_dir=private")
    two_processes(*run, "run_dir=public", prepare=faults.hide_private_methods)
    assert_same_run("private", "public")


def test_the_members_of_a_scheduler_are_found_without_them(monkeypatch):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
    members = [torch.optim.lr_scheduler.ConstantLR(optimizer) for _ in range(2)]
    chained = torch.optim.lr_scheduler.ChainedScheduler(members)
    monkeypatch.setattr(torch_private, "_find", lambda owner, path: None)
    assert torch_private.members_of(chained) == members
