"""What a command means for the run that its folder already holds: go on, go on with changes, or be refused."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.app.components import Config
from steadytrain.app.saved_config import describe, differences, is_move, read_config, unresumable
from steadytrain.errors import UsageError
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import step_folders
from steadytrain.values import leaves

Changes = dict[str, dict[str, Any]]  # "from" and "to", by key


@dataclass
class Past:
    """What a folder holds of a run. It is empty for a new one."""

    record: dict[str, Any] = field(default_factory=dict)  # run.json
    has_state: bool = False
    config: Config | None = None  # the one in force
    edits: Changes = field(default_factory=dict)  # made to config.yaml by hand since


def read_past(folder: RunFolder, resuming: bool) -> Past:
    record, has_state = folder.record(), bool(step_folders(folder.checkpoints))
    if not folder.config.exists():
        if record or folder.holds_results():
            raise UsageError(f"{folder.path} holds results but no config.yaml. Choose another run_dir.")
        return Past()
    if record.get("status") == "failed" and "provenance" not in record and not (has_state or resuming):
        return Past()  # it never got through start-up
    folder.check_is_one_run()
    in_force = read_config(folder.standing_config)
    edits = differences(in_force, read_config(folder.config)) if folder.is_config_edited() else {}
    return Past(record, has_state, in_force, edits)


def compare(
    past: Past, new: Config, with_secrets: Config, path: Path, expected: Collection[str] | None = ()
) -> tuple[Changes, Changes]:
    """The changes that `new` makes; and apart from those, where data has moved.

    Only a resume may make changes, but for those of the `expected` keys. None expects any.
    """
    if past.config is None:
        return {}, {}
    revealed = dict(leaves(with_secrets))  # an older run has saved its secrets as they were
    found = {
        key: one
        for key, one in differences(past.config, new).items()
        if one["from"] != revealed.get(key, ...)
    }
    moves = {key: one for key, one in found.items() if is_move(key, one)}
    changes = {key: one for key, one in found.items() if key not in moves}
    fixed = {key: one for key, one in unresumable(past.config, new).items() if key in changes}
    resume = f"resume={shlex.quote(str(path))}"
    if not new.get("resume") and expected is not None:
        unasked = {key: one for key, one in changes.items() if not f"{key}.".startswith(tuple(expected))}
        if unmeant := {key: one for key, one in unasked.items() if past.edits.get(key) != one}:
            other_way = "" if fixed else f", or change that run with {resume} KEY=VALUE"
            raise UsageError(
                f"{path} holds a run with another config: {describe(unmeant)}.\nChoose another run_dir{other_way}."
            )
        if passed_over := {key: one for key, one in past.edits.items() if key not in found}:
            raise UsageError(
                f"{path / 'config.yaml'} has been edited: {describe(passed_over)}.\nApply that with {resume}, or undo it."
            )
    if fixed:
        raise UsageError(
            f"A resume cannot change {describe(fixed)}.\nTo start a new run from this one's weights, use init_from=RUN."
        )
    return changes, moves
