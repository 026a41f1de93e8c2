"""A caller's objects keep what a run did to them, for the caller to read. The next run takes that back first."""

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
    found = {key: Snapshot({key: root}) for key, root in roots.items()}
    try:
        yield
    finally:
        for key, root in roots.items():
            _note(root, found[key].changes())


def _note(root: Any, changes: list[Change]) -> None:
    _LEFT.pop(id(root), None)
    with suppress(TypeError):  # a plain list of samples, whose end could not be noticed
        if changes:
            weakref.finalize(root, _LEFT.pop, id(root), None)
            _LEFT[id(root)] = [(one, digest(one.value)) for one in changes]
            _bind(root, None)


def take_back(root: Any) -> None:
    """Undoes the noted changes, but for those that the object's owner has written over since."""
    _bind(None, root)
    put_back([one for one, left in _LEFT.get(id(root), ()) if digest(one.value) == left])
    _bind(root, None)


def _bind(old: Any, new: Any) -> None:
    """Between uses the notes must not hold the object itself, or a model that its owner drops would never be freed."""
    for change, _ in _LEFT.get(id(new if old is None else old), ()):
        if change.holder.thing is old:
            change.holder.thing = new
