"""Takes a run's fingerprint: digests of the objects, data and files that its config alone does not pin down.

A repeat of a command whose fingerprint has changed is refused, in the words of `refusal_of_run`.
"""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from steadytrain.config import live
from steadytrain.config.checking import locate
from steadytrain.config.components import Config
from steadytrain.config.paths import named_sources
from steadytrain.contracts import Data
from steadytrain.data import Datasets
from steadytrain.errors import UsageError
from steadytrain.files.redaction import is_secret, redacted
from steadytrain.files.trees import leaves
from steadytrain.hardware.processes import Processes
from steadytrain.launch.initial_weights import find_origin
from steadytrain.runs.best import choose_checkpoint
from steadytrain.state.digests import digest
from steadytrain.state.fingerprint import (
    OF_FILE,
    OF_FIRST_VALUES,
    Fingerprint,
    Fingerprinter,
    differences,
    file_digest,
    of_data,
    without_moved,
)
from steadytrain.state.first_values import FirstValues
from steadytrain.state.train_state import dataset_key

_NAMED = 8  # how many changes a message names
_UNTRACKED = '\nIf no result depends on an attribute, list it in its class: untracked = ("name",)'


def fingerprint_of_objects(config: Config) -> Fingerprint:
    """Returns the fingerprint of the live objects, and of the code that the config names in a script or notebook."""
    objects = live.objects_in(config)
    taker = Fingerprinter(objects)
    for key, given in sorted(objects.items()):
        taker.add_model(given) if key == "model" else taker.add_object(key, given)
    for key, value in leaves(live.described(config)):
        if isinstance(value, str) and value.startswith("__main__."):
            taker.add_code(locate(key, value))
    return taker.entries


def fingerprint_of_data(config: Config, data: Data) -> Fingerprint:
    """Returns the fingerprint of the user's datasets. The built-in formats need none, since they have checksums."""
    datasets = data.every_dataset if isinstance(data, Datasets) else data.datasets()
    roots, given = (
        {dataset_key(split): dataset for split, dataset in datasets.items()},
        live.objects_in(config),
    )
    taker = Fingerprinter(given | roots)
    for key, dataset in roots.items():
        taker.add_dataset(key, given.get(key, dataset), with_settings=key in given)
    if not (roots or data.checksums()):
        taker.add_object("data", data, with_settings=False)
    return of_data(taker.entries)


def fingerprint_of_files(config: Config) -> Fingerprint:
    """Returns the fingerprint of the `init_from` weights, and of the files that the model and the task name."""
    found: Fingerprint = {}
    for key, path in named_sources(live.described(config)):
        if key.startswith("data.") or is_secret(key.rpartition(".")[2], str(path)):
            continue
        if files := _files_of_origin(config) if key == "init_from" else _files_at(path):
            found[redacted(f"{OF_FILE}{key}={path}")] = f"#{digest(list(map(file_digest, files)))}"
    return found


def _files_at(path: Path) -> list[Path]:
    """Returns the file at a path, or for a folder, the pretrained model's weights in it."""
    if os.path.isdir(path):
        return sorted(file for kind in ("*.safetensors", "pytorch_model*.bin") for file in path.glob(kind))
    return [path] if os.path.isfile(path) else []


def _files_of_origin(config: Config) -> list[Path]:
    """Returns the file that identifies the `init_from` weights, or none if they are gone, as a resume allows."""
    with suppress(UsageError):
        if not ((origin := find_origin(config)) and origin.run):
            return [origin.path] if origin else []
        for which in [origin.checkpoint] if origin.checkpoint else ["best", "last"]:
            with suppress(UsageError):
                return [choose_checkpoint(origin.run, which).path / "manifest.json"]
    return []


def listed(changes: Sequence[str]) -> str:
    """Returns the first few changes as a list for a message, with a count of the rest."""
    return ", ".join(changes[:_NAMED]) + (f" and {len(changes) - _NAMED} more" if changes[_NAMED:] else "")


def refusal_of_run(path: Path, changes: Sequence[str], has_ended: bool) -> UsageError:
    """Returns the error for a command that finds a run in its folder from before these changes."""
    resume = f"resume={shlex.quote(str(path))}"
    going_on = (
        f"keep its results, which are from before, with {resume}"
        if has_ended
        else f"continue it with these changes with {resume}"
    )
    return UsageError(
        f"{path} holds a run from before a change in: {listed(changes)}.\n"
        f"To train anew, choose another run_dir. Or {going_on}."
        + (
            _UNTRACKED
            if any(change.startswith(("model.", "task.", "policy.", "update.")) for change in changes)
            else ""
        )
    )


def refusal_of_sweep(path: Path, changes: Sequence[str]) -> UsageError:
    """Returns the error for a sweep that finds jobs in its folder from before these changes."""
    return UsageError(
        f"{path} holds jobs from before a change in: {listed(changes)}. New jobs could not be ranked with them.\n"
        "Choose another run_dir, or undo the change. A single job goes on with resume=JOB."
    )


class RunFingerprint:
    """The fingerprint of one start of a run: taken once the data is read, compared with the last, and recorded."""

    def __init__(self, processes: Processes, first_values: FirstValues) -> None:
        self._processes, self._first_values = processes, first_values
        self._entries: Fingerprint = {}

    def take(self, config: Config, data: Data, before: Fingerprint | None) -> list[str]:
        """Takes the fingerprint, and returns the names of all that differs from the recorded one."""
        on_main, given = self._processes.on_main, self._first_values
        self._entries = on_main(
            lambda: (
                fingerprint_of_objects(config)
                | fingerprint_of_data(config, data)
                | fingerprint_of_files(config)
            )
        )
        # Each process may have seeded its model in its own way, and all start from the first one's.
        first_values = on_main(lambda: given.constants | given.seeded)
        return differences(self._entries if before is None else before, self._entries | first_values)

    @staticmethod
    def outlasting_a_checkpoint(changes: Sequence[str]) -> list[str]:
        """Returns the changes that still matter once a checkpoint has replaced the weights that the run began with."""
        return [name for name in changes if not name.startswith((f"{OF_FILE}init_from=", OF_FIRST_VALUES))]

    def inherit(self, before: Fingerprint | None, has_state: bool) -> None:
        """Takes from the recorded fingerprint which entries training changes, and the model's initial values."""
        self._first_values.note_used()
        before = before or {}
        self._entries |= {
            name: None for name, entry in before.items() if entry is None and " samples " not in name
        }
        began_with = {name: entry for name, entry in before.items() if name.startswith(OF_FIRST_VALUES)}
        self._entries |= began_with if has_state else self._first_values.seeded

    def after_preflight(self, config: Config) -> Fingerprint:
        """Returns the entries to record at the start. A file that the preflight has written to is no input."""
        self._entries = without_moved(self._entries, fingerprint_of_files(config))
        return self._entries

    def after_training(self, config: Config) -> Fingerprint:
        """Returns the entries to record at the end, with None for what training has changed in live objects."""
        return without_moved(self._entries, fingerprint_of_objects(config)) | self._first_values.unmoved()
