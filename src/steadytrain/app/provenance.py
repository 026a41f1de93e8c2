"""What a run records about where it came from."""

import platform
import subprocess
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
import numpy
import torch

import steadytrain
from steadytrain.engine.hardware import tf32_in_force


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def _git(*arguments: str) -> str | None:
    source = Path(steadytrain.__file__).parent
    # An installed package is not the user's code; the working folder is.
    folder = Path.cwd() if "site-packages" in source.parts else source
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=10,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def _gpu(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"


def provenance(command: str | None, processes: int, device: torch.device) -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    return {
        "time": now(),
        "command": command,
        "working_folder": str(Path.cwd()),
        "git_commit": commit,
        "git_dirty": bool(_git("status", "--porcelain", "--untracked-files=no")) if commit else None,
        "versions": {
            "python": platform.python_version(),
            **{module.__name__: str(module.__version__) for module in (steadytrain, torch, hydra, numpy)},
        },
        "device": device.type,
        "gpu": _gpu(device) if device.type == "cuda" else None,
        "tf32": tf32_in_force(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "processes": processes,
    }
