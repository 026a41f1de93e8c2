"""One saved state on disk: written whole or not at all, and verified when it is read."""

import copy
import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch

from steadytrain.boundary import pickled
from steadytrain.boundary.packing import unpack
from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.files import read_json, sha256, sync, to_json, write_json, writing
from steadytrain.limits import LimitError
from steadytrain.processes import Processes
from steadytrain.runs.folder import FORMAT_VERSION, check_format
from steadytrain.tensors import is_sharded, tensors_in


class DamagedError(UsageError):
    """A saved state fails verification."""


def write_state(path: Path, state: State, summary: dict[str, Any], processes: Processes) -> None:
    """`state` is packed, and has a "shared" part and this process's "rank" part. Every process must call this."""
    partial = path.with_name(f".partial-{path.name}")
    shared, ranks = state["shared"], processes.gather(state["rank"])
    try:
        with writing(path):
            processes.on_main(lambda: _make_empty(partial))
            if any(map(is_sharded, tensors_in(shared))):
                from steadytrain.runs.sharded import save_shards

                shared = save_shards(shared, partial / "shards", processes)
            if not processes.is_main:
                return
            files = {f"shards/{file.name}": sha256(file) for file in partial.glob("shards/*")}
            files["shared.pt"] = _save(shared, partial / "shared.pt")
            files["ranks.pt"] = _save(ranks, partial / "ranks.pt")
            manifest = json.loads(to_json({"format_version": FORMAT_VERSION, **summary, "files": files}))
            write_json(partial / "manifest.json", {**manifest, "checksum": _checksum(manifest)})
            publish(partial, path)
    finally:
        if processes.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def _make_empty(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with writing(path):
        path.mkdir(parents=True)


def publish(partial: Path, path: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside; `recover` undoes that."""
    replaced = path.with_name(f".replaced-{path.name}")
    sync(partial)
    if path.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    partial.rename(path)
    sync(path.parent)
    if replaced.exists():
        remove(replaced)


def remove(path: Path) -> None:
    """Takes the name away first, so that a half-deleted folder never bears it."""
    if path.is_symlink():  # what it leads to is the user's to delete
        path.unlink()
        return
    doomed = path.with_name(f".partial-deleting-{path.name}")
    shutil.rmtree(doomed, ignore_errors=True)
    path.rename(doomed)
    shutil.rmtree(doomed, ignore_errors=True)


def recover(parent: Path) -> None:
    """Clears up after a kill. Only the holder of the run's lock may call this."""
    for replaced in parent.glob(".replaced-*"):
        original = replaced.with_name(replaced.name.removeprefix(".replaced-"))
        if original.exists():
            remove(replaced)
        else:
            replaced.rename(original)
    for partial in parent.glob(".partial-*"):
        shutil.rmtree(partial, ignore_errors=True)


class _HashingFile:
    """Hashes on the way to disk, and keeps the cause of a failure, which `torch.save` would hide."""

    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush
        self.digest = hashlib.sha256()
        self.failure: OSError | None = None

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        try:
            return self._file.write(data)
        except OSError as error:
            self.failure = error
            raise


def _save(value: Any, path: Path) -> str:
    with path.open("wb") as file:
        hashing: Any = _HashingFile(file)
        try:
            torch.save(value, hashing)
        except RuntimeError as error:
            raise hashing.failure or error from None
        file.flush()
        os.fsync(file.fileno())
    return hashing.digest.hexdigest()


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = read_json(path / "manifest.json")
        check_format(manifest, path)
        if manifest["checksum"] != _checksum(
            {key: value for key, value in manifest.items() if key != "checksum"}
        ):
            raise DamagedError(f"{path} is damaged: manifest.json does not match its checksum.")
        if any(name.startswith("/") or ".." in name for name in manifest["files"]):
            raise DamagedError(f"{path} is damaged: manifest.json names a file outside it.")
    except LimitError as error:
        raise DamagedError(str(error)) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: manifest.json is missing or unreadable.") from error
    return manifest


def verify(path: Path) -> None:
    for name, expected in read_manifest(path)["files"].items():
        try:
            matches = sha256(path / name) == expected
        except OSError as error:
            raise DamagedError(f"{path} is damaged: {name} is missing or unreadable.") from error
        if not matches:
            raise DamagedError(f"{path} is damaged: {name} does not match its checksum.")


def read_state(path: Path) -> State:
    """The verified "shared" part, with whole tensors, and the list of every process's "ranks" part."""
    verify(path)
    try:
        shared, ranks = pickled.load(path / "shared.pt"), pickled.load(path / "ranks.pt")
        if (path / "shards").is_dir():
            from steadytrain.runs.sharded import load_shards

            shared = load_shards(shared, path / "shards")
        return unpack({"shared": shared, "ranks": ranks})
    except (pickle.UnpicklingError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(f"{path} holds more than tensors and plain values, so it is not loaded.") from error


def scored_weights(shared: State) -> State:
    """The model's `state_dict` as validation saw it: with averages, where there are any."""
    weights = copy.copy(shared["model"])
    weights.update(shared["averages"])
    return weights
