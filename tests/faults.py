"""Faults that a child process brings on itself."""

import errno
import fcntl
import multiprocessing
import os
import platform
import resource
import signal
import stat
import sys
import time
from pathlib import Path

import psutil

from steadytrain.runs import storage


def die_at_rename(count, after=""):
    """SIGKILL at the count-th rename, counted from the first whose path contains `after`."""
    seen = []

    def hook(event, arguments):
        if event == "os.rename" and (seen or after in str(arguments[1])):
            seen.append(arguments)
            if len(seen) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def limit_file_size(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def cap_memory():
    if sys.platform == "linux":  # macOS has no such limit
        most = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def without_a_network():
    def hook(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            raise SystemExit("The run has asked for the network.")

    sys.addaudithook(hook)


def spawn_workers():
    """As on macOS."""
    multiprocessing.set_start_method("spawn", force=True)


def plain_file_system(machine="here"):
    """One without flock, which cannot sync a folder, as seen from a machine of this name."""
    fsync = os.fsync

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    def no_lock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    os.fsync, fcntl.flock, platform.node = sync_files_only, no_lock, lambda: machine


def stall_in_a_save(moment, machine=None):
    """Until the file `go` appears, "before" or "after" the checkpoint is written. The folder is yet to be tidied."""
    if machine:
        plain_file_system(machine)
    write_state = storage.write_state

    def stall_at(now):
        if now == moment:
            Path("stalled").touch()
            while not Path("go").exists():
                time.sleep(0.01)

    def write_and_stall(*arguments):
        stall_at("before")
        write_state(*arguments)
        stall_at("after")

    storage.write_state = write_and_stall
