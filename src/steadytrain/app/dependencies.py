"""Takes a run's fingerprint, and words the refusal of a repeat whose code, objects or data are not the run's."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from steadytrain.app import live
from steadytrain.app.checking import locate
from steadytrain.app.components import Config
from steadytrain.app.initial_weights import find_origin
from steadytrain.app.paths import named_sources
from steadytrain.app.weights import choose_checkpoint
from steadytrain.contracts import Data
from steadytrain.data import Datasets
from steadytrain.engine.state import dataset_key
from steadytrain.errors import UsageError
from steadytrain.redaction import is_secret, redacted
from steadytrain.state.digests import digest
from steadytrain.state.fingerprint import OF_FILE, Fingerprint, Fingerprinter, file_digest, of_data
from steadytrain.values import leaves

_NAMED = 8
_UNTRACKED = '\nIf no result depends on an attribute, list it in its class: untracked = ("name",)'


def fingerprint_of_objects(config: Config) -> Fingerprint:
    """Returns that of what `fit` was handed, and of the code that the config names in a script or a notebook."""
    objects = live.objects_in(config)
    taker = Fingerprinter(objects)
    for key, one in sorted(objects.items()):
        taker.add_model(one) if key == "model" else taker.add_object(key, one)
    for key, value in leaves(live.described(config)):
        if isinstance(value, str) and value.startswith("__main__."):
            taker.add_code(locate(key, value))
    return taker.entries


def fingerprint_of_data(config: Config, data: Data) -> Fingerprint:
    """The data of our own formats has checksums of all that it reads, and so needs none."""
    datasets = data.every_dataset if isinstance(data, Datasets) else data.datasets()
    roots, given = {dataset_key(split): one for split, one in datasets.items()}, live.objects_in(config)
    taker = Fingerprinter(given | roots)
    for key, dataset in roots.items():
        taker.add_dataset(key, given.get(key, dataset), with_settings=key in given)
    if not (roots or data.checksums()):
        taker.add_object("data", data, with_settings=False)
    return of_data(taker.entries)


def fingerprint_of_files(config: Config) -> Fingerprint:
    """Returns that of the weights that the run starts from, and of the files that the model's and the task's settings name."""
    found: Fingerprint = {}
    for key, path in named_sources(live.described(config)):
        if key.startswith("data.") or is_secret(key.rpartition(".")[2], str(path)):
            continue
        if files := _files_of_origin(config) if key == "init_from" else _files_at(path):
            found[redacted(f"{OF_FILE}{key}={path}")] = f"#{digest(list(map(file_digest, files)))}"
    return found


def _files_at(path: Path) -> list[Path]:
    """Of a folder, only a pretrained model's weights count."""
    if os.path.isdir(path):
        return sorted(one for kind in ("*.safetensors", "pytorch_model*.bin") for one in path.glob(kind))
    return [path] if os.path.isfile(path) else []


def _files_of_origin(config: Config) -> list[Path]:
    """Returns none if the weights are gone, since a run that has begun no longer needs them."""
    with suppress(UsageError):
        if not ((origin := find_origin(config)) and origin.run):
            return [origin.path] if origin else []
        for which in [origin.checkpoint] if origin.checkpoint else ["best", "last"]:
            with suppress(UsageError):
                return [choose_checkpoint(origin.run, which).path / "manifest.json"]
    return []


def listed(changes: Sequence[str]) -> str:
    return ", ".join(changes[:_NAMED]) + (f" and {len(changes) - _NAMED} more" if changes[_NAMED:] else "")


def refusal_of_run(path: Path, changes: Sequence[str], has_ended: bool) -> UsageError:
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
            if any(one.startswith(("model.", "task.", "policy.", "update.")) for one in changes)
            else ""
        )
    )


def refusal_of_sweep(path: Path, changes: Sequence[str]) -> UsageError:
    return UsageError(
        f"{path} holds jobs from before a change in: {listed(changes)}. New jobs could not be ranked with them.\n"
        "Choose another run_dir, or undo the change. A single job goes on with resume=JOB."
    )
