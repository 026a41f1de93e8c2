"""Makes a branch repeat, at the same steps, the changes that later resumes made to its parent's config."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from steadytrain.config.components import Config
from steadytrain.errors import UsageError
from steadytrain.files.limits import read_yaml_text
from steadytrain.reproduce.history import History
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.catalog import list_checkpoints
from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.storage import read_manifest

_Edit = dict[str, Any]  # the `key` as a list of names, and unless there was none, the value `from` and `to`


class Change(NamedTuple):
    """The edits that one resume made to the config, and the step at which it made them."""

    step: int
    validated: bool  # it came after that step's validation
    edits: list[_Edit]


def write_plan(folder: RunFolder, parent: History, step: int, overridden: Collection[str]) -> None:
    """Writes the parent's later changes to configs/planned.yaml, except for `overridden` keys and the trackers."""
    fixed = tuple(
        f"{key.lstrip('~').rpartition('@')[2]}." for key in (*overridden, *INVOCATION_KEYS, "logger")
    )
    plan = []
    for change in _changes_after(parent, step):
        edits = [edit for edit in change.edits if not _name(edit).startswith(fixed)]
        if secret := [edit for edit in edits if "${" in str(edit)]:
            key = _name(secret[0])[:-1]
            raise UsageError(
                f"A resume set {key} from the environment at step {change.step}, which a branch cannot follow. "
                "Override it, or branch from that step or a later one."
            )
        plan += [change._replace(edits=edits)._asdict()] if edits else []
    if plan:
        checksums.write(folder.planned, yaml.safe_dump(plan, sort_keys=False))


def _changes_after(run: History, step: int) -> Iterator[Change]:
    """Yields the changes that a run has made, and if it is a branch itself, those that it has yet to follow."""
    stretches = run.stretches[run.stretches.index(run.at(step)) :]
    for before, after in pairwise(stretches):
        yield Change(after.step, after.validated, list(_edits(before.config, after.config, [])))
    last = stretches[-1]
    for change in _read_plan(run.folder) if run.folder.planned.exists() else ():
        if change.step >= step and (change.step, change.validated) > (last.step, last.validated):
            yield change


def _read_plan(folder: RunFolder) -> list[Change]:
    with _naming_damage(folder):
        checksums.check(folder.planned, text := read_yaml_text(folder.planned))
        return [Change(**entry) for entry in yaml.safe_load(text)]


@contextmanager
def _naming_damage(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:
        raise UsageError(f"{folder.planned} is damaged. Delete it to go on without those changes.") from error


def _edits(before: Config, after: Config, path: list[Any]) -> Iterator[_Edit]:
    for name in {**before, **after}:
        if isinstance(before.get(name), dict) and isinstance(after.get(name), dict):
            yield from _edits(before[name], after[name], [*path, name])
        elif before.get(name) != after.get(name):
            sides = (("from", before), ("to", after))
            yield {"key": [*path, name], **{side: node[name] for side, node in sides if name in node}}


def _name(edit: _Edit) -> str:
    """Returns an edit's dotted key, with a dot at the end so that a prefix matches only whole names."""
    return "".join(f"{name}." for name in edit["key"])


def follow(config: Config, folder: RunFolder) -> tuple[list[str], Change | None]:
    """Makes the changes that are due in `config`. Returns their keys, each ending in a dot, and the next change."""
    if not (checkpoints := list_checkpoints(folder)):
        return [], None
    here = checkpoints[-1].step, not read_manifest(checkpoints[-1].path).get("validation_due")
    plan = _read_plan(folder)
    with _naming_damage(folder):
        reached = [change for change in plan if (change.step, change.validated) <= here]
        # A resume's config already has the earlier changes. A repeated `branch=` command's is the branch point's.
        due = [
            edit
            for change in reached
            if change.step == here[0] or config.get("branch")
            for edit in change.edits
        ]
        return [_name(edit) for edit in due if _apply(edit, config)], next(iter(plan[len(reached) :]), None)


def _apply(edit: _Edit, node: Any) -> bool:
    """Makes the edit and returns True, unless a resume of the branch has given the key another value."""
    *parents, last = edit["key"]
    for name in parents:
        if not isinstance(node := node.get(name), dict):
            return False
    if node.get(last) != edit.get("from"):
        return False
    if "to" in edit:
        node[last] = edit["to"]
    else:
        node.pop(last, None)
    return True
