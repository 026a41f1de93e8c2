"""torch's private parts are used in one module."""

import ast
import re

from helpers import ROOT

PRIVATE = re.compile(r"_[a-zA-Z]\w*(?<!_)_?")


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
