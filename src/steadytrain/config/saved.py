"""Reads and writes a run's config.yaml, and decides which changes to it a later command may make."""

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
    """Reads a saved config and upgrades it to the present format. To build from one, use `trust.read_trusted`."""
    try:
        check_yaml(text := checksums.read_text(path, CONFIG_BYTES), path)
        config: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"Cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("trainer"), dict):
        raise UsageError(f"{path} is not a run's config.")
    return migrate.upgraded_config(config)


def as_yaml(config: Config) -> str:
    """Returns the config as YAML, and refuses one that would be too large or deep to read back."""
    text = OmegaConf.to_yaml(config)
    check_yaml(text, "The config")  # or it could not be read again
    return text


def write_config(config: Config, folder: RunFolder) -> None:
    """Writes config.yaml, which the user may edit, and a copy with a checksum, which is the config in force."""
    write_text(folder.config, text := as_yaml(config))
    checksums.write(folder.config_in_force, text)


def _settings(config: Config) -> dict[str, Any]:
    """Returns the config's values by dotted key, and the order of `param_groups`, in which later entries win."""
    order = list(entries(config, "param_groups"))
    return (
        migrate.UNSAVED_SETTINGS | dict(leaves(config)) | ({"param_groups": order} if len(order) > 1 else {})
    )


def differences(saved: Config, new: Config) -> dict[str, dict[str, Any]]:
    """Returns `{key: {"from": old, "to": new}}` for each setting that differs, except for `INVOCATION_KEYS`."""
    before, after = _settings(saved), _settings(new)
    keys = [key for key in {**before, **after} if key not in INVOCATION_KEYS]
    return {
        key: {"from": before.get(key), "to": after.get(key)}
        for key in keys
        if without_variable_names(before.get(key)) != without_variable_names(after.get(key))
        and repr(before.get(key)) != repr(after.get(key))  # so that NaN equals NaN
    }


def is_move(key: str, change: Mapping[str, Any]) -> bool:
    """Returns whether a difference only says that data has moved: the old place is gone, empty or identical."""
    old, new = change["from"], change["to"]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return all(
            before == after or is_move(key, {"from": before, "to": after})
            for before, after in zip(old, new, strict=True)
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


def _hold_the_same(path: str, other: str) -> bool:
    if os.path.samefile(path, other):
        return True
    if not (os.path.isdir(path) and os.path.isdir(other)):
        return filecmp.cmp(path, other, shallow=False)
    names = sorted(os.listdir(path))
    return names == sorted(os.listdir(other)) and all(
        _hold_the_same(os.path.join(path, name), os.path.join(other, name)) for name in names
    )


def describe(changes: Mapping[str, Mapping[str, Any]], limit: int = 6) -> str:
    """Returns the first `limit` changes on one line, as in "seed: 0 -> 1; and 2 more"."""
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
    """Returns the differences between two configs that a resume is not allowed to make."""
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
    """What earlier starts have left in a run's folder. For a new run, all fields have their defaults."""

    record: RunRecord = field(default_factory=RunRecord)
    has_state: bool = False  # there is a checkpoint
    config: Config | None = None  # the config in force
    # What the user has changed in config.yaml since it was written.
    edits: Changes = field(default_factory=dict)


def read_past(folder: RunFolder, resuming: bool) -> Past:
    """Reads what a folder holds of a run. A run that failed during start-up counts as none, unless it is resumed."""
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
    """Returns the settings that `new` changes and, separately, the paths of data that has only moved.

    Refuses a change that no resume may make. Without `resume`, it also refuses a change outside the `expected` key
    prefixes (None allows any), and an edit of config.yaml that `new` does not have.
    """
    if past.config is None:
        return {}, {}
    revealed = dict(leaves(with_secrets))  # an older run has saved its secrets as they were
    found = {
        key: change
        for key, change in differences(past.config, new).items()
        if change["from"] != revealed.get(key, ...)
    }
    moves = {key: change for key, change in found.items() if is_move(key, change)}
    changes = {key: change for key, change in found.items() if key not in moves}
    fixed = {key: change for key, change in unresumable(past.config, new).items() if key in changes}
    resume = f"resume={shlex.quote(str(path))}"
    if not new.get("resume") and expected is not None:
        unasked = {
            key: change for key, change in changes.items() if not f"{key}.".startswith(tuple(expected))
        }
        if unmeant := {key: change for key, change in unasked.items() if past.edits.get(key) != change}:
            other_way = "" if fixed else f", or change that run with {resume} KEY=VALUE"
            raise UsageError(
                f"{path} holds a run with another config: {describe(unmeant)}.\nChoose another run_dir{other_way}."
            )
        if passed_over := {key: change for key, change in past.edits.items() if key not in found}:
            raise UsageError(
                f"{path / 'config.yaml'} has been edited: {describe(passed_over)}.\nApply that with {resume}, or undo it."
            )
    if fixed:
        raise UsageError(
            f"A resume cannot change {describe(fixed)}.\nTo start a new run from this one's weights, use init_from=RUN."
        )
    return changes, moves
