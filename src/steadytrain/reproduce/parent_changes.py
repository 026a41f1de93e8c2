"""The changes that resumes made to a branch's parent after the branch point. The branch makes them at the same steps."""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import yaml

from steadytrain.config.components import Config
from steadytrain.errors import UsageError
from steadytrain.files.limits import read_yaml_text
from steadytrain.reproduce.history import Stretch
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.catalog import list_checkpoints
from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.storage import read_manifest

_Edit = dict[str, Any]  # the `key` as a list of names, and unless there was none, the value `from` and `to`


class Change(NamedTuple):
    """One resume's."""

    step: int
    validated: bool  # it came after that step's validation
    edits: list[_Edit]


def write_plan(folder: RunFolder, stretches: Sequence[Stretch], overridden: Collection[str]) -> None:
    """What the branch sets itself stays as it is. So do its trackers."""
    fixed = tuple(
        f"{key.lstrip('~').rpartition('@')[2]}." for key in (*overridden, *INVOCATION_KEYS, "logger")
    )
    plan = []
    for before, after in pairwise(stretches):
        edits = [one for one in _edits(before.config, after.config, []) if not _name(one).startswith(fixed)]
        if secret := [one for one in edits if "${" in str(one)]:
            key = _name(secret[0])[:-1]
            raise UsageError(
                f"A resume set {key} from the environment at step {after.step}, which a branch cannot follow. "
                "Override it, or branch from that step or a later one."
            )
        plan += [Change(after.step, after.validated, edits)._asdict()] if edits else []
    if plan:
        checksums.write(folder.planned, yaml.safe_dump(plan, sort_keys=False))


def _edits(before: Config, after: Config, path: list[Any]) -> Iterator[_Edit]:
    for name in {**before, **after}:
        if isinstance(before.get(name), dict) and isinstance(after.get(name), dict):
            yield from _edits(before[name], after[name], [*path, name])
        elif before.get(name) != after.get(name):
            sides = (("from", before), ("to", after))
            yield {"key": [*path, name], **{side: node[name] for side, node in sides if name in node}}


def _name(edit: _Edit) -> str:
    return "".join(f"{name}." for name in edit["key"])


def follow(config: Config, folder: RunFolder) -> tuple[list[str], Change | None]:
    """Makes the changes that are due in `config`. Returns their keys, each ending in a dot, and the next change."""
    if not (checkpoints := list_checkpoints(folder)):
        return [], None
    here = checkpoints[-1].step, not read_manifest(checkpoints[-1].path).get("validation_due")
    try:
        checksums.check(folder.planned, text := read_yaml_text(folder.planned))
        plan = [Change(**one) for one in yaml.safe_load(text)]
        reached = [one for one in plan if (one.step, one.validated) <= here]
        # A resume's config has the earlier ones. That of a repeated command is still the branch point's.
        due = [edit for one in reached if one.step == here[0] or config.get("branch") for edit in one.edits]
        return [_name(edit) for edit in due if _apply(edit, config)], next(iter(plan[len(reached) :]), None)
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:
        raise UsageError(f"{folder.planned} is damaged. Delete it to go on without those changes.") from error


def _apply(edit: _Edit, node: Any) -> bool:
    """Not if a resume of the branch has given the key another value."""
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
