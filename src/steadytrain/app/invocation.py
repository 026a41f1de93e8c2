"""What a job knows of the command that started it."""

import hashlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from steadytrain.processes import torchrun_agent
from steadytrain.sweeps.folder import SweepFolder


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

    program: str = "python src/train.py"  # what comes before the overrides
    command: str | None = None
    full_error: bool = False  # show the traceback of a plain error too
    saved_keys: tuple[
        str, ...
    ] = ()  # a saved config is resolved, so nothing in it refers to the user's own keys
    overridden: tuple[str, ...] = ()  # the keys that the command sets
    flags: tuple[str, ...] = ()  # Hydra's
    conf: Path | None = None
    new_folder: str = field(default_factory=_new_folder)  # the default run_dir, which also names this command
    pid: int = field(default_factory=os.getpid)
    visible_gpus: str | None = field(default_factory=lambda: os.environ.get("CUDA_VISIBLE_DEVICES"))
    called_at: float | None = None  # set by `fit`, which runs in its caller's process
    trains_in_folder: bool | None = None  # hydra.job.chdir, if it is set
    sweep: SweepFolder | None = None  # once a sweep has claimed its folder
