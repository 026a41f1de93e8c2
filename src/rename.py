"""Renames the package, its command, the config targets and the docs: `make rename NAME=myproject`."""

import importlib.util
import keyword
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLD = "steadytrain"
SUFFIXES = {".py", ".yaml", ".yml", ".toml", ".json", ".md", ".txt", ""}
# Finished runs keep their config as it was.
SKIPPED = {".git", ".venv", "outputs", "__pycache__"}


def rename(new: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", new) or keyword.iskeyword(new):
        sys.exit("Give a lower-case Python name, as in: make rename NAME=myproject")
    if importlib.util.find_spec(new) or (ROOT / new).exists():
        sys.exit(f"'{new}' is taken by a module or folder. Choose another name.")
    for folder, folders, names in os.walk(ROOT):
        folders[:] = [name for name in folders if name not in SKIPPED and not name.endswith("_cache")]
        for path in (Path(folder, name) for name in names):
            if path.suffix in SUFFIXES and not path.is_symlink():
                before = path.read_bytes()
                after = re.sub(rf"\b{OLD}\b".encode(), new.encode(), before)
                after = re.sub(rf"\b{OLD.upper()}_".encode(), f"{new.upper()}_".encode(), after)
                if after != before:
                    path.write_bytes(after)
    (ROOT / "src" / OLD).rename(ROOT / "src" / new)
    print(f"Renamed {OLD} to {new}.")


if __name__ == "__main__":
    rename(sys.argv[1] if len(sys.argv) > 1 else "")
