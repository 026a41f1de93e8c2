"""What a job knows of the command that started it."""

import hashlib
import os
import shlex
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadytrain.hardware.processes import torchrun_agent


def _new_folder() -> str:
    """Under torchrun the name follows from the agent, so that restarted workers find their run."""
    agent = torchrun_agent()
    began, unique = (
        (agent.create_time(), f"{os.uname().nodename}{agent.pid}".encode())
        if agent
        else (time.time(), os.urandom(8))
    )
    return f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S', time.localtime(began))}_{hashlib.sha256(unique).hexdigest()[:6]}"


@dataclass
class Invocation:
    """One command. It travels in the config, as `hydra.invocation`, so a launcher's other processes get it too."""

    conf: Path  # the folder that Hydra composes from
    called_as: tuple[str, ...]  # the words before the flags and overrides, such as ("python", "src/train.py")
    command: str | None = None  # the whole of it, without secrets
    flags: tuple[str, ...] = ()  # Hydra's
    overridden: tuple[str, ...] = ()  # the keys that the command sets
    saved_keys: tuple[str, ...] = ()  # the top-level keys of the saved config that it starts from
    full_error: bool = False  # show the traceback of a plain error too
    new_folder: str = field(default_factory=_new_folder)  # the default run_dir, which also names this command
    pid: int = field(default_factory=os.getpid)
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
    called_at: float | None = None  # set by `fit`, which runs in its caller's process
    trains_in_folder: bool | None = None  # hydra.job.chdir, if it is set
    sweep: Any = None  # the `SweepFolder`, once a sweep has claimed it

    @property
    def program(self) -> str:
        """What to write before other overrides, to run a single job in the same way."""
        is_fit = self.called_at is not None
        flags = (flag for flag in self.flags if not is_fit and flag not in ("-m", "--multirun"))
        return shlex.join([*self.called_as, *flags])
