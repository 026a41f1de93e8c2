"""Saves and loads FSDP's tensors with `torch.distributed.checkpoint`, where each process writes its own shards."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, load, save

from steadytrain.contracts import State
from steadytrain.errors import WriteError
from steadytrain.hardware.processes import Processes
from steadytrain.tensors import is_sharded, map_tensors


def save_shards(state: State, folder: Path, processes: Processes) -> State:
    """Writes the sharded tensors, and returns the state with a storage-free "meta" tensor in the place of each."""
    shards: dict[str, Tensor] = {}
    stand_ins: dict[int, Tensor] = {}

    def extract(tensor: Tensor) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        if id(tensor) not in stand_ins:
            # The stand-in's length is the shard's number.
            stand_ins[id(tensor)] = torch.empty(len(shards), device="meta")
            shards[str(len(shards))] = tensor
        return stand_ins[id(tensor)]

    rest = map_tensors(extract, state)
    try:
        save(shards, checkpoint_id=folder, process_group=processes.group)
    except CheckpointException as error:
        causes = "; ".join(sorted({str(cause) for cause, _ in error.failures.values()}))
        raise WriteError(f"Cannot write {folder}: {causes}") from error
    return rest


def load_shards(state: State, folder: Path) -> State:
    """Returns the state with each "meta" tensor replaced by the whole saved one, in any number of processes."""
    reader = _SafeReader(folder)
    described: dict[str, Any] = reader.read_metadata().state_dict_metadata
    tensors = {key: torch.empty(item.size, dtype=item.properties.dtype) for key, item in described.items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is")
        load(tensors, storage_reader=reader, no_dist=True)
    return map_tensors(lambda tensor: tensors[str(len(tensor))] if tensor.is_meta else tensor, state)


class _SafeReader(FileSystemReader):
    """Replaces torch's reading of the index, which unpickles without restriction and could run a stranger's code."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        index = _IndexUnpickler(io.BytesIO((Path(self.path) / ".metadata").read_bytes())).load()
        if any("/" in str(place.relative_path) for place in index.storage_data.values()):
            raise pickle.UnpicklingError("a shard outside the folder is not allowed")
        return index


class _IndexUnpickler(pickle.Unpickler):
    """Unpickles only the classes that an index of shards is made of."""

    _METADATA = "torch.distributed.checkpoint.metadata"
    _ALLOWED = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("pathlib", "PosixPath"),
        ("pathlib._local", "PosixPath"),
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._ALLOWED:
            return super().find_class(module, name)
        if module in ("torch", self._METADATA) and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, torch.dtype) or (
                isinstance(found, type) and found.__module__ == self._METADATA
            ):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
