"""Undoes a run's changes to a caller's objects when the next run starts. Until then the caller can read them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from steadytrain.state.digests import digest
from steadytrain.state.snapshot import Change, Roots, Snapshot, put_back

# By the id of an object that is still alive: each change, and the digest of the value that it left.
_LEFT: dict[int, list[tuple[Change, str]]] = {}


@contextmanager
def noting_changes(roots: Roots) -> Iterator[None]:
    """Notes what is changed inside in each of these objects, so that `take_back` can undo it later."""
    found = {key: Snapshot({key: root}) for key, root in roots.items()}
    try:
        yield
    finally:
        for key, root in roots.items():
            _note(root, found[key].changes())


def _note(root: Any, changes: list[Change]) -> None:
    _LEFT.pop(id(root), None)
    with suppress(TypeError):  # a plain list of samples, which takes no weak reference
        if changes:
            weakref.finalize(root, _LEFT.pop, id(root), None)
            _LEFT[id(root)] = [(change, digest(change.value)) for change in changes]
            _bind(root, None)


def take_back(root: Any) -> None:
    """Undoes the noted changes to an object, except those that its owner has written over since."""
    _bind(None, root)
    put_back([change for change, left in _LEFT.get(id(root), ()) if digest(change.value) == left])
    _bind(root, None)


def _bind(old: Any, new: Any) -> None:
    """Swaps the object in or out of its notes. If they always held it, a dropped model would never be freed."""
    for change, _ in _LEFT.get(id(new if old is None else old), ()):
        if change.holder.thing is old:
            change.holder.thing = new
