"""A run's config.yaml: reading it, and comparing it with a new one."""

import filecmp
import glob
import io
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from steadytrain.config.components import COMPONENTS, Config, entries
from steadytrain.config.secrets import without_variable_names
from steadytrain.engine import TrainerConfig
from steadytrain.errors import UsageError
from steadytrain.files.io import write_text
from steadytrain.files.limits import CONFIG_BYTES, check_yaml
from steadytrain.files.trees import leaves
from steadytrain.runs import RunFolder, checksums, migrate
from steadytrain.runs.folder import INVOCATION_KEYS, step_folders
from steadytrain.runs.record import Changes, RunRecord


def read_config(path: Path) -> Config:
    try:
        check_yaml(text := checksums.read_text(path, CONFIG_BYTES), path)
        config: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("trainer"), dict):
        raise UsageError(f"{path} is not a run's config.")
    return migrate.upgraded_config(config)


def as_yaml(config: Config) -> str:
    text = OmegaConf.to_yaml(config)
    check_yaml(text, "The config")  # or it could not be read again
    return text


def write_config(config: Config, folder: RunFolder) -> None:
    """config.yaml is the user's to edit, so only its copy has a checksum."""
    write_text(folder.config, text := as_yaml(config))
    checksums.write(folder.config_in_force, text)


def _settings(config: Config) -> dict[str, Any]:
    order = list(entries(config, "param_groups"))  # later entries win
    return dict(leaves(config)) | ({"param_groups": order} if len(order) > 1 else {})


def differences(saved: Config, new: Config) -> dict[str, dict[str, Any]]:
    before, after = _settings(saved), _settings(new)
    keys = [key for key in {**before, **after} if key not in INVOCATION_KEYS]
    return {
        key: {"from": before.get(key), "to": after.get(key)}
        for key in keys
        if without_variable_names(before.get(key)) != without_variable_names(after.get(key))
        and repr(before.get(key)) != repr(after.get(key))  # NaN is itself
    }


def is_move(key: str, change: Mapping[str, Any]) -> bool:
    """Whether a difference only says that data lies elsewhere: the old place is gone or empty, or holds the same."""
    old, new = change["from"], change["to"]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(
            one == other or is_move(key, {"from": one, "to": other})
            for one, other in zip(old, new, strict=True)
        )
    if not (key.startswith("data.") and isinstance(old, str) and isinstance(new, str)):
        return False
    is_path = os.sep in old or re.search("path|root|dir|folder|file", key.rpartition(".")[2])
    old, new = os.path.expanduser(old), os.path.expanduser(new)
    if not (is_path and (os.path.exists(new) or glob.glob(new))):
        return False
    if os.path.exists(old):
        return (os.path.isdir(old) and not os.listdir(old)) or (
            os.path.exists(new) and _hold_the_same(old, new)
        )
    return not glob.glob(old)


def _hold_the_same(one: str, other: str) -> bool:
    if os.path.samefile(one, other):
        return True
    if not (os.path.isdir(one) and os.path.isdir(other)):
        return filecmp.cmp(one, other, shallow=False)
    names = sorted(os.listdir(one))
    return names == sorted(os.listdir(other)) and all(
        _hold_the_same(os.path.join(one, name), os.path.join(other, name)) for name in names
    )


def describe(changes: Mapping[str, Mapping[str, Any]], limit: int = 6) -> str:
    shown = [f"{key}: {change['from']} -> {change['to']}" for key, change in changes.items()]
    return "; ".join(shown[:limit]) + (f"; and {len(shown) - limit} more" if len(shown) > limit else "")


def _may_change(key: str) -> bool:
    top, _, rest = key.partition(".")
    component = COMPONENTS.get(top)
    return (
        component is not None
        and any(fnmatchcase(rest, pattern) for pattern in component.may_change)
        and not any(fnmatchcase(rest, pattern) for pattern in component.may_not_change)
    )


def unresumable(saved: Config, new: Config) -> dict[str, dict[str, Any]]:
    """The differences that a resume cannot make."""
    before, after = _held_out_limits(saved["trainer"]), _held_out_limits(new["trainer"])
    # Scores on other batches would compete with the old ones for the best checkpoint.
    rescored = any(before[axis] != after[axis] for axis in before.keys() & after.keys())
    limiting = ("trainer.validate_every", "trainer.validation_batches", "trainer.debug") if rescored else ()
    return {
        key: change
        for key, change in differences(saved, new).items()
        if key in limiting or not _may_change(key)
    }


def _held_out_limits(trainer: Config) -> dict[str, int | None]:
    deciding: Config = {key: trainer.get(key) for key in ("validate_every", "validation_batches", "debug")}
    return TrainerConfig(**deciding).batch_limits()


@dataclass
class Past:
    """What a folder holds of a run. It is empty for a new one."""

    record: RunRecord = field(default_factory=RunRecord)
    has_state: bool = False
    config: Config | None = None  # the one in force
    edits: Changes = field(default_factory=dict)  # made to config.yaml by hand since


def read_past(folder: RunFolder, resuming: bool) -> Past:
    record, has_state = folder.record(), bool(step_folders(folder.checkpoints))
    if not folder.config.exists():
        if record.exists or folder.holds_results():
            raise UsageError(f"{folder.path} holds results but no config.yaml. Choose another run_dir.")
        return Past()
    if record.status == "failed" and not record.provenance and not (has_state or resuming):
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
