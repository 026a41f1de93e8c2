"""Saves and restores whatever training changes in the attributes of users' objects."""

import io
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.hardware.torch_private import hooks_of
from steadytrain.state.digests import digest
from steadytrain.state.encoding import Secret, Unsavable, decode, encode, holds_secret
from steadytrain.state.holders import Array, Container, Generator, Object, Opaque, size_of
from steadytrain.state.packing import copied
from steadytrain.state.snapshot import Change, Roots, Snapshot, is_entered, is_within, preserved, put_back

_SMALL_CACHE = 2**18  # bytes; up to here it costs little to save a dict that may only look like a cache
_LEFT_OUT = object()  # stands for a change that is not saved


class Attributes:
    """Tracks how the attributes of some root objects differ from what they were when this was made.

    Only the differences are saved, so a resume can still change a setting that training leaves alone.
    """

    def __init__(
        self, roots: Roots, driven: Collection[tuple[int, str]] = (), is_strict: bool = True
    ) -> None:
        """`driven` are the attributes that value policies write, each as its owner's id and its name."""
        self.roots, self._built, self._driven = roots, Snapshot(roots), driven
        self.caches: set[str] = set()  # the paths of what is filled once, and would be filled the same again
        self._is_strict = is_strict  # or else what cannot be saved is left out
        self._loaded: State = {}
        for path, layer in roots["model"].named_modules(prefix="model") if "model" in roots else ():
            owners = (getattr(hook, "__self__", hook) for hook in hooks_of(layer))
            # A hook that is an object may have state, and nothing but its layer may refer to it.
            for at, owner in enumerate(
                [owner for owner in owners if is_entered(owner) and not self.knows(owner)]
            ):
                self.include(f"{path}.(hook {at})", owner)

    def changes(self) -> list[Change]:
        """Returns the changes since the objects were built, except in attributes that value policies write."""
        return [
            change
            for change in self._built.changes()
            if (id(change.holder.thing), change.name) not in self._driven
        ]

    def lasting_changes(self) -> list[Change]:
        """Returns the changes that are not in a cache."""
        return [change for change in self.changes() if not is_within(change.path, self.caches)]

    def state_dict(self) -> State:
        """Returns, by the path of each thing that has changed, its class and its new attributes or contents."""
        changed: State = {}
        for change in self.changes():
            if (saved := self._saved_form(change)) is not _LEFT_OUT:
                holder = change.holder
                entry = changed.setdefault(holder.path, {"class": type(holder.thing).__name__, "values": {}})
                entry["values"][change.name] = saved
        for entry in changed.values():  # in one order, whichever attribute came first
            entry["values"] = dict(sorted(entry["values"].items()))
        state = {"changed": changed, "caches": sorted(self.caches)}
        return {key: part for key, part in state.items() if part}

    def _saved_form(self, change: Change) -> Any:
        value, is_cache = change.value, is_within(change.path, self.caches)
        if is_cache and _is_made_anew(change):
            return _LEFT_OUT
        try:
            if isinstance(change.holder, Opaque):
                raise Unsavable(value)
            is_dict = change.name is None and isinstance(change.holder.thing, dict)
            pairs = zip(value[::2], value[1::2], strict=True) if is_dict else [(change.name, value)]
            if any(holds_secret(*pair) for pair in pairs):
                return _LEFT_OUT
            return encode(value, self._built.by_id)
        except Secret:
            return _LEFT_OUT
        except Unsavable as error:
            culprit = error.args[0]
            is_reopened = is_cache or isinstance(culprit, io.IOBase) or _is_memoised(change)
            if is_reopened or not (self._is_strict and change.holder.is_strict):
                return _LEFT_OUT
            raise self.refusal(
                change,
                f"a checkpoint cannot hold the {type(culprit).__name__} in it. Keep what matters of it as numbers, tensors "
                "or plain objects, such as an index in place of an iterator, or a list in place of a table",
            ) from None

    def refusal(self, change: Change, reason: str) -> UsageError:
        """Returns an error that says why a change cannot be kept, and how to mark the attribute as `untracked`."""
        owners = (holder for holder in self._built.holders.values() if isinstance(holder, Object))
        above = [
            holder for holder in owners if change.path.startswith(f"{holder.path}.") and holder.is_strict
        ]
        owner = max(above, key=lambda holder: len(holder.path), default=change.holder)
        name = change.path[len(owner.path) + 1 :].partition("[")[0].partition(".")[0]
        return UsageError(
            f"{change.path} changes in training, and {reason}. If no result depends on it, "
            f'add this line to the class {type(owner.thing).__name__}: untracked = ("{name}",)'
        )

    def load_state_dict(self, state: State) -> None:
        """Loads the saved changes, and undoes all others. It keeps `state`, so the caller must not change that."""
        self.caches |= set(state.get("caches", ()))
        self._loaded = state.get("changed", {})
        for change in self.changes():
            is_named = change.name in self._loaded.get(change.holder.path, {}).get("values", ())
            if not (is_named or (is_within(change.path, self.caches) and _is_made_anew(change))):
                change.put_back()
        self._apply(lambda path: True)

    def put_back_plain_values(self) -> None:
        """Undoes the changes that a checkpoint could hold, and leaves any files and iterators that were opened."""
        put_back(change for change in self.changes() if _can_be_saved(change, self._built))

    def _apply(self, is_wanted: Callable[[str], bool]) -> None:
        """Sets the loaded values at the wanted paths. It skips those whose owner a resume has dropped or replaced."""
        for path, entry in self._loaded.items():
            holder = self._built.holders.get(path)
            # The model's classes are not compared, since FSDP gives them other names.
            if holder is None or not (
                path.startswith("model") or type(holder.thing).__name__ == entry["class"]
            ):
                continue
            for name, saved in entry["values"].items():
                change = Change(holder, name)
                if is_wanted(change.path) and (id(holder.thing), name) not in self._driven:
                    self._set(change, saved)

    def _set(self, change: Change, saved: Any) -> None:
        if not isinstance(holder := change.holder, Object if change.name else Array | Container | Generator):
            return
        try:
            value = decode(copied(saved), self._built.holders)
        except LookupError as error:
            if not holder.is_strict:
                return
            raise UsageError(
                f"{change.path} cannot be restored: it was saved with {error.args[0]}, which this code does not have."
            ) from None
        if isinstance(holder, Generator) and isinstance(value, Tensor):
            value = value.cpu()
        elif change.name and isinstance(value, Tensor) and isinstance(present := change.value, Tensor):
            value = value if present.is_cpu else value.to(present.device)  # the run may have moved to a GPU
        change.holder.set(change.name, value)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Wraps what comes again at every resume, such as `run_started`. What is set inside counts as built."""
        before = Snapshot(self.roots)
        yield
        made = [change for change in before.changes() if change.name and self._is_set_up(change)]
        for change in made:
            if isinstance(holder := self._built.by_id.get(id(change.holder.thing)), Object):
                holder.was[str(change.name)] = change.value
                self._built.add(f"{holder.path}.{change.name}", change.value)
        self._apply(lambda path: is_within(path, [change.path for change in made]))
        self._loaded = {}

    def _is_set_up(self, change: Change) -> bool:
        """Returns whether a change made in `setting_up` counts as built, and so is not saved.

        The tools build no policy or scheduler, so what those do to the model or the task is saved wherever it can be.
        """
        is_own = re.match(r"(policy|scheduler|optimizers\.[^.]+\.scheduler)\.", change.path)
        return bool(is_own) or not _can_be_saved(change, self._built)

    def snapshot(self, within: Collection[str]) -> Snapshot:
        """Returns a new snapshot of the roots at or below these paths."""
        return Snapshot(self._roots_within(within))

    def preserved(self, within: Collection[str] | None = None) -> AbstractContextManager[Snapshot]:
        """Undoes all that is changed inside, but lets caches fill. `within` narrows it to some of the roots."""
        return preserved(self.roots if within is None else self._roots_within(within), self.caches)

    def _roots_within(self, paths: Collection[str]) -> Roots:
        return {key: root for key, root in self.roots.items() if is_within(key, paths)}

    def knows(self, thing: Any) -> bool:
        """Returns whether this very object is tracked already, as a root or as a part of one."""
        return id(thing) in self._built.by_id

    def include(self, key: str, thing: Any) -> None:
        """Adds a root, as it is now, and gives it what the latest loaded state holds of it."""
        self.roots = {**self.roots, key: thing}
        self._built.add(key, thing)
        self._apply(lambda path: is_within(path, [key]))

    def find_caches(
        self,
        found: Snapshot,
        work: Callable[[int], Any],
        in_any_process: Callable[[bool], bool] = bool,
        within: Collection[str] = ("data",),
    ) -> None:
        """Adds to `caches` what `work` fills once. Take `found`, run `work(0)`, and then call this.

        The argument of `work` is a seed. A cache is what the first call has filled, a second call leaves alone, and
        another seed fills in the same way.
        """
        filled = [
            change
            for change in found.changes()
            if is_within(change.path, within) and _may_be_cache(change, found)
        ]
        if not in_any_process(bool(filled)):
            return
        first, middle = [digest(change.value) for change in filled], Snapshot(found.roots)
        work(0)
        moving = [change.path for change in middle.changes()]
        found.put_back([generator.path for generator in found.generators()])
        work(1)
        for change, was in zip(filled, first, strict=True):
            if digest(change.value) == was and not any(is_within(path, [change.path]) for path in moving):
                self.caches.add(change.path)


def _may_be_cache(change: Change, found: Snapshot) -> bool:
    if isinstance(change.holder, Opaque | Generator):
        return False
    return change.path.startswith("data.") or _is_dict(change) or not _can_be_saved(change, found)


def _is_dict(change: Change) -> bool:
    return isinstance(change.value if change.name else change.holder.thing, dict)


def _is_made_anew(cache: Change) -> bool:
    """Returns whether a cache is left out of checkpoints, to be filled again.

    A model's small dict is saved all the same, since what it holds may follow from the weights or the order.
    """
    return (
        cache.path.startswith("data.")
        or not _is_dict(cache)
        or size_of(cache.value, _SMALL_CACHE) > _SMALL_CACHE
    )


def _can_be_saved(change: Change, found: Snapshot) -> bool:
    try:
        encode(change.value, found.by_id)
    except Unsavable:
        return False
    return True


def _is_memoised(change: Change) -> bool:
    return isinstance(getattr(type(change.holder.thing), str(change.name), None), cached_property)
