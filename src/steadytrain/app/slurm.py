"""Refuses tasks of one `srun` that would each train the same run, unknown to the others."""

import os
import re

from steadytrain.app.arguments import Arguments
from steadytrain.errors import UsageError
from steadytrain.processes import under_torchrun


def refuse_copies(arguments: Arguments, command: str) -> None:
    """`command` is what would follow `torchrun`."""
    # A batch script's own process has SLURM_NTASKS too, but belongs to no step.
    in_step = "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0"
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS") or (in_step and os.environ.get("SLURM_NTASKS")) or 1)
    is_interactive = "SLURM_PTY_PORT" in os.environ  # a shell of `salloc` or `srun --pty`
    folder = arguments.value("run_dir") or arguments.value("resume") or ""
    is_its_own = "SLURM_" in folder or os.environ.get("SLURM_PROCID") in re.findall(r"(\d+)/?$", folder)
    if tasks == 1 or is_interactive or is_its_own or under_torchrun():
        return
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES") or 1)
    meeting = (
        "--standalone"
        if nodes == 1
        else (
            f"--nnodes {nodes} --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID "
            '--rdzv-endpoint "$(scontrol show hostnames | head -n 1):29500"'
        )
    )
    raise UsageError(
        f"srun has started {tasks} tasks, and each would train its own copy of this run. For one run on all of them:\n"
        f"  srun --ntasks {nodes} --ntasks-per-node 1 torchrun {meeting} --nproc-per-node {-(-tasks // nodes)} {command}\n"
        "src/train.sbatch does that, and requeues. For a separate run in each task, end run_dir with $SLURM_PROCID."
    )
