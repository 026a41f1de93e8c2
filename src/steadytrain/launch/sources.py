"""Finds the source files that a process runs, compares them with a run's kept code, and spots secrets in them."""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import steadytrain
from steadytrain.config.secrets import secrets_in_environment
from steadytrain.files.io import is_installed
from steadytrain.files.limits import SOURCE_BYTES
from steadytrain.files.redaction import known_secrets
from steadytrain.launch.script import script_path
from steadytrain.runs.code import SCRIPT, KeptCode, Listed, is_safe_name

_SHORTEST = 8  # the shortest secret to search for; a shorter one may be any word of the code

# What may stand between a name and its text, as in `key: str = "`, `["key"] = "` and `{"key": "`.
_IS = rb"""s?(?![a-z])\w*["']?\]?(?: *: *[\w\[\] |]+)? *[=:] *b?["']"""
_ANY_TEXT = rb"""[^\s"'{<$]{4,}["']"""
_VARIABLE_NAME = re.compile(rb"""["'][A-Z_]+_(?:KEY|TOKEN|SECRET|PASSWORD|ENV)["']$""")  # of the environment
_RANDOM_TEXT = rb"""[\w+/=.-]*?(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12,}[\w+/=.-]*["']"""
# Each pattern begins with a literal, which is found many times faster than an alternation. They match lower case.
_PATTERNS = [
    *(word + _IS + _ANY_TEXT for word in (b"secret", b"password", b"passwd", b"passphrase")),
    *(
        word + _IS + _ANY_TEXT
        for word in (b"api_?key", b"access_(?:key|token)", b"auth_token", b"private_key")
    ),
    *(word + _IS.replace(b"[=:]", b"[=:,]") + _RANDOM_TEXT for word in (b"key", b"token")),
    *(
        word + rb"(?=[\w.~+/=%-]*\d)[\w.~+/=%-]{12,}[\"'&]"
        for word in (b"bearer ", b"basic ", b"token=", b"key=")
    ),
    rb"-----begin [a-z ]*private key",
    rb"://[^\s/:@\"'{]+:[^\s/@\"'{]+@",
    *(prefix + rb"(?=[a-z]*\d)[a-z\d]{20}" for prefix in (b"hf_", b"ghp_", b"sk-(?:[a-z]+-)?")),
    rb"akia[a-z\d]{16}[\"']",
]

_Named = dict[str, "Source"]  # by the file's name in a run's code/

# The spec and the source of each module, as first read. A sweep's later jobs run what its first job imported,
# whatever has been edited since. A reload gives a module a new spec, and so it is read again.
_seen: dict[str, tuple[Any, _Named]] = {}


def line_with_credential(content: bytes) -> int | None:
    """Returns the number of the first line that seems to hold a password or a key, or None."""
    lower = content.lower()
    matches = (found for pattern in _PATTERNS for found in re.finditer(pattern, lower))
    places = [found.start() for found in matches if not _VARIABLE_NAME.search(content, *found.span())]
    for value in (*secrets_in_environment().values(), *known_secrets()):
        if len(value) >= _SHORTEST and (place := content.find(value.encode(errors="replace"))) >= 0:
            places.append(place)
    return content.count(b"\n", 0, min(places)) + 1 if places else None


def named_for_credentials(module: str) -> bool:
    """Returns whether a user's module has a name such as `secrets` or `my_credentials`."""
    package, *_ = parts = module.lower().split(".")
    return package != steadytrain.__name__ and any(
        re.fullmatch(r"(\w+_)?(secrets?|credentials?|passwords?|api_keys?)", part) for part in parts
    )


@dataclass(frozen=True)
class Source:
    """A source file as it was when this process first read it."""

    content: bytes  # cut short if it is too large
    sha256: str
    module: str | None
    home: str  # the absolute path of the original, even if a kept copy was read

    @classmethod
    def read(cls, path: Path | str, module: str | None, home: str | None = None) -> "Source | None":
        """Reads a file, or returns None if it is missing or unreadable."""
        if not os.path.isfile(path):
            return None
        with suppress(OSError), open(path, "rb") as file:
            content = file.read(SOURCE_BYTES + 1)
            digest = hashlib.sha256(content)
            while more := file.read(2**20):
                digest.update(more)
            return cls(content, digest.hexdigest(), module, os.path.abspath(home or path))
        return None

    @property
    def was_imported(self) -> bool:
        """Whether this process has imported the file. Only this package's files are kept without being imported."""
        return self.module in sys.modules or str(self.module).partition(".")[0] != steadytrain.__name__

    @cached_property
    def reason_to_leave_out(self) -> str | None:
        """Why a run's folder must not hold this file, or None if it may."""
        if len(self.content) > SOURCE_BYTES:
            return f"it is larger than {SOURCE_BYTES // 2**20} MB"
        if self.module and named_for_credentials(self.module):
            return "its name says that it holds secrets"
        line = line_with_credential(self.content)
        return f"line {line} seems to hold a secret" if line else None


def imported_sources(build: Callable[..., Any] | None = None) -> _Named:
    """Returns the sources of the imported modules that are not installed, and of the script that defines `build`.

    Unless this package is installed, all of it is included, since training does not import the tools.
    """
    found = dict(_own_package())
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            attributes = object.__getattribute__(module, "__dict__")  # or a lazy one would load
            found |= _first_seen(name, attributes)
    for script in _first_seen(SCRIPT, getattr(build, "__globals__", {})).values():
        found = {name: source for name, source in found.items() if source.home != script.home} | {
            SCRIPT: script
        }
    return found


def _first_seen(name: str, attributes: dict[str, Any]) -> _Named:
    mark = attributes.get("__spec__") or attributes.get("__loader__")
    if name not in _seen or _seen[name][0] is not mark:
        _seen[name] = mark, _source_of(name, attributes)
    return _seen[name][1]


def _source_of(name: str, attributes: dict[str, Any]) -> _Named:
    loader, spec, home = attributes.get("__loader__"), attributes.get("__spec__"), attributes.get("__file__")
    if not (isinstance(loader, SourceFileLoader) and str(home).endswith(".py")) or is_installed(home):
        return {}
    module, kept_as = None, os.path.basename(str(home))
    if spec and name != SCRIPT:
        module = spec.name
        package = sys.modules.get(module.partition(".")[0])  # torch generates modules of its own elsewhere
        if module in ("sitecustomize", "usercustomize") or is_installed(getattr(package, "__file__", None)):
            return {}
        kept_as = module.replace(".", "/") + ("/__init__.py" if "__path__" in attributes else ".py")
    if os.path.basename(str(home)).startswith(".") or not is_safe_name(kept_as):
        return {}
    source = Source.read(loader.path, module, home)
    return {kept_as: source} if source else {}


@cache
def _own_package() -> _Named:
    root, home, found = Path(steadytrain.__path__[0]), Path(steadytrain.__file__).parent, {}
    for path in () if is_installed(root) else root.rglob("*.py"):
        name = f"{steadytrain.__name__}/{path.relative_to(root)}"
        module = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if is_safe_name(name) and (source := Source.read(path, module, str(home / path.relative_to(root)))):
            found[name] = source
    return found


def present_sources(kept: KeptCode, build: Callable[..., Any] | None = None) -> _Named:
    """Returns the imported sources, and today's version of each other file in `kept` that can be found."""
    found = imported_sources(build)
    for name in kept.files.keys() - found.keys():
        listed = kept.files[name]
        for place in _places(name, listed):
            if source := Source.read(place, listed.module):
                found[name] = source
                break
    return found


def _places(name: str, listed: Listed) -> list[Path | str]:
    """Returns the paths at which today's version of a kept file may lie."""
    if name == SCRIPT:
        return [script_path()]
    top, _, rest = name.removesuffix(".py").partition("/")
    with suppress(ImportError, ValueError):
        if listed.module and (spec := importlib.util.find_spec(top)):  # This imports nothing.
            folders = spec.submodule_search_locations or ()
            origin = getattr(spec.loader, "path", spec.origin)  # The two differ for kept code.
            return [Path(folder, f"{rest}.py") for folder in folders] if rest else [origin or ""]
    return [listed.home]


def differing_files(kept: KeptCode, present: _Named) -> list[str]:
    """Returns the names of the kept files that differ from the present ones.

    A missing file counts only if its package is present, since a script may have stayed on another machine.
    """
    packages = {name.partition("/")[0] for name in present if name != SCRIPT}

    def differs(name: str, listed: Listed) -> bool:
        if name in present:
            return present[name].sha256 != listed.sha256
        return bool(listed.module) and name.partition("/")[0] in packages

    return [name for name, listed in sorted(kept.files.items()) if differs(name, listed)]


def changed_files(kept: KeptCode, present: _Named) -> list[str]:
    """Returns the differing files that can matter: those that the run or this process has imported."""
    return [
        name
        for name in differing_files(kept, present)
        if kept.files[name].imported or (name in present and present[name].was_imported)
    ]


def installed_packages() -> dict[str, str]:
    """Returns each installed package's version, from its folder's name: the metadata takes 0.3 s to read."""
    found: dict[str, str] = {}
    for folder in reversed(sys.path):
        with suppress(OSError):
            for entry in os.listdir(folder):
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    found[name.lower()] = version
    return dict(sorted(found.items()))
