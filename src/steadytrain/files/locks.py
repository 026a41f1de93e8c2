"""A lock between processes: `flock`, or a lease on a file system without it, as Lustre and NFS may be mounted.

filelock's lease would not do. It judges a holder dead only after watching it for a whole lease, and `steadytrain runs`
must tell at a glance. Its holder learns of a loss only at the next heartbeat, and a run must know before it writes.
"""

import fcntl
import json
import os
import platform
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from steadytrain.files.io import UNSUPPORTED, warn_once, writing

_RENEWAL_SECONDS = 5.0
LAPSE_SECONDS = 60.0  # more than machines' clocks, and their views of a file, are likely to differ

_held: set["Lock"] = set()  # the locks that this process holds, for a forked child to close


class Lease:
    """A numbered file beside `path` that names its holder, who keeps touching it. Only the highest number counts.

    A lease is taken over by creating the next number, which only one process can do.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._prefix = path, f"{path.name}.lease-"
        self._released = threading.Event()

    def _file(self, number: int) -> Path:
        return self._path.with_name(f"{self._prefix}{number}")

    def _numbers(self) -> list[int]:
        names = (name for name in os.listdir(self._path.parent) if name.startswith(self._prefix))
        return sorted(int(end) for name in names if (end := name.removeprefix(self._prefix)).isdecimal())

    def is_held(self) -> bool:
        """Returns whether a live process holds the lease."""
        return any(map(self._is_live, self._numbers()[-1:]))

    def _is_live(self, number: int) -> bool:
        try:
            with self._file(number).open("rb") as file:  # opening makes NFS look at it anew
                text, touched = file.read(1024), os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:  # a later lease has replaced it
            return True
        with suppress(ValueError, TypeError, OverflowError):  # the file may still be half written
            machine, pid, began = json.loads(text)
            if machine is None:  # released
                return False
            if machine == _machine():
                start = _start_of(pid)
                return start is not None and abs(start - began) < 2  # the clock may have been set since
        return time.time() - touched < LAPSE_SECONDS

    def take(self) -> bool:
        """Takes the lease if it is free, and starts a thread that renews it. Returns whether it was taken."""
        earlier = self._numbers()
        if any(map(self._is_live, earlier[-1:])):
            return False
        number = max(earlier, default=0) + 1
        try:
            self._descriptor = os.open(self._file(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            return False
        if self._numbers()[-1] != number:  # others have come and gone since the first look
            os.close(self._descriptor)
            return False
        self._number, self._pid = number, os.getpid()
        os.write(self._descriptor, json.dumps([_machine(), self._pid, _start_of(self._pid)]).encode())
        os.fsync(self._descriptor)
        for old in earlier:
            self._file(old).unlink(missing_ok=True)
        self._renewal = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewal.start()
        return True

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)

    def is_lost(self) -> bool:
        """Returns whether another machine has taken the lease over, while this process stood still."""
        with suppress(OSError):
            return self._numbers()[-1:] != [self._number]
        return False

    def release(self) -> None:
        """Marks the lease as released. Its file stays, so that its number is not given out again."""
        if self._pid == os.getpid():  # a forked worker must not release its parent's lease
            self._released.set()
            self._renewal.join()
            with suppress(OSError):
                os.pwrite(self._descriptor, b"[null, 0, 0]".ljust(1024), 0)
        os.close(self._descriptor)


def _machine() -> str:
    """Returns a name for this machine. Containers may share a host name, so process 1's start time is part of it."""
    return f"{platform.node()} {_start_of(1)}"


def _start_of(pid: int) -> float | None:
    """Returns when a process started, which tells it from a later one with the same pid, or None if it is dead."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None


class Lock:
    """An exclusive lock, which the kernel releases when its process dies. Without `flock`, it uses a `Lease`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None
        self._lease: Lease | None = None

    def acquire(self, patience: float = 0.5) -> bool:
        """Tries for `patience` seconds to take the lock, and returns whether it has.

        Another process's `is_held` locks the file for a moment, and the default patience outlasts that.
        """
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            deadline = time.monotonic() + patience
            while not self._take(descriptor):
                if time.monotonic() >= deadline:
                    os.close(descriptor)
                    return False
                time.sleep(0.02)
        self._descriptor = descriptor
        _held.add(self)
        return True

    def _take(self, descriptor: int) -> bool:
        if (is_locked := _try_lock(descriptor, fcntl.LOCK_EX)) is not None:
            return is_locked
        warn_once(
            "This file system has no flock, so lease files keep other processes out. One that is left by a process "
            f"killed on another machine lapses after {LAPSE_SECONDS:g} seconds."
        )
        lease = Lease(self._path)
        if is_taken := lease.take():
            self._lease = lease
        return is_taken

    def release(self) -> None:
        """Releases the lock, if this object holds it."""
        if self._lease:
            self._lease.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = self._lease = None
        _held.discard(self)

    def is_ours(self) -> bool:
        """Returns whether this object has acquired the lock and not released it. See also `is_lost`."""
        return self._descriptor is not None

    def is_held(self) -> bool:
        """Returns whether any process holds the lock, this one included."""
        try:
            with self._path.open("rb") as file:
                is_free = _try_lock(file.fileno(), fcntl.LOCK_SH)
            return Lease(self._path).is_held() if is_free is None else not is_free
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_lost(self) -> bool:
        """Returns whether another machine has taken over our lease. A `flock` is never lost."""
        return self._lease is not None and self._lease.is_lost()


def _try_lock(descriptor: int, kind: int) -> bool | None:
    """Tries `flock` without waiting. Returns whether that worked, or None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return None
    return True


def _release_inherited_locks() -> None:
    # A loader worker would otherwise hold its killed parent's lock.
    for lock in list(_held):
        lock.release()


os.register_at_fork(after_in_child=_release_inherited_locks)
