"""Fingerprints what a run depends on besides its config and source files: live objects, their code, and the data."""

import dis
import inspect
import os
import random
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import psutil
from torch import nn
from torch.utils.data import Dataset, IterableDataset

from steadytrain.files.redaction import is_secret, redacted
from steadytrain.hardware.randomness import derive_seed, generators_preserved, seed_host
from steadytrain.state.digests import Digester, digest, settings_and_parts_of, settings_of
from steadytrain.state.holders import ATOMS, CONTAINERS, Generator
from steadytrain.state.snapshot import Roots, is_entered, is_from_library, preserved

# Each entry is a number's repr, or "#" and a digest. None is never compared, as for a value that training changes.
Fingerprint = dict[str, str | None]

# Entries whose names have these prefixes are compared only if both fingerprints have them.
OF_FILE, OF_FIRST_VALUES = "the contents of ", "the first values of "

_SAMPLE_SECONDS, _MOST_SAMPLES = 0.1, 1023  # for each dataset
_DEPTH, _PARTS = 4, 16  # how far one attribute is taken apart
_FILE_BYTES = 2**22  # from each end of a file


def differences(before: Mapping[str, str | None], now: Mapping[str, str | None]) -> list[str]:
    """Returns the names that differ, with both values if they are numbers."""
    found = []
    for name in {**before, **now}:
        old, new = before.get(name, ""), now.get(name, "")
        if old == new or old is None or new is None:
            continue
        dataset, is_of_samples, _ = name.partition(" samples ")
        if not (is_of_samples or name.startswith((OF_FILE, OF_FIRST_VALUES))):
            found.append(
                f"{name} ({old} -> {new})" if is_number_entry(old) and is_number_entry(new) else name
            )
        elif old and new:  # a slower start has read fewer samples, and a file may have been cleared away
            found.append(f"the samples of {dataset}" if is_of_samples else name.partition(" @")[0])
    return list(dict.fromkeys(found))


def is_number_entry(entry: str | None) -> bool:
    """Returns whether a fingerprint's entry is a number, and not a digest."""
    return bool(entry) and not str(entry).startswith("#")


def of_data(fingerprint: Mapping[str, str | None]) -> Fingerprint:
    """Returns the entries of a fingerprint that describe the data."""
    return {name: entry for name, entry in fingerprint.items() if name.startswith(("data", "the file data"))}


def without_moved(first: Fingerprint, last: Fingerprint) -> Fingerprint:
    """Returns `first` with None for what a run has changed, but for a number that the next run will put back."""

    def is_put_back(name: str) -> bool:
        return name.startswith(("task.", "update.", "policy.", "data.")) and is_number_entry(first.get(name))

    return first | {
        name: None for name, now in last.items() if first.get(name) != now and not is_put_back(name)
    }


class Fingerprinter:
    """Builds a fingerprint in `entries`. It follows code from the objects' classes to the globals that they read."""

    def __init__(self, roots: Roots) -> None:
        """No root, and no weight of the model, counts as a part of whatever else refers to it."""
        self.entries: Fingerprint = {}
        self._code: dict[int, Any] = {}
        self._pending: list[Any] = []
        model = roots.get("model", nn.Module())
        self._apart = {
            id(part) for part in (*roots.values(), *model.modules(), *model.parameters(), *model.buffers())
        }
        self._new_digester = partial(Digester, self._meet_code, self._apart)
        self._digest = self._new_digester()

    def add_object(self, key: str, thing: Any, with_settings: bool = True) -> int:
        """Adds an object's attributes and code, and returns how many bytes of arrays it has read.

        Without `with_settings` it leaves out single numbers and texts, for an object that has those from the config.
        """
        self._digest = self._new_digester()  # each object has an allowance of its own
        self._meet_code(type(thing))
        if not is_entered(thing):
            self.entries[key] = f"#{digest(thing)}"
            return 0
        for name, value in settings_and_parts_of(thing).items():
            if with_settings or not (type(value) in ATOMS or isinstance(value, PurePath)):
                self._add(f"{key}.{name}", value)
        bytes_held = self._digest.bytes_read
        self._follow_code()
        return bytes_held

    def add_model(self, model: nn.Module) -> None:
        """Adds the model's settings and code, but not its weights, which training changes and a resume replaces."""
        of_libraries, self._digest = [], self._new_digester()
        for path, module in model.named_modules(prefix="model"):
            self._meet_code(type(module))
            if is_from_library(type(module).__module__):
                of_libraries.append(
                    {name: setting for name, setting in settings_of(module).items() if name[0] != "_"}
                )
            else:
                for name, value in settings_of(module).items():
                    self._add(f"{path}.{name}", value)
        flags = (
            [parameter.requires_grad for parameter in model.parameters()],
            [layer.training for layer in model.modules()],
        )
        self._add("the settings of the model's layers", list(map(self._digest, of_libraries)))
        self._add("which parts of the model are frozen", flags)
        self._follow_code()

    def add_code(self, code: Any) -> None:
        """Adds a function or a class, and the user's code and globals that it refers to."""
        self._digest(code)
        self._follow_code()

    def _add(self, name: str, value: Any, place: str = "", depth: int = _DEPTH) -> None:
        parts = _compared_apart(value, is_variable=bool(place)) if depth else {}
        if parts and id(value) not in self._apart:
            for ending, part in parts.items():
                self._add(name + ending, part, place, depth - 1)
            return
        if _is_clock_reading(value):
            self.entries[name + place] = None
            return
        if isinstance(value, str):  # a key may be replaced, and must not be guessed from its digest
            value = None if is_secret(name.rpartition(".")[2], value) else redacted(value)
        self.entries[name + place] = (
            repr(value) if type(value) in (bool, int, float) else f"#{self._digest(value)}"
        )

    def _meet_code(self, code: Any) -> None:
        for definition in code.__mro__ if isinstance(code, type) else [inspect.unwrap(code)]:
            module = str(getattr(definition, "__module__", None))
            # This package's files are compared whole.
            if (
                id(definition) not in self._code
                and not is_from_library(module)
                and module.partition(".")[0] != "steadytrain"
            ):
                self._code[id(definition)] = definition
                self._pending.append(definition)

    def _follow_code(self) -> None:
        while self._pending:
            code = self._pending.pop(0)
            if isinstance(code, type):
                self._add_class(code)
            elif isinstance(code, FunctionType):
                self._add_function(code)

    def _add_class(self, kind: type) -> None:
        for name, member in vars(kind).items():
            parts = [getattr(member, part, None) for part in ("__func__", "fget", "fset")]
            held: list[Any] = [member.func] if isinstance(member, cached_property) else [member, *parts]
            if functions := [part for part in held if isinstance(part, FunctionType)]:
                for function in functions:
                    self._meet_code(function)
            elif not name.startswith(("__", "_abc_")):
                self._add(f"the class attribute {kind.__name__}.{name}", member)

    def _add_function(self, function: FunctionType) -> None:
        name = function.__qualname__.rpartition("<locals>.")[2]
        instructions = _instructions(function.__code__, function.__doc__)
        earlier = self.entries.get(entry := f"the code of {name}")  # of another function of that name
        self.entries[entry] = (
            f"#{self._digest((earlier, instructions, function.__defaults__, function.__kwdefaults__))}"
        )
        values = {
            variable: function.__globals__[variable]
            for variable in _names_in(function.__code__)
            if variable in function.__globals__
        }
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                values[variable] = cell.cell_contents
        for variable, value in values.items():
            if not isinstance(value, ModuleType) and variable != "__class__":
                self._add(f"the variable {variable}", value, place=f" in {name}")

    def add_dataset(self, key: str, dataset: Any, with_settings: bool) -> None:
        """Adds a dataset, the files that its attributes name, and some samples unless the attributes hold them."""
        bytes_held = self.add_object(key, dataset, with_settings)
        if isinstance(dataset, list | tuple):
            return
        paths = {
            name: value for name, value in settings_of(dataset).items() if isinstance(value, str | PurePath)
        }
        files = {name: (path, file_digest(path)) for name, path in paths.items() if os.path.isfile(path)}
        if not isinstance(dataset, IterableDataset):
            self.entries |= _sample_digests(key, dataset, bytes_held)
        for name, (path, before) in files.items():  # a file that the dataset writes to is no input
            self.entries[f"the file {key}.{name}"] = before if file_digest(path) == before else None


def _compared_apart(value: Any, is_variable: bool) -> dict[str, Any]:
    """Returns a value's parts by the endings of their names, if each is to have an entry of its own.

    Then the part that has changed is named, and one that training moves, such as a cache, does not hide the others.
    """
    if isinstance(value, CONTAINERS):
        is_joined = (
            type(value) is list and len(value) <= _PARTS and all(isinstance(x, Dataset) for x in value)
        )
        return (
            {"": list} | {f"[{at}]": dataset for at, dataset in enumerate(value)}
            if value and is_joined
            else {}
        )
    is_users = is_entered(value) and not is_from_library(type(value).__module__)
    if isinstance(value, Namespace | SimpleNamespace | Dataset) or (is_users and not is_variable):
        return {"": type(value)} | {f".{name}": part for name, part in settings_and_parts_of(value).items()}
    return {}


def _is_clock_reading(value: Any) -> bool:
    """Returns whether a value is a time at which this process was running, such as a script notes at its start."""
    if type(value) is not float or value == round(value, 3):
        return False
    age = time.time() - psutil.Process().create_time() + 1
    return any(0 <= clock() - value <= age for clock in (time.time, time.monotonic, time.perf_counter))


def _instructions(code: CodeType, docstring: str | None = None) -> Any:
    """Returns all that decides what the code does, and so neither its comments nor its line numbers."""
    constants = (None if constant is docstring else constant for constant in code.co_consts)
    parts = [
        _instructions(constant) if isinstance(constant, CodeType) else constant for constant in constants
    ]
    return code.co_code, code.co_names, parts


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields the names of the globals that the code reads."""
    yield from (
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def file_digest(path: Any) -> str | None:
    """Returns an entry for a file, made from its size and both its ends, or None if it cannot be read."""
    with suppress(OSError), open(path, "rb") as file:
        start, size = file.read(_FILE_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(len(start), size - _FILE_BYTES))
        return f"#{digest([size, *(np.frombuffer(part, np.uint8) for part in (start, file.read()))])}"
    return None


def _sample_digests(key: str, dataset: Any, bytes_held: int) -> Fingerprint:
    """Returns entries for groups of 1, 2, 4, ... samples while time allows, or none if a second reading differs."""
    order = random.Random(0).sample(range(len(dataset)), min(len(dataset), _MOST_SAMPLES))
    entries, first = Fingerprint(), 0
    with generators_preserved(), preserved({key: dataset}) as found:
        read, deadline = partial(_read, dataset, found.generators()), time.monotonic() + _SAMPLE_SECONDS
        if bytes_held >= len(dataset) * _bytes_of_a_sample(dataset) > 0:
            return {}
        while first < len(order) and (first < 3 or time.monotonic() < deadline):
            samples = read(indices := order[first : 2 * first + 1])
            if samples and samples[:16] != read(indices[:16]):
                return {}
            entries[f"{key} samples {first} to {2 * first}"] = f"#{digest(samples)}" if samples else None
            first = 2 * first + 1
    return entries


def _bytes_of_a_sample(dataset: Any) -> int:
    digester = Digester()
    with suppress(Exception):
        digester(dataset[0])
    return digester.bytes_read


def _read(dataset: Any, generators: list[Generator], indices: Iterable[int]) -> list[str]:
    """Returns the samples' digests, or none if one cannot be read. The run reports that, and the user may mend it."""
    seed_host(0)
    for at, generator in enumerate(generators):
        generator.seed(derive_seed(at))
    with suppress(Exception):
        return [digest(dataset[index]) for index in indices]
    return []
