"""Connects the processes that torchrun started, and lets them agree on values and errors."""

import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from steadytrain.contracts import Shard
from steadytrain.errors import UsageError, WriteError, describe_error
from steadytrain.hardware.torch_private import collectives_entered

T = TypeVar("T")

# One process may spend long preparing a corpus while the others wait. A dead peer is noticed at once.
TIMEOUT_MINUTES = 120.0
_SECONDS_BETWEEN_LOOKS = 0.5

_connected: list["Processes"] = []  # what `connect` has set up, once it has


class Processes:
    """The run's processes, with small collectives between them. With one process, these cost nothing.

    All processes must call the same collectives in the same order. They go over gloo, so they never wait for a GPU.
    """

    def __init__(self, group: Any = None, store: Any = None, timeout: timedelta | None = None) -> None:
        self.group, self.store, self._timeout = group, store, timeout
        self.rank = dist.get_rank() if group else 0
        self.count = dist.get_world_size() if group else 1
        self.is_main = self.rank == 0
        self.shard = Shard(self.rank, self.count)
        self._entered = 0

    def another(self) -> "Processes":
        """Returns the same processes with a group of their own, so that another thread can run collectives."""
        return Processes(dist.new_group(backend="gloo", timeout=self._timeout)) if self.group else self

    def collectives_entered(self) -> list[int]:
        """Returns how many collectives this process has entered: through this object, and through DDP or FSDP."""
        return [self._entered, collectives_entered(dist.group.WORLD)]

    def sum(self, values: list[float]) -> list[float]:
        """Returns the elementwise sum of all processes' values, with the same bits in every process."""
        if self.count == 1:
            return values
        # Added in rank order, so that every process gets the same bits.
        parts = [torch.empty(len(values), dtype=torch.float64) for _ in range(self.count)]
        self._entered += 1
        dist.all_gather(parts, torch.tensor(values, dtype=torch.float64), group=self.group)
        return torch.stack(parts).sum(0).tolist()

    def any(self, condition: bool) -> bool:
        """Returns whether the condition holds in any process."""
        return condition if self.count == 1 else self.sum([float(condition)])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Returns all processes' values in rank order, to every process. The values must be picklable."""
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        self._entered += 1
        dist.all_gather_object(values, value, group=self.group)
        return values

    def raise_together(self, error: Exception | None) -> None:
        """Raises in every process if any has an error, so that they can still save together."""
        if self.count > 1 and self.any(error is not None):
            told = self.gather(error and describe_error(error))
            rank = next(rank for rank, text in enumerate(told) if text)
            error = error or RuntimeError(f"Process {rank} has failed: {told[rank]}")
        if error:
            raise error

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raises in every process at the end of the block, if the block has raised in any."""
        try:
            yield
        except Exception as error:
            self.raise_together(error)
        self.raise_together(None)

    def on_main(self, function: Callable[[], T]) -> T:
        """Runs `function` in the main process. All processes get its result, or its `UsageError` or `WriteError`."""
        result: Any = None
        if self.is_main:
            try:
                result = function()
            except (UsageError, WriteError) as error:
                self.gather(error)
                raise
        result = self.gather(result)[0]
        if isinstance(result, UsageError | WriteError):
            raise result
        return result


def under_torchrun() -> bool:
    """Returns whether the environment has the variables that torchrun sets for its workers."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def torchrun_agent() -> psutil.Process | None:
    """Returns the torchrun process that started this one and outlives its restarts, or None if there is none."""
    return psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None


def end_with(pid: int) -> None:
    """Starts a thread that ends this process as soon as process `pid` is gone, even by `kill -9`."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            employer = psutil.Process(pid)
            while employer.is_running() and employer.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    name = f"ends with {pid}"
    if name not in (thread.name for thread in threading.enumerate()):  # joblib gives a worker many jobs
        threading.Thread(target=watch, name=name, daemon=True).start()


def connect(timeout_minutes: float | None = None) -> Processes:
    """Returns the run's processes, joining them under torchrun. A process joins once, so the first timeout stays."""
    if not under_torchrun():
        return Processes()
    if not _connected:
        if dist.is_initialized():
            raise UsageError(
                "The run sets up the process group itself, so take out your call of init_process_group. "
                'Before the run, os.environ["RANK"] and os.environ["WORLD_SIZE"] say which process this is.'
            )
        if agent := torchrun_agent():
            end_with(agent.pid)
        # The watchdog acts first, since it can say for whom the run has waited.
        _connected.append(_connect(timedelta(minutes=max(TIMEOUT_MINUTES, timeout_minutes or 0) + 5)))
    return _connected[0]


def _connect(timeout: timedelta) -> Processes:
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(_name_of_attempt(store, rank, count), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)
    return Processes(dist.new_group(backend="gloo", timeout=timeout), store, timeout)


def _name_of_attempt(store: Any, rank: int, count: int) -> str:
    """Returns a fresh name that all processes share, to prefix this attempt's keys in the store.

    torchrun keeps its store across restarts, where the dead workers' addresses would make the new ones
    hang, and its restart count differs between nodes.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"asking/{rank}", token)
        name = store.get(f"answer/{token}").decode()
        store.add(f"answered/{name}", 1)
        return name
    while store.add(f"answered/{token}", 0) < count - 1:
        for other in range(1, count):
            store.set(f"answer/{store.get(f'asking/{other}').decode()}", token)
        time.sleep(0.01)
    return token


def is_first_to_say(message: str) -> bool:
    """Returns whether no process has reported this message yet, so that an error is printed once.

    The main process cannot speak for all: it may not meet the error, or torchrun may end it before it does.
    """
    with suppress(RuntimeError):  # the store may have gone with another process
        return not _connected or _connected[0].store.add(f"said/{message}", 1) == 1
    return True


def disconnect() -> None:
    """Destroys the process group that `connect` set up, if there is one."""
    if under_torchrun() and dist.is_initialized():
        dist.destroy_process_group()
