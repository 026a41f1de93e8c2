"""The format of one saved state on disk. A state is written whole or not at all, and verified when it is read.

Its folder holds shared.pt, ranks.pt with each process's own part, shards/ under FSDP, and manifest.json with a
summary and the checksums of the others.
"""

import copy
import functools
import hashlib
import os
import pickle
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from steadytrain.contracts import State
from steadytrain.errors import DamagedError, UsageError
from steadytrain.files.io import read_json, sha256, sync, writing
from steadytrain.files.limits import LimitError
from steadytrain.hardware.processes import Processes
from steadytrain.runs import checksums, migrate
from steadytrain.runs.folder import FORMAT_VERSION, RunFolder, check_format, step_name
from steadytrain.state.packing import unpack
from steadytrain.state.stored import Stored, is_sound
from steadytrain.tensors import is_sharded, tensors_in

# In shared.pt, a tensor that lies in the run's frozen/ is the list [_FROZEN, its file, dtype, shape, owner].
_FROZEN = "__frozen__"
_FROZEN_NAME = "[0-9a-f]{32}"
# What a run writes into the folder of a saved state, and into that of an incident. It deletes nothing else there.
_OF_A_STATE = ("manifest.json", "shared.pt", "ranks.pt", "shards/*.distcp", "shards/.metadata*", ".partial-*")
_OF_AN_INCIDENT = (
    "config.yaml",
    "incident.json",
    "batch.pt",
    "batch.txt",
    "steps.jsonl",
    "loss.png",
    ".checksums/*",
)
_STEP = r"step_\d{9}"


def write_state(
    path: Path,
    state: State,
    summary: dict[str, Any],
    processes: Processes,
    last_check: Callable[[], None] = lambda: None,
) -> None:
    """Writes a state into a hidden folder, and then renames that to `path`. Every process must call this.

    `state` is packed, and has a "shared" part and this process's "rank" part. `summary` goes into the manifest.
    `last_check` is called right before the rename, and may raise to prevent it.
    """
    partial = path.with_name(f".partial-{path.name}")
    (shared, frozen), ranks = _refer_to_frozen(state["shared"]), processes.gather(state["rank"])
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
            manifest = {"format_version": FORMAT_VERSION, **summary, "files": files, "frozen": frozen}
            checksums.write_json(partial / "manifest.json", manifest)
            last_check()
            publish(partial, path)
    finally:
        if processes.is_main:
            shutil.rmtree(partial, ignore_errors=True)


def map_weights(function: Callable[[Any], Any], shared: State) -> State:
    """Returns a "shared" part with `function` applied to the weights and buffers, its rollback anchor's too."""
    mapped = {**shared}
    for part in shared.keys() & {"model", "buffers"}:
        mapped[part] = copy.copy(shared[part])  # with the version metadata of a module's state_dict
        mapped[part].update((name, function(value)) for name, value in shared[part].items())
    return mapped | ({"anchor": map_weights(function, shared["anchor"])} if "anchor" in shared else {})


def _refer_to_frozen(shared: State) -> tuple[State, list[str]]:
    """Replaces each frozen tensor by a reference to its file. Also returns those files' names."""
    files = set()

    def refer(value: Any) -> Any:
        if not isinstance(value, Stored):
            return value
        files.add(value.path.name)
        return [_FROZEN, value.path.name, value.dtype, value.shape, value.owner]

    return map_weights(refer, shared), sorted(files)


def _frozen_folder(path: Path) -> Path:
    """Returns frozen/ of the run to which a checkpoint, or an incident's state, belongs."""
    return RunFolder(path.absolute().parents[3 if path.parent.name == "states" else 1]).frozen


def remove_unused_frozen(folder: RunFolder, among: Collection[str] | None = None) -> None:
    """Deletes the files in frozen/ that no saved state needs; with `among`, only those of these names.

    Only the holder of the run's lock may call this, and only once no state in memory is needed.
    """
    if not folder.frozen.is_dir() or folder.is_lost():
        return
    states = [*folder.checkpoints.glob("*step_*"), *folder.incidents.glob("*/states/*")]
    with suppress(OSError, UsageError):  # A state with an unreadable manifest may need any file.
        used = {name for path in states for name in read_manifest(path).get("frozen", ())}
        for file in folder.frozen.iterdir():
            is_ours = re.fullmatch(rf"{_FROZEN_NAME}|\.partial-[\d-]+", file.name)
            if is_ours and file.name not in used and (among is None or file.name in among):
                file.unlink()
        folder.frozen.rmdir()  # if it is empty


def _make_empty(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with writing(path):
        path.mkdir(parents=True)


def publish(partial: Path, path: Path) -> None:
    """Renames a finished folder to `path`, in the place of any that is there.

    A folder cannot be renamed over another, so the old one steps aside first. After a kill, `recover` puts it back.
    """
    replaced = path.with_name(f".replaced-{path.name}")
    sync(partial)
    if path.exists():
        _delete(replaced, path)
        path.rename(replaced)
    partial.rename(path)
    sync(path.parent)
    _delete(replaced, path)


def remove(path: Path) -> None:
    """Deletes a saved state's folder. It is renamed first, so that a half-deleted state is never listed."""
    doomed = path.with_name(f".partial-deleting-{path.name}")
    _delete(doomed, path)
    path.rename(doomed)
    _delete(doomed, path)


def _delete(folder: Path, home: Path) -> None:
    """Deletes what the run wrote into a folder that has stepped aside. Whatever else it holds goes back `home`."""
    if folder.is_symlink():  # what it leads to is the user's to delete
        folder.unlink()
        return
    patterns: tuple[str, ...] = _OF_A_STATE
    if home.parent.name == "incidents":
        patterns = (*_OF_AN_INCIDENT, ".partial-*", *(f"states/*step_*/{pattern}" for pattern in _OF_A_STATE))
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        name = str(path.relative_to(folder))
        with suppress(OSError):  # NFS keeps a file that is open elsewhere, and the next start tries again
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            elif any(fnmatchcase(name, pattern) for pattern in patterns):
                path.unlink()
            elif path != folder and not os.path.lexists(home / name):
                (home / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(home / name)


def recover(parent: Path) -> None:
    """Clears up the writes and deletions that a kill has cut off. Only the holder of the run's lock may call this."""
    for path in sorted(parent.glob(".*"), reverse=True):
        if found := re.fullmatch(
            rf"\.(replaced|partial|partial-deleting)-(?:\.replaced-)?({_STEP})", path.name
        ):
            home = path.with_name(found[2])
            if found[1] == "replaced" and not home.exists():
                path.rename(home)
            else:
                _delete(path, home)


class _HashingFile:
    """Hashes what is written to a file, so that the file need not be read again."""

    def __init__(self, file: Any) -> None:
        self._file, self.flush = file, file.flush
        self.digest = hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)


def _save(value: Any, path: Path) -> str:
    """Writes the value with `torch.save`, syncs the file, and returns its SHA-256."""
    with path.open("wb") as file:
        hashing: Any = _HashingFile(file)
        torch.save(value, hashing)
        file.flush()
        os.fsync(file.fileno())
    return hashing.digest.hexdigest()


def read_manifest(path: Path) -> dict[str, Any]:
    """Returns a saved state's manifest, or raises `DamagedError`. Unlike `verify`, it reads no other file."""
    try:
        manifest = read_json(path / "manifest.json")
        check_format(manifest, path / "manifest.json")
        if not checksums.is_sealed(manifest):
            raise DamagedError(f"{path} is damaged: manifest.json does not match its checksum.")
        if re.fullmatch(_STEP, path.name) and path.name != step_name(manifest["step"]):
            raise DamagedError(f"{path} is damaged: it holds the files of step {manifest['step']}.")
        if any(name.startswith("/") or ".." in name for name in manifest["files"]) or not all(
            re.fullmatch("[0-9a-f]+", name) for name in manifest.get("frozen", ())
        ):
            raise DamagedError(f"{path} is damaged: manifest.json names a file outside it.")
    except LimitError as error:
        raise DamagedError(str(error)) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged: manifest.json is missing or unreadable.") from error
    return manifest


def verify(path: Path) -> dict[str, Any]:
    """Checks each file of a saved state against its checksum, and returns the manifest or raises `DamagedError`."""
    manifest = read_manifest(path)
    for name, expected in manifest["files"].items():
        try:
            matches = sha256(path / name) == expected
        except OSError as error:
            raise DamagedError(f"{path} is damaged: {name} is missing or unreadable.") from error
        if not matches:
            raise DamagedError(f"{path} is damaged: {name} does not match its checksum.")
    for name in manifest.get("frozen", ()):
        if not is_sound(file := _frozen_folder(path) / name):
            raise DamagedError(
                f"{path} is damaged: its frozen weights in {file} are missing or do not match their checksum. "
                "A new run of the same model and seed writes that file too, under the same name."
            )
    return manifest


def read_state(path: Path, lazily: bool = False) -> State:
    """Verifies and reads a saved state: its "shared" part, with whole tensors, and "ranks", with each process's part.

    With `lazily`, a frozen tensor is a `Stored`, which `load_weights` reads straight into the model.
    """
    try:
        return _read_state(path, lazily)
    except (DamagedError, FileNotFoundError) as error:
        if path.exists():
            raise
        raise DamagedError(f"{path} is gone. A live run prunes its checkpoints, so try again.") from error


def _read_state(path: Path, lazily: bool) -> State:
    verified, mapped = verify(path).get("frozen", []), functools.cache(Stored.mapped)

    def follow(value: Any) -> Any:
        if not (isinstance(value, list) and value and isinstance(value[0], str) and value[0] == _FROZEN):
            return value
        stored = Stored(_frozen_folder(path) / verified[verified.index(value[1])], *value[2:])
        return stored if lazily else mapped(stored)

    try:
        shared, ranks = migrate.load_pickled(path / "shared.pt"), migrate.load_pickled(path / "ranks.pt")
        if (path / "shards").is_dir():
            from steadytrain.runs.sharded import load_shards

            shared = load_shards(shared, path / "shards")
        return unpack({"shared": map_weights(follow, shared), "ranks": ranks})
    except (pickle.UnpicklingError, TypeError, ValueError, LookupError, AttributeError) as error:
        raise UsageError(f"{path} holds more than tensors and plain values, so it is not loaded.") from error


def scored_weights(shared: State) -> State:
    """Returns the model's `state_dict` as validation saw it: with averaged weights, where there are any."""
    weights = copy.copy(shared["model"])
    weights.update(shared["averages"])
    return weights
