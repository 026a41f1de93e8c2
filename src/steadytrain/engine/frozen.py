"""Keeps frozen tensors out of every copy of the state: each has one file in the run's folder."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, filterfalse
from pathlib import Path

from torch import Tensor, nn

from steadytrain.contracts import State
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.torch_private import write_count
from steadytrain.runs import RunFolder
from steadytrain.runs.sharing import Twins
from steadytrain.runs.storage import map_weights
from steadytrain.state.copying import identity
from steadytrain.state.stored import Stored, checksum, is_in_file, is_sound, write_bytes
from steadytrain.tensors import is_dense, is_sharded, whole

log = logging.getLogger(__name__)

# Fewer bytes than these are not worth a file. Most small buffers are statistics, which soon move.
_PARAMETER_BYTES, _BUFFER_BYTES, _TOTAL_BYTES = 2**10, 2**16, 2**16


def frozen_tensors(model: nn.Module) -> dict[Tensor, str]:
    """Returns the parameters and buffers that take no gradient and are worth a file, each with its first name."""
    kinds = (model.named_parameters(), _PARAMETER_BYTES), (model.named_buffers(), _BUFFER_BYTES)
    found = {
        tensor: name
        for named, least in kinds
        for name, tensor in named
        if not tensor.requires_grad
        and is_dense(tensor)
        and (type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor))
        and tensor.numel() * tensor.element_size() >= least
    }
    return found if sum(tensor.numel() * tensor.element_size() for tensor in found) >= _TOTAL_BYTES else {}


@dataclass
class _Entry:
    """What was written for a tensor."""

    stored: Stored
    checksum: str  # of this process's part
    version: int | None  # torch's count of writes, when it was last seen to be the same; None if it was not

    def describes(self, tensor: Tensor) -> bool:
        """Returns whether the tensor still has the values that were written."""
        fits = (tensor.shape, tensor.dtype) == (self.stored.shape, self.stored.dtype)
        return fits and checksum(tensor) == self.checksum


class FrozenTensors:
    """Keeps a file for each frozen tensor, so that states can refer to the file instead of holding a copy.

    A teacher or a codebook moves without gradients, so each `look` compares checksums, and a tensor that has changed
    since it was written is copied like any other. All processes must look together.
    """

    def __init__(self, model: nn.Module, folder: RunFolder, processes: Processes) -> None:
        self._model, self._folder, self._processes = model, folder, processes
        self._entries: dict[Tensor, _Entry] = {}
        self._names: set[str] = set()
        self.written: set[str] = set()  # the files that this process has made

    def look(self) -> dict[Tensor, Stored]:
        """Returns the frozen tensors whose files hold their present values, after writing any missing files."""
        frozen = frozen_tensors(self._model)
        if frozen and self._processes.any(self._folder.is_lost()):  # another run may have its path by now
            frozen = {}
        for tensor, entry in self._entries.items():
            entry.version = entry.version if tensor in frozen else None
        known = [tensor for tensor in frozen if tensor in self._entries]
        changed = set(self._changed_among(known))
        # A new tensor under a known name is a buffer that `forward` replaces.
        new = [tensor for tensor, name in frozen.items() if name not in self._names]
        twins = cache(partial(Twins, self._folder.frozen))  # looked for only if a file is to be written
        for tensor in new:
            self._entries[tensor] = _Entry(self._write(tensor, frozen[tensor], twins), checksum(tensor), None)
            self._names.add(frozen[tensor])
        steady = [tensor for tensor in known if tensor not in changed]
        for tensor in self._agreed(steady, [not self._is_in_folder(tensor) for tensor in steady]):
            self._entries[tensor].stored = self._write(tensor, frozen[tensor], twins)
        for tensor in (*known, *new):
            self._entries[tensor].version = None if tensor in changed else write_count(tensor)
        return {tensor: self._entries[tensor].stored for tensor in (*steady, *new)}

    def mend(self) -> None:
        """Writes again a file that was damaged in mid-run, while memory still has its values, and shares the files."""
        if paths := {stored.path for stored in self.look().values()}:
            self._processes.on_main(lambda: _remove_damaged(paths))
            self.look()
            self._processes.on_main(lambda: list(map(Twins(self._folder.frozen).merge, paths)))

    def set_apart(self, state: State) -> State:
        """Returns the state with a `Stored` in place of each tensor that has a file."""
        if not (stored := {identity(tensor): stand_in for tensor, stand_in in self.look().items()}):
            return state
        shared = map_weights(
            lambda tensor: stored.get(identity(tensor), tensor) if is_dense(tensor) else tensor,
            state["shared"],
        )
        return {**state, "shared": shared}

    @property
    def is_in_use(self) -> bool:
        """Whether any tensor has been given a file."""
        return bool(self._names)

    def holds(self, tensor: Tensor) -> bool:
        """Returns whether a file has this tensor's values, as far as can be told without reading either."""
        entry = self._entries.get(tensor)
        if entry is None or entry.version is None:
            return False
        return entry.version == write_count(tensor) and not tensor.requires_grad

    def put_back(self, tensor: Tensor) -> None:
        """Restores a tensor's values from its file."""
        entry = self._entries[tensor]
        values = entry.stored.for_loading_into(tensor)
        if values.shape == tensor.shape:
            tensor.detach().copy_(values)
        else:
            tensor.data = values.to(tensor.device)

    def put_back_changed(self) -> list[Tensor]:
        """Restores the tensors that differ from their files, and returns them. They are not set apart again."""
        changed = self._changed_among(list(self._entries))
        for tensor in changed:
            self.put_back(tensor)
            del self._entries[tensor]
        return changed

    def _changed_among(self, tensors: list[Tensor]) -> list[Tensor]:
        return self._agreed(tensors, [not self._entries[tensor].describes(tensor) for tensor in tensors])

    def _agreed(self, tensors: list[Tensor], flags: list[bool]) -> list[Tensor]:
        """Returns the tensors that any process has flagged."""
        return list(compress(tensors, self._processes.sum(list(map(float, flags))))) if tensors else []

    def _is_in_folder(self, tensor: Tensor) -> bool:
        """Returns whether the tensor's file is in the run's folder, which may have been moved or deleted."""
        path = self._entries[tensor].stored.path
        return path.parent == self._folder.frozen and path.exists()

    def _write(self, tensor: Tensor, name: str, twins: Callable[[], Twins]) -> Stored:
        values = whole(tensor.detach())

        def write() -> str:
            path = self._folder.frozen / checksum(values)
            if not path.exists():
                if not twins().link(path, partial(is_in_file, values)):
                    write_bytes(values, path)
                self.written.add(path.name)
            return path.name

        return Stored(self._folder.frozen / self._processes.on_main(write), tensor.dtype, tensor.shape, name)


def _remove_damaged(paths: set[Path]) -> None:
    for path in filterfalse(is_sound, paths):
        log.warning("%s was damaged, and is written again.", path)
        path.unlink(missing_ok=True)
