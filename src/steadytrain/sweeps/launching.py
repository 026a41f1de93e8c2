"""Starts a sweep, runs each job so that its failure does not end the others, and ends the sweep with its ranking."""

import gc
import logging
import math
import os
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from steadytrain.config.arguments import added_policies
from steadytrain.config.defaults import sweep_criterion
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import load_config
from steadytrain.config.paths import refuse_folder_in_data
from steadytrain.config.secrets import Secrets
from steadytrain.contracts.metrics import is_step_tag
from steadytrain.engine import Outcome, Trainer
from steadytrain.engine.requests import stop_signals
from steadytrain.errors import UsageError, WriteError
from steadytrain.files.io import sha256
from steadytrain.files.limits import SWEEP_JOBS, LimitError
from steadytrain.files.redaction import redacted
from steadytrain.hardware.devices import DEFAULT_THREADS
from steadytrain.hardware.processes import Processes, end_with, under_torchrun
from steadytrain.launch.console import report_error
from steadytrain.launch.context import Builder
from steadytrain.launch.fingerprints import refusal_of_sweep
from steadytrain.launch.job import Job
from steadytrain.launch.keeping_code import edited_files
from steadytrain.ranking.comparable import with_outdated_unscored
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.ranking.results import Result
from steadytrain.runs.folder import refuse_url
from steadytrain.runs.record import Best, RunRecord
from steadytrain.state.packing import copied
from steadytrain.sweeps.folder import SweepFolder, has_reached
from steadytrain.sweeps.grid import identity_of
from steadytrain.sweeps.publishing import publish
from steadytrain.sweeps.sweepers import checked_plan, install_sweeper

log = logging.getLogger(__name__)


def start_sweep(config: DictConfig) -> None:
    """Checks a sweep and claims its folder, before Hydra starts its first job."""
    if under_torchrun():
        raise UsageError("A sweep cannot run under torchrun.")
    refuse_url(config.get("run_dir") or "")
    Secrets(config)  # multirun.yaml and submitit's files are written from this config
    if install_sweeper(config.hydra.sweeper):
        _check_grid(config.hydra)
    if OmegaConf.is_interpolation(config.hydra.sweep, "subdir") or config.hydra.sweep.subdir != ".":
        log.warning("hydra.sweep.subdir has no effect: a job's folder is named by its overrides.")
    sweep = SweepFolder(config.hydra.sweep.dir)
    if not sweep.exists():
        unresolved: Any = OmegaConf.to_container(config)
        refuse_folder_in_data(unresolved, sweep.path)
    sweep.claim(bool(config.get("trust")))
    _refuse_other_code(sweep)
    config.hydra.invocation.sweep = sweep
    log.info("Sweep folder: %s", sweep.path)
    for number in stop_signals():
        signal.signal(number, partial(_stop_sweep, sweep))


def _refuse_other_code(sweep: SweepFolder) -> None:
    """Refuses to add to a sweep whose code has been edited. Jobs that kept the same code are checked only once."""
    begun = (job.folder for job in sweep.jobs() if job.pauses or job.score() is not None)
    by_code = {frozenset(map(sha256, folder.code.glob("*.json"))): folder for folder in begun}
    if edited := sorted({name for folder in by_code.values() for name in edited_files(folder)}):
        sweep.lock.release()
        raise refusal_of_sweep(sweep.path, edited)


def _check_grid(hydra: DictConfig) -> None:
    """Refuses a bad plan for halving, an interval, and a grid too large to list before its first job starts."""
    if "keep" in hydra.sweeper:
        checked_plan(hydra.sweeper.keep, hydra.sweeper.first_steps)
    configured = [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    given: Any = OmegaConf.to_container(hydra.overrides.task)
    sizes: dict[str, int] = {}
    for override in OverridesParser.create().parse_overrides([*configured, *given]):
        values: Any = override.value()
        size = 1
        if override.is_interval_sweep():
            raise UsageError(
                f"{override.input_line}: a grid needs a list of values. For an interval, use search=optuna."
            )
        if override.is_range_sweep():
            size = math.ceil((values.stop - values.start) / values.step)
        elif override.is_choice_sweep():
            size = len(values.list)
        sizes[override.get_key_element()] = size
    if (jobs := math.prod(sizes.values())) > SWEEP_JOBS:
        raise LimitError("The sweep", f"it has {jobs:,} jobs, and the most is {SWEEP_JOBS:,}")


def _stop_sweep(sweep: SweepFolder, number: int, frame: object) -> None:
    """Handles a signal between jobs, or while they run in child processes: lets those save, and then exits."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sweep.stop_marker.touch()
    children = {child.pid: child for child in psutil.Process().children(recursive=True)}
    told: set[int] = set()
    while running := [job.pid for job in sweep.jobs() if job.pid in children and job.folder.lock.is_held()]:
        for pid in set(running) - told:
            with suppress(psutil.NoSuchProcess):
                # Not SIGINT: the terminal may have sent one, and a second does not save.
                children[pid].terminate()
            told.add(pid)
        time.sleep(0.05)
    sys.exit(128 + number)


class _SweptJob(Job):
    """A job that records its score where `until` pauses it, so that the sweep can compare it with the others."""

    def _outcome_without_work(self, record: RunRecord) -> Outcome | None:
        until = self.config.get("until")
        is_there = until is not None and has_reached(self.folder, record, until)
        return super()._outcome_without_work(record) or (Outcome("paused") if is_there else None)

    def _at_pause(self, trainer: Trainer) -> None:
        if (step := trainer.progress.step) != self.config.get("until"):
            return  # a branch pauses where its parent's config changed
        best = best_at_pause(trainer)
        if not trainer.requests.pause:  # Otherwise a signal has cut the validation off.
            self.folder.update(scores={**self.folder.record().scores, step: best["value"] if best else None})


def run_sweep_job(cfg: DictConfig, build: Builder, invocation: Invocation) -> float | None:
    """Runs one job of a sweep, and returns its score for Hydra's sweeper.

    A job that fails is reported and gets the worst score. None means that the sweep is being stopped.
    """
    hydra = HydraConfig.get()
    sweep = SweepFolder(hydra.sweep.dir)
    if sweep.stop_marker.exists():
        return None
    in_parallel = "joblib" in hydra.launcher._target_ and os.getpid() != invocation.pid
    if in_parallel:
        end_with(invocation.pid)
    if os.environ.get("SUBMITIT_EXECUTOR") == "local" and not hydra.launcher.get("gpus_per_node"):
        _show_gpus(invocation.visible_gpus)
    gc.collect()  # A trainer's parts refer to one another, so only this frees the last job's model.
    Secrets(cfg)
    overrides = identity_of(cfg, hydra.overrides.task)
    entry = {"program": invocation.program, "invocation": invocation.new_folder}
    path = sweep.enter(overrides, **entry)
    try:
        added = {name for override in overrides for name in added_policies(override)}
        if dropped := added - set(cfg.get("policy") or ()):
            name = min(dropped)
            raise UsageError(
                f"Hydra dropped +policy={name}, as the experiment overrides the list. Write +policy@policy.{name}={name}."
            )
        job = _SweptJob(*load_config(cfg, invocation, overrides=overrides), path, Processes(), invocation)
        outcome = job.execute(build)
    except Exception as error:
        report_error(error, invocation.full_error)
        sweep.enter(overrides, error=redacted(str(error)), **entry)
        return sweep_criterion(cfg).worst
    if outcome.status == "failed":
        sweep.note_failure(path, outcome.reason)
    if outcome.status == "interrupted":
        _leave(outcome, job, in_parallel)
        return None
    return job.objective(outcome)


def _show_gpus(visible: str | None) -> None:
    """Gives a local submitit job the command's GPUs. submitit hides them all from a job that has asked for none."""
    if visible is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _leave(outcome: Outcome, job: Job, in_parallel: bool) -> None:
    """Ends the process of an interrupted job, in the way that its launcher needs."""
    if "SUBMITIT_EXECUTOR" in os.environ and (signal.SIGUSR2 in job.signals.received or not outcome.signal):
        signal.raise_signal(signal.SIGUSR2)  # the job is saved; submitit's own handler now requeues it
    if not in_parallel:  # an exit in one of joblib's workers would kill the others while they save
        sys.exit(outcome.exit_code)


def finish_sweep(invocation: Invocation, code: int) -> int:
    """Prints a sweep's ranking, and returns the exit code."""
    sweep: SweepFolder = invocation.sweep
    sweep.warn_of_unlisted_jobs()
    try:
        every_job = sweep.jobs()
    except UsageError as error:
        return report_error(error, invocation.full_error)
    jobs = [job for job in every_job if job.invocation == invocation.new_folder]
    if all(job.refused for job in jobs) and (jobs or code == 2):
        sweep.lock.release()
        return 2
    # What has become of a job since it was dropped is no part of this sweep.
    own = [job for job in jobs if job.dropped_at is None or job.is_lost(job.dropped_at)]
    statuses = {"failed" if job.refused else job.status for job in own}
    try:
        if every_job:
            board = Leaderboard(with_outdated_unscored(every_job))
            print(board.summary(DEFAULT_THREADS))
            publish(board, sweep)
    except WriteError as error:
        code = code or report_error(error, invocation.full_error)
    sweep.lock.release()
    unfinished = bool(statuses & {"interrupted", "running", "killed"})
    if code > 3 or unfinished:
        command = invocation.command or ""
        log.info(
            "The sweep is unfinished. To continue:\n  %s",
            command if "run_dir=" in command else f"{command} run_dir={Path(sweep.path)}",
        )
    return code or (1 if "failed" in statuses else 75 if unfinished else 3 if "diverged" in statuses else 0)


def best_at_pause(trainer: Trainer) -> Best | None:
    """Returns the best score so far, with a validation of the present weights counted in.

    The state has been saved, and nothing here is saved or logged, so the run goes on as if it had never paused.
    """
    progress, criterion = trainer.progress, trainer.checkpoints.criterion
    folder = trainer.checkpoints.folder
    best = Result(folder, replace(folder.record(), step=progress.step, best=trainer.checkpointer.best)).best
    if not progress.step or criterion.metric in progress.metrics_now:
        return best
    trainer.checkpoints.wait()
    trainer.metrics_log.close()
    before = copied(progress.state_dict())
    try:
        if is_step_tag(criterion.metric):
            evaluation = trainer.validator.score(by_step=True)
            return criterion.best_with(best, evaluation.metrics if evaluation else {}, progress.step)
        if progress.phase == "train":
            trainer.validator.cut_epoch_short()
        return criterion.best_with(best, progress.metrics_now, progress.step)
    finally:
        progress.load_state_dict(before)
