"""`Invocation`, which tells a job about the command that started it."""

import hashlib
import os
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.hardware.processes import torchrun_agent


def _new_folder() -> str:
    """Names a new run's folder. Under torchrun the name comes from the agent, so that restarted workers find it."""
    agent = torchrun_agent()
    began, unique = (
        (agent.create_time(), f"{os.uname().nodename}{agent.pid}".encode())
        if agent
        else (time.time(), os.urandom(8))
    )
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(began))}_{hashlib.sha256(unique).hexdigest()[:6]}"


@dataclass
class Invocation:
    """Facts about one command. They travel in the config, as `hydra.invocation`, to a launcher's other processes."""

    conf: Path  # the folder that Hydra composes from
    called_as: tuple[str, ...]  # the words before the flags and overrides, such as ("python", "src/train.py")
    command: str | None = None  # the whole command line, without secrets
    flags: tuple[str, ...] = ()  # Hydra's flags, such as -m
    overridden: tuple[str, ...] = ()  # the keys that the command sets
    saved_keys: tuple[str, ...] = ()  # the top-level keys of the saved config that it starts from
    full_error: bool = False  # show the traceback of a plain error too
    new_folder: str = field(default_factory=_new_folder)  # the default run_dir, which also names this command
    pid: int = field(default_factory=os.getpid)
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
    called_at: float | None = None  # when `fit` was called; None for a command, which has its own process
    trains_in_folder: bool | None = None  # hydra.job.chdir, if it is set
    composed: Any = None  # the present job's config as Hydra composed it, unresolved
    sweep: Any = None  # the `SweepFolder`, once a sweep has claimed it

    @property
    def program(self) -> str:
        """The command without its overrides and `-m`, for messages that say how to run a single job the same way."""
        is_fit = self.called_at is not None
        flags = (flag for flag in self.flags if not is_fit and flag not in ("-m", "--multirun"))
        return shlex.join([*self.called_as, *flags])
