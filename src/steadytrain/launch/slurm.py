"""Refuses tasks of one `srun` that would each train the same run, unknown to the others."""

import os
import re
from contextlib import suppress

import psutil

from steadytrain.config.arguments import Arguments
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import under_torchrun

_ACROSS_NODES = '--rdzv-backend c10d --rdzv-id $SLURM_JOB_ID --rdzv-endpoint "$(scontrol show hostnames | head -n 1):29500"'


def refuse_copies(arguments: Arguments, command: str) -> None:
    """Refuses a command that `srun` has started in several tasks, unless they use torchrun or separate folders.

    `command` is the script and its arguments, for the torchrun line that the message suggests.
    """
    tasks, folder = _tasks_in_step(), arguments.value("run_dir") or arguments.value("resume") or ""
    if tasks == 1 or under_torchrun() or _is_named_for_task(folder) or _is_typed_in_a_shell():
        return
    if arguments.is_sweep:
        raise UsageError(
            f"srun has started {tasks} tasks, and each would run its own copy of this sweep. "
            "Give srun --ntasks 1, or spread the jobs with launcher=slurm and no srun."
        )
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
    meeting = "--standalone" if nodes == 1 else f"--nnodes {nodes} {_ACROSS_NODES}"
    raise UsageError(
        f"srun has started {tasks} tasks, and each would train its own copy of this run. For one run on all of them:\n"
        f"  srun --ntasks {nodes} --ntasks-per-node 1 torchrun {meeting} --nproc-per-node {-(-tasks // nodes)} {command}\n"
        "src/train.sbatch does that, and requeues. For a separate run in each task, end run_dir with $SLURM_PROCID."
    )


def _tasks_in_step() -> int:
    """Returns how many tasks `srun` has started. A batch script has SLURM_NTASKS too, but belongs to no step."""
    is_in_step = "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0"
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or (is_in_step and os.environ.get("SLURM_NTASKS")) or 1)


def _is_named_for_task(folder: str) -> bool:
    return "SLURM_PROCID" in folder or os.environ.get("SLURM_PROCID") in re.findall(r"(\d+)/?$", folder)


def _is_typed_in_a_shell() -> bool:
    """Returns whether this runs in the shell of `srun --pty`, the only task that has a terminal."""
    with suppress(KeyError, psutil.Error):
        return psutil.Process(int(os.environ["SLURM_TASK_PID"])).terminal() is not None
    return False
