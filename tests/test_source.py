"""What docs/code.md promises about the source."""

import ast
import re

import steadytrain
from helpers import ROOT
from steadytrain.errors import OPTIONAL_FOLDERS

PACKAGE = ROOT / "src" / steadytrain.__name__


def modules():
    for path in sorted(PACKAGE.rglob("*.py")):
        yield path.relative_to(PACKAGE).as_posix(), ast.parse(path.read_text())


def test_every_module_class_and_public_function_says_what_it_is_for():
    def needing_words(tree):
        yield tree
        yield from (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        yield from (node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name[0] != "_")

    assert [
        (name, getattr(node, "name", "the module"))
        for name, tree in modules()
        for node in needing_words(tree)
        if not ast.get_docstring(node)
    ] == []


def test_the_page_names_every_folder_and_nothing_that_is_gone():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / "code.md").read_text()))
    folders = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert folders <= named
    gone = {name for name in named if not ((ROOT / name).exists() or (PACKAGE / name).exists())}
    assert gone <= {f"{folder}/" for folder in OPTIONAL_FOLDERS}
    assert [
        folder for folder in folders - {"contracts/"} if not any(ROOT.glob(f"tests/{folder}test_*.py"))
    ] == []


def test_the_core_imports_no_optional_folder():
    optional = tuple(f"{steadytrain.__name__}.{folder.replace('/', '.')}." for folder in OPTIONAL_FOLDERS)
    assert [
        (name, node.module)
        for name, tree in modules()
        if not name.startswith(tuple(f"{folder}/" for folder in OPTIONAL_FOLDERS))
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        and any(f"{node.module}.{alias.name}.".startswith(optional) for alias in node.names)
    ] == []


def test_nothing_assigns_to_a_trainer():
    assert [
        (name, ast.unparse(node))
        for name, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and not isinstance(node.ctx, ast.Load)
        and re.search(r"(^|[._])trainer\.", ast.unparse(node))
    ] == []
