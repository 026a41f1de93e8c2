"""What docs/code.md promises about the source."""

import ast
import re

import steadytrain
from helpers import ROOT

PACKAGE = ROOT / "src" / steadytrain.__name__


def test_every_class_says_what_it_is_for():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    assert [
        node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ] == []


def test_the_map_names_every_folder_and_engine_file_and_no_others():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / "code.md").read_text()))
    folders = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert folders | {path.name for path in PACKAGE.glob("engine/[!_]*.py")} <= named
    assert [name for name in named if not ((ROOT / name).exists() or any(PACKAGE.rglob(name)))] == []
    assert [
        folder for folder in folders - {"contracts/"} if not any(ROOT.glob(f"tests/{folder}test_*.py"))
    ] == []
