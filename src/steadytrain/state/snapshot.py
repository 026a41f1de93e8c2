"""Walks users' objects and notes all that they hold, so that changes to them can be found, saved and undone."""

import io
import math
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cache
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from steadytrain.files.io import is_installed
from steadytrain.state.holders import (
    ATOMS,
    CONTAINERS,
    Array,
    Container,
    Generator,
    Holder,
    Object,
    Opaque,
    attributes_of,
    is_generator,
    is_table,
    parts_of,
)
from steadytrain.state.modules import has_extra_state
from steadytrain.state.slots import pruned_in
from steadytrain.tensors import is_dense, local_part

Roots = Mapping[str, Any]  # by key in the config, such as "model", "policy.ema" or "data.train"

_OF_MODULES = frozenset({*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"})
_OF_OPTIMIZERS = frozenset({"state", "param_groups", "defaults"})  # their state_dict has these
_ALWAYS_ENTERED = (nn.Module, Optimizer, LRScheduler, Dataset, SimpleNamespace, Namespace)


class _Allowance:
    """The budget for looking into one root and copying its arrays. A dataset is mostly data, and so gets less."""

    def __init__(self, root: str, copies_all: bool) -> None:
        is_data = root.partition(".")[0] == "data"
        self.things = 1_000 if is_data else 200_000
        self.bytes = 2**24 if is_data else math.inf if copies_all else 2**28
        # Arrays of more bytes are compared by a sample. A tensor counts its own writes, so it needs less comparing.
        self.compared_of_array = 2**20 if is_data else math.inf
        self.compared_of_tensor = 2**16 if is_data else math.inf


class Change(NamedTuple):
    """An attribute that has another value; or, without a name, a thing whose contents have changed."""

    holder: Holder
    name: str | None

    @property
    def path(self) -> str:
        """The path of what has changed, such as "task.steps"."""
        return self.holder.path if self.name is None else f"{self.holder.path}.{self.name}"

    @property
    def value(self) -> Any:
        """The present value of the attribute, or the thing's present contents."""
        return self.holder.get(self.name)

    def put_back(self) -> None:
        """Undoes this change."""
        self.holder.put_back(self.name)


def is_within(path: str, others: Iterable[str]) -> bool:
    """Returns whether a path is one of the others, or lies below one of them."""
    return any(path == other or path.startswith((f"{other}.", f"{other}[")) for other in others)


class Snapshot:
    """Remembers all that can be reached from some root objects, as it is now.

    The weights of the root "model" are known by their paths, but are watched only if `watches_weight` says so.
    """

    def __init__(self, roots: Roots, watches_weight: Callable[[Tensor], bool] | None = None) -> None:
        self.roots = roots
        self.holders: dict[str, Holder] = {}  # by path
        self.by_id: dict[int, Holder] = {}
        self._watches_weight = watches_weight
        model = roots.get("model")
        self._models = set(map(id, model.modules())) if model is not None else set()
        self._roots = {id(root): name for name, root in reversed(list(roots.items()))}
        for name, root in roots.items():
            self.add(name, root)

    def add(self, path: str, thing: Any) -> None:
        """Adds a root, breadth first, so each thing gets its shortest path and the budget is spent near the top."""
        allowance, root = _Allowance(path, copies_all=self._watches_weight is not None), path
        pending = deque([(path, thing, True)])
        while pending:
            path, thing, is_strict = pending.popleft()
            if type(thing) in ATOMS or id(thing) in self.by_id or self._roots.get(id(thing), root) != root:
                continue
            holder = self._note(self._holder_of(path, thing, allowance))
            holder.is_strict = not _answers_for_itself(thing) if isinstance(holder, Object) else is_strict
            children = self._children_of(holder, allowance)
            pending += ((path + ending, child, holder.is_strict) for ending, child in children)

    def _note(self, holder: Holder) -> Holder:
        self.holders[holder.path] = self.by_id[id(holder.thing)] = holder
        return holder

    def _holder_of(self, path: str, thing: Any, allowance: _Allowance) -> Holder:
        if isinstance(thing, CONTAINERS):
            return Container(path, thing)
        if is_dense(thing) or (isinstance(thing, np.ndarray) and thing.flags.writeable):
            size = local_part(thing).nbytes if isinstance(thing, Tensor) else thing.nbytes
            is_copied = size <= allowance.bytes
            allowance.bytes -= size * is_copied
            limit = allowance.compared_of_tensor if isinstance(thing, Tensor) else allowance.compared_of_array
            return Array(path, thing, is_copied, is_compared_whole=size <= limit)
        if is_generator(thing):
            return Generator(path, thing)
        if id(thing) in self._roots or is_entered(thing):
            is_whole = self._watches_weight is not None or id(thing) not in self._models
            return Object(path, thing, self._ignored(thing, is_whole), is_whole)
        is_iterator = isinstance(thing, Iterator) and not isinstance(thing, io.IOBase)
        return (Opaque if is_iterator or is_table(thing) else Holder)(path, thing)

    def _ignored(self, owner: Any, is_whole: bool) -> Collection[str]:
        names = ignored_in(owner) | self._saved_elsewhere(owner)
        if isinstance(owner, nn.Module):  # the next pruning ranks the weight as the last pass has left it
            names -= set(pruned_in(owner))
        return names - {"training"} if is_whole else names

    def _saved_elsewhere(self, thing: Any) -> frozenset[str]:
        """Returns what a run's optimizer has in its `state_dict`. A wrapper's may give only the inner one's state."""
        if not (isinstance(thing, Optimizer) and id(thing) in self._roots):
            return frozenset()
        wraps = any(isinstance(value, Optimizer) for value in attributes_of(thing).values())
        return _OF_OPTIMIZERS - {"state"} if wraps else _OF_OPTIMIZERS

    def _children_of(self, holder: Holder, allowance: _Allowance) -> Iterable[tuple[str, Any]]:
        thing = holder.thing
        if isinstance(thing, MethodType):
            return [(".__self__", thing.__self__)]
        if isinstance(holder, Container):
            if len(thing) > allowance.things or ATOMS.issuperset(map(type, holder.was)):
                return ()
            allowance.things -= len(thing)
        unwatched: dict[str, Any] = {}
        parts = parts_of(thing) if id(thing) in self._models else {}
        for name, part in parts.items():
            if isinstance(part, Tensor) and not (self._watches_weight and self._watches_weight(part)):
                unwatched[name] = part
        if names := self._saved_elsewhere(thing):
            unwatched = {name: value for name, value in attributes_of(thing).items() if name in names}
        for name, part in unwatched.items():
            if id(part) not in self.by_id:
                self._note(Holder(f"{holder.path}.{name}", part))
        # Users also hang values on a parameter, as pruning's masks and ages.
        hung = {f"{name}.__dict__": vars(part) for name, part in parts.items() if type(part) is nn.Parameter}
        return [*((f".{name}", part) for name, part in (parts | hung).items()), *holder.children()]

    def changes(self, spared: Collection[str] = ()) -> list[Change]:
        """Returns what has changed since the snapshot was taken, except at or below the `spared` paths."""
        found = (Change(holder, name) for holder in self.holders.values() for name in holder.changed())
        return [change for change in found if not is_within(change.path, spared)]

    def put_back(self, spared: Collection[str] = ()) -> None:
        """Undoes what has changed since the snapshot was taken, except at or below the `spared` paths."""
        put_back(self.changes(spared))

    def generators(self) -> list[Generator]:
        """Returns the holders of the random generators that were found."""
        return [holder for holder in self.holders.values() if isinstance(holder, Generator)]


def put_back(changes: Iterable[Change]) -> None:
    """Undoes the changes, except in an array that was too large to copy. A checkpoint still saves such an array."""
    for change in changes:
        if getattr(change.holder, "can_put_back", True):
            change.put_back()


@contextmanager
def preserved(roots: Roots, spared: Collection[str] = ()) -> Iterator[Snapshot]:
    """Undoes all that is done inside to the objects' attributes, but for the `spared` paths."""
    found = Snapshot(roots)
    try:
        yield found
    finally:
        found.put_back(spared)


def ignored_in(owner: Any) -> frozenset[str]:
    """Returns the names of the attributes that are no part of an object's state."""
    kind: type = type(owner)
    if not isinstance(owner, nn.Module):
        # What a library has hidden even from subclasses, such as a cache of connections, is its own affair.
        names = getattr(owner, "__dict__", ()) if is_from_library(kind.__module__) else ()
        return _untracked_of(kind).union(name for name in names if name.startswith(f"_{kind.__name__}__"))
    # Pruning and the older weight and spectral norms work a weight out anew in each pass.
    sources = (name.rpartition("_") for name in dict(owner.named_parameters(recurse=False)))
    recomputed = {weight for weight, _, ending in sources if ending in ("orig", "g")}
    return _untracked_of(kind) | _OF_MODULES | recomputed


@cache
def _untracked_of(kind: type) -> frozenset[str]:
    """Returns the attributes that a class and its parents have asked to be left alone."""
    lists = (vars(parent).get("untracked", ()) for parent in kind.__mro__)
    return frozenset(name for names in lists for name in ([names] if isinstance(names, str) else names))


@cache
def is_from_library(module: str) -> bool:
    """Returns whether the module of this name is in the standard library or an installed package."""
    if module == "__main__":  # a profiler that runs the user's script keeps its own file under this name
        return False
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    file = getattr(sys.modules.get(module), "__file__", None)
    return is_installed(file) if file else is_standard


def is_entered(thing: Any) -> bool:
    """Returns whether a snapshot looks at this object's attributes.

    A library's files, file systems, locks, writers and tables are left alone. Its transforms and estimators are
    entered, since they may hold state.
    """
    if isinstance(thing, _ALWAYS_ENTERED):
        return True
    kind = type(thing)
    if isinstance(thing, type | ModuleType | FunctionType | Enum | Tensor):
        return False
    if not is_from_library(kind.__module__):
        return True
    package = kind.__module__.partition(".")[0]
    is_resource = any(hasattr(kind, name) for name in ("open", "close", "__exit__", "__next__"))
    is_collection = hasattr(kind, "__len__") and not callable(thing)
    return not (package in (*sys.stdlib_module_names, "torch", "numpy") or is_resource or is_collection)


def _answers_for_itself(owner: Any) -> bool:
    """Returns whether an object is a library's, or has said in a `state_dict` of its own what its state is."""
    method = getattr(type(owner), "state_dict", None)
    is_inherited = method is None or method.__module__.startswith(("torch.", "steadytrain.contracts"))
    is_library = is_from_library(type(owner).__module__) and not isinstance(
        owner, SimpleNamespace | Namespace
    )
    return is_library or not is_inherited or has_extra_state(owner)
