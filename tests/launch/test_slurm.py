"""src/train.sbatch with stand-ins for `srun` and `scontrol`, and tasks that srun starts without torchrun."""

import os
import pty
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import steadytrain
from helpers import ON_LOOPBACK, POINTS, ROOT, SIGNALLER, assert_same_run, record, refused, train, wait_until
from steadytrain.errors import UsageError

RUN = (*POINTS, "model.dropout=0.1", SIGNALLER)
STAND_INS = {
    "srun": 'echo $$ > task.pid; exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requests.txt; fi',
}
IN_STEP = {"SLURM_STEP_ID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 8, "SLURM_STEP_NUM_NODES": 2}


@pytest.fixture
def submit():
    Path("src").symlink_to(ROOT / "src")
    Path("bin").mkdir()
    jobs = []

    def start(*overrides, stand_ins=STAND_INS, **more):
        for name, script in stand_ins.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
            Path("bin", name).chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as free:
            more["PORT"] = free.getsockname()[1]
        more |= {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_NODELIST": "here", **ON_LOOPBACK}
        more["PATH"] = os.pathsep.join(
            [os.path.abspath("bin"), sysconfig.get_path("scripts"), os.environ["PATH"]]
        )
        environment = {
            **os.environ,
            "PET_LOCAL_ADDR": "127.0.0.1",
            **{key: str(one) for key, one in more.items()},
        }
        jobs.append(subprocess.Popen(["bash", "src/train.sbatch", *overrides], env=environment))
        return jobs[-1]

    yield start
    for job in (job for job in jobs if job.poll() is None):
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()


def requests():
    return Path("requests.txt").read_text().splitlines() if Path("requests.txt").exists() else []


@pytest.mark.processes
def test_the_job_saves_at_slurms_signals_is_requeued_and_ends_with_0(submit):
    for number, step in (signal.SIGUSR1, 4), (signal.SIGUSR2, 9):
        job = submit(*RUN, "run_dir=a run", HOLD_AT=step, HOLD_UNTIL_SIGNAL=number.name)
        wait_until(lambda: list(Path().glob("holding-*")))
        os.kill(int(Path("task.pid").read_text()), number)
        assert job.wait(120) == 0
        assert (record("a run")["reason"], record("a run")["step"]) == (number.name, step)
        next(Path().glob("holding-*")).unlink()
    assert submit(*RUN, "hydra.run.dir=a run").wait(120) == 0
    assert requests() == ["requeue 7"] * 2
    train(*RUN, "run_dir=straight")
    assert_same_run("straight", "a run")


@pytest.mark.processes
def test_its_exit_code_follows_the_record_that_this_job_has_written(submit, monkeypatch):
    def job_that_leaves(run):
        Path("run").mkdir(exist_ok=True)
        srun = f'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" > patience.txt; cp {run}/run.json run/; exit 1'
        return submit("run_dir=run", "hydra.run.dir=.", stand_ins=STAND_INS | {"srun": srun}).wait(60)

    train(*RUN, "run_dir=completed")
    train(*RUN, "+data.train.poison=5", "+data.train.poison_by=nan", "run_dir=diverged", expect=3)
    train(*RUN, "+policy=time_limit", "policy.time_limit.minutes=1e-6", "run_dir=out_of_time", expect=75)
    monkeypatch.setenv("SIGNAL_AT", "2")
    monkeypatch.setenv("SIGNAL", "SIGTERM")
    train(*RUN, "run_dir=cancelled", expect=143)
    assert [*map(job_that_leaves, ("completed", "diverged", "cancelled")), requests()] == [0, 3, 1, []]
    assert (job_that_leaves("out_of_time"), requests()) == (0, ["requeue 7"])
    assert (job_that_leaves("out_of_time"), requests()) == (1, ["requeue 7"])  # it failed to start
    assert 30 < int(Path("patience.txt").read_text()) < 300
    for unclear in "seed=1", "run_dir=seed${seed}", "run_dir='run'", "hydra.run.dir=.":
        assert submit(unclear).wait(60) == 2


def in_task(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_tasks_without_torchrun_are_refused_with_the_right_command(monkeypatch):
    in_task(monkeypatch, **IN_STEP, SLURM_PROCID=0)
    said = refused("train", "data=spirals", "run_dir=outputs/big")
    assert "srun --ntasks 2 --ntasks-per-node 1 torchrun --nnodes 2 " in said
    assert "--nproc-per-node 4 -m steadytrain train data=spirals run_dir=outputs/big\n" in said
    with pytest.raises(UsageError, match="srun has started 8 tasks"):
        steadytrain.fit(*POINTS)
    said = refused("train", "-m", "seed=0,1")
    assert "launcher=slurm" in said
    assert "torchrun" not in said
    assert os.listdir() == []


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": 8, "SLURM_PROCID": 0},
        {**IN_STEP, "SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0},
        {**IN_STEP, "SLURM_PROCID": 3},
    ],
    ids=["the batch script itself", "a step of one task", "a folder for each task"],
)
def test_a_process_that_is_alone_with_its_run_is_not(variables, monkeypatch):
    in_task(monkeypatch, **variables)
    train(*POINTS, "trainer.max_steps=1", "run_dir=seed3")
    assert record("seed3")["status"] == "completed"


@pytest.mark.processes
def test_nor_is_a_command_that_is_typed_in_a_tasks_terminal(monkeypatch):
    ours, its = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", "import os; os.login_tty(0); input()"], stdin=its) as shell:
        try:
            wait_until(psutil.Process(shell.pid).terminal)
            in_task(monkeypatch, **IN_STEP, SLURM_PROCID=0, SLURM_TASK_PID=shell.pid)
            train(*POINTS, "trainer.max_steps=1", "run_dir=run")
        finally:
            shell.kill()
            os.close(ours)
            os.close(its)
    assert "srun has started" in refused("train", *POINTS)
