"""One job: claims a run's folder, decides what the command means for it, trains, and records how that ended.

A command that finds its own run in the folder, without `resume=`, is a repeat. It continues that run, or does nothing
if the run has ended, and is refused if the config, the code or the data has changed.

Under torchrun every process runs the job. `on_main` runs a function in the main process and hands its result to the
others, so all processes must reach the same `on_main` calls in the same order.
"""

import logging
import shlex
from collections.abc import Collection
from contextlib import chdir, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from steadytrain.config import live
from steadytrain.config.components import Config
from steadytrain.config.defaults import fill_in
from steadytrain.config.invocation import Invocation
from steadytrain.config.paths import refuse_folder_in_data
from steadytrain.config.saved import Past, compare, describe, read_past
from steadytrain.config.secrets import Secrets, variables_in
from steadytrain.config.trust import check_trusted, first_untrusted
from steadytrain.engine import Outcome, Trainer, lifecycle
from steadytrain.engine.lifecycle import FitResult
from steadytrain.engine.requests import InterruptedAtStart
from steadytrain.engine.scoring import rescore
from steadytrain.engine.tags import prefix_of
from steadytrain.errors import (
    DamagedError,
    UsageError,
    WriteError,
    deleted_folder,
    describe_error,
    import_optional,
)
from steadytrain.files.limits import LimitError
from steadytrain.files.redaction import redacted
from steadytrain.hardware.processes import Processes, is_first_to_say
from steadytrain.hardware.watchdog import Watchdog
from steadytrain.launch.bookkeeping import Bookkeeper, best_of
from steadytrain.launch.console import LogFile, log_file, report_error
from steadytrain.launch.context import BuildContext, Builder
from steadytrain.launch.fingerprints import RunFingerprint, listed, refusal_of_run
from steadytrain.launch.keeping_code import edited_files, name_changes
from steadytrain.launch.mistakes import keep_mistakes
from steadytrain.ranking.results import Result
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.best import Criterion
from steadytrain.runs.code import code_in_use
from steadytrain.runs.folder import FolderLost, step_folders
from steadytrain.runs.record import FINISHED, Best, Changes, RunRecord
from steadytrain.state.first_values import FirstValues

log = logging.getLogger(__name__)


class _Compared(Exception):
    """Leaves `build` early, once the data of a run that has nothing left to do has been built and compared."""


class Job(BuildContext):
    """Starts or continues the run in one folder. Nothing in the folder changes until all checks have passed."""

    def __init__(
        self,
        config: Config,
        secrets: Secrets,
        path: Path,
        processes: Processes,
        invocation: Invocation,
        first_values: FirstValues | None = None,  # of a model that `fit` was given
    ) -> None:
        super().__init__(config, RunFolder(path), processes, owns_process=invocation.called_at is None)
        self.invocation, self._secrets, self._trust = invocation, secrets, bool(config.get("trust"))
        self._fingerprint = RunFingerprint(processes, first_values or FirstValues())
        self._watchdog, self._log = Watchdog(processes, self._record_hang), LogFile()

        # How this start differs from the last: in its settings, in where its data lies, and in its code.
        self._changes: Changes = {}
        self._moves: Changes = {}
        self._changed_code: list[str] = []

        self._created = False  # this job has made the folder
        self._branched = False  # this job fills the folder from a parent run's
        self._begun = False  # the checks have passed, and the folder is being written
        self._only_compares = False  # the run is over, and only its data and objects are left to compare
        self._parents_change: Any = None  # the next change to the parent's config that a branch must follow
        self._is_change_due = False  # training has paused at that change

    def execute(self, build: Builder) -> Outcome:
        """Runs the job with `build` from src/train.py, and returns how it ended.

        In a command, an error becomes a failed outcome, except for a `UsageError` that comes before anything was
        written. In `fit`, every error is raised.
        """
        if self.config.get("saved_code") and not code_in_use():
            raise UsageError("saved_code=true works only on the command line, with resume or branch.")
        self._books = Bookkeeper(self, self.invocation, self._secrets, self._fingerprint, build)
        with log_file() as self._log, self.signals, self._watchdog:
            try:
                if self.config.get("replay"):
                    return import_optional("reproduce.replay", "replay=").replay_incident(self, build)
                return self._claim_and_train(build)
            except InterruptedAtStart:
                log.info("Interrupted before training began; there was nothing to save.")
                if not self.owns_process:
                    raise KeyboardInterrupt from None
                return Outcome.of_signal(self.signals.received[0])
            except Exception as error:
                if isinstance(error, UsageError) and not self._begun:
                    raise
                outcome = self._fail(error)
                if not self.owns_process:
                    raise
                return outcome
            finally:
                unused = self._branched or not (self.folder.config.exists() or self.folder.holds_results())
                if self._created and unused and not (self._begun or self.folder.is_lost()):
                    self.folder.delete()
                self.folder.release()

    def objective(self, outcome: Outcome) -> float:
        """Returns the best score. A job without one gets the worst value, so that a search steers away from it."""
        best = Result(self.folder, self.folder.record()).best
        return best["value"] if outcome.exit_code == 0 and best else Criterion.of(self.config).worst

    # Before the trainer is built

    def _claim_and_train(self, build: Builder) -> Outcome:
        self.processes.on_main(self._claim)
        self.folder.pin()
        if self.config.get("branch"):
            self._branched = self.processes.on_main(lambda: not self.folder.config.exists())
            branching = import_optional("reproduce.branching", "branch=")
            branching.make_branch(self, self._books.config, build, self.invocation.overridden)
        outcome = self._continue(build)
        while self._is_change_due:  # A branch resumes itself wherever a resume changed its parent's config.
            self.config |= {"resume": str(self.folder.path), "branch": None}
            self._is_change_due = False
            self.signals.defer(False)
            outcome = self._continue(build)
        return outcome

    def _claim(self) -> None:
        """Locks the folder, and makes it if needed. Only the main process runs this, and so only it may delete it."""
        folder, created = self.folder, not self.folder.path.exists()
        if not folder.holds_run():
            refuse_folder_in_data(self.config, folder.path)
        folder.claim(self._trust)
        self._created = created

    def _continue(self, build: Builder) -> Outcome:
        """Compares the command with what the folder holds, which may be nothing, and trains if there is work left."""
        folder, on_main, resuming = self.folder, self.processes.on_main, bool(self.config.get("resume"))
        self._books.past = past = on_main(lambda: read_past(folder, resuming))
        record, self.has_state = past.record, past.has_state
        self.past = folder if record.exists or past.has_state else None
        self._compare_configs(past)
        on_main(folder.warn_of_losses)
        if self._is_repeat():
            if edited := on_main(lambda: edited_files(folder, build)):
                raise refusal_of_run(folder.path, edited, record.has_ended)
        elif record.provenance:
            way_out = "For the code that it kept, add saved_code=true."
            self._changed_code = on_main(lambda: name_changes(folder, way_out, build))

        # New code may have fixed what made a run diverge, so a resume tries again.
        is_mended = resuming and self._changed_code and record.status == "diverged"
        if (outcome := self._outcome_without_work(record)) and not (
            self._changes or self._moves or is_mended
        ):
            if self._is_repeat():
                self._only_compares = True
                with suppress(_Compared), self.built(build):
                    pass
            log.info("%s has already %s; nothing to do.", folder.path, _in_words(outcome))
            return outcome
        self.revision = sum(map(bool, [*(resume.changes for resume in record.resumes), self._changes]))
        return self._train(build)

    def _is_repeat(self) -> bool:
        """Returns whether the command, without `resume=`, has found a run that has ended or has a checkpoint.

        A run that has failed is waiting for a fix, so the same command resumes it even if the code has changed.
        """
        record, has_state = self._books.past.record, self._books.past.has_state
        is_at_stake = record.has_ended or (has_state and record.status != "failed")
        return record.has_begun and is_at_stake and not self.config.get("resume")

    def _outcome_without_work(self, record: RunRecord) -> Outcome | None:
        """Returns the run's recorded outcome if there is nothing left to train, and otherwise None."""
        return Outcome(str(record.status), record.reason) if record.has_ended else None

    def _compare_configs(self, past: Past) -> None:
        """Completes the config, notes how it differs from the saved one, and refuses a change that is not allowed."""
        folder = self.folder
        expected: Collection[str] | None = ()  # the keys that may differ, though this is no resume
        if folder.planned.exists():
            parent_changes = import_optional("reproduce.parent_changes", "This branch")
            expected, self._parents_change = parent_changes.follow(self.config, folder)
        if expected:
            check_trusted(self._books.config, folder.planned, folder.path, self._trust, "trust=true")
        fill_in(self.config, past.config, self.invocation.overridden)
        if self.config.get("branch") and not past.record.has_begun:
            expected = None  # All its overrides are changes to the parent's config.
        self._changes, self._moves = self.processes.on_main(
            lambda: compare(past, self._books.config, live.described(self.config), folder.path, expected)
        )

    def _compare_fingerprints(self) -> None:
        """Refuses a repeat whose objects, data or files have changed. A resume counts that as changed code."""
        past = self._books.past
        changes = self._fingerprint.take(self.config, self.data, past.record.fingerprint)
        if changes and self._is_repeat():
            raise refusal_of_run(self.folder.path, changes, past.record.has_ended)
        if past.has_state and (lasting := self._fingerprint.outlasting_a_checkpoint(changes)):
            log.warning("Changed since this run was trained: %s.", listed(lasting))
            self._changed_code += lasting
        self._fingerprint.inherit(past.record.fingerprint, past.has_state)
        if self._only_compares:
            raise _Compared

    # With the trainer

    def _train(self, build: Builder) -> Outcome:
        with self.built(build) as trainer:
            progress = trainer.progress
            self._watchdog.minutes = trainer.parallel.timeout_minutes or self._watchdog.minutes
            self._watchdog.step = lambda: progress.step + (not progress.validation_due)
            try:
                self._prepare(trainer)
                with chdir(self.folder.path) if self._books.trains_in_folder else nullcontext():
                    result = self._fit(trainer)
            except FolderLost:
                result = FitResult(self._rescue(trainer))
            finally:
                was_saved = trainer.checkpointer.last_saved or self.has_state
                if not (self.owns_process or self.processes.count > 1 or was_saved):
                    trainer.frozen.put_back_changed()  # `fit` puts back the rest of its caller's model.
        self.processes.on_main(lambda: self._finish(trainer, result))
        return result.outcome

    def _prepare(self, trainer: Trainer) -> None:
        """Loads the latest checkpoint, makes the last checks, and only then begins to write to the folder."""
        if self._changed_code:
            trainer.probe.distrust_saved_findings()
        lifecycle.prepare(trainer)
        if (until := self.config.get("until")) is not None and until < trainer.progress.step:
            raise UsageError(
                f"until={until}, but the run is at step {trainer.progress.step} already. "
                f"To go back, start a new run with branch={shlex.quote(f'{self.folder.path}@{until}')}."
            )
        withdrawn = self._check_best(trainer) if self._changed_code and self.has_state else None
        self.signals.defer()  # From here on a signal waits for the loop, so it cannot cut a write short.
        self.processes.on_main(lambda: self._begin(trainer, withdrawn))
        self._begun = True

    def _check_best(self, trainer: Trainer) -> Best | None:
        """Scores the best checkpoint with the changed code. Returns the old best if its score no longer holds."""
        best, rescored = trainer.checkpointer.best, rescore(trainer)
        if rescored:
            self.processes.on_main(lambda: checksums.write_json(self.folder.rescored, rescored))
        trainer.checkpointer.load_latest()  # `rescore` has left other weights in the model.
        return best if rescored else None

    def _begin(self, trainer: Trainer, withdrawn: Best | None) -> None:
        """Records this start, opens train.log, and introduces the run."""
        self._books.begin(trainer, self._changes, self._moves, bool(self._changed_code), withdrawn)
        self._log.begin(self.folder.log)
        log.info("Run folder: %s", self.folder.path)
        log.info("%s", _introduction(trainer))
        if variables := variables_in(self._books.config):
            log.info("No secret is stored. A resume and the tools read them from: %s", ", ".join(variables))
        record, step = self._books.past.record, trainer.progress.step
        changes = describe(self._changes | self._moves, limit=100)
        if record.branch and not record.has_begun:
            log.info("Branching from %s at step %d. %s", record.branch.parent, step, changes)
        elif record.provenance:
            log.info("Resuming from step %d. %s", step, changes)

    def _fit(self, trainer: Trainer) -> FitResult:
        """Trains to the end or to `until`. A branch pauses sooner if its parent's config changed before that."""
        fit = partial(
            lifecycle.fit,
            trainer,
            clock_start=self.invocation.called_at,
            before_saving=self._books.catch_up,
            at_pause=partial(self._at_pause, trainer),
        )
        until, change = self.config.get("until"), self._parents_change
        if not change or (until is not None and (until, True) <= (change.step, change.validated)):
            return fit(until)
        result = fit(change.step, change.validated)
        self._is_change_due = result.outcome.exit_code == 0 and trainer.progress.step == change.step
        return result

    def _at_pause(self, trainer: Trainer) -> None:
        """Does nothing here. A sweep's job overrides it to score the run, once `until` is reached and saved."""

    def _rescue(self, trainer: Trainer) -> Outcome:
        """Saves the state in a new folder, after the run's own was moved or deleted."""
        folder, lost = self.folder, self.folder.path
        if (path := self.processes.on_main(lambda: self._books.rebuild(trainer))) != folder.path:
            folder.point_at(path)
        self.processes.on_main(lambda: self._log.begin(folder.log))
        folder.pin()
        trainer.metrics_log.rescue()
        if trainer.frozen.is_in_use:  # Earlier states may need files that went with the folder.
            trainer.recorder.ring.states.clear()
        trainer.checkpointer.overwrite_folder()
        reason = (
            f"{lost} was moved or deleted in mid-run. The state and the metrics are saved in {path}, "
            "but no earlier checkpoint"
        )
        return Outcome("failed", reason)

    # The end

    def _finish(self, trainer: Trainer, result: FitResult) -> None:
        """Records how the run has ended, and logs its best score and how to continue it."""
        self._books.end(trainer, result)
        outcome, step, best = result.outcome, trainer.progress.step, best_of(trainer)
        if self._is_change_due:
            log.info("The parent's config changed at step %d, and the branch follows.", step)
            return
        if trainer.task.wants_arrays:
            keep_mistakes(trainer, self.folder)
        summary = f" Best {best['metric']}: {best['value']:.5g} at step {best['step']}." if best else ""
        log.info("The run has %s.%s", _in_words(outcome), summary)
        if outcome.status == "diverged" and (rate := trainer.progress.lr):
            advice = (
                ""
                if deleted_folder("report")
                else f" For what to try: steadytrain report {shlex.quote(str(self.folder.path))}"
            )
            log.info("Its last update had a learning rate of %.3g.%s", rate, advice)
        if outcome.status in FINISHED:
            _compare_with_baseline(trainer, result.test.metrics)
        if outcome.status in ("interrupted", "paused", "failed"):
            log.info("Saved at step %d. To continue:\n  %s", step, self._resume_command())

    def _resume_command(self) -> str:
        saved, words = self._books.config, [f"resume={self.folder.path}"]
        words += ["trust=true"] if first_untrusted(saved, self.folder.path) else []
        words += ["saved_code=true"] if self.config.get("saved_code") else []
        if self.owns_process:
            return f"{self.invocation.program} {shlex.join(words)}"
        arguments = [*map(repr, words), *(["THE SAME OBJECTS"] if live.descriptions(saved) else [])]
        return f"{self.invocation.program}({', '.join(arguments)})"

    def _record_hang(self, reason: str) -> None:
        """Notes that a process hangs. This runs in the watchdog's thread, and perhaps not in the main process."""
        if self._begun:
            self._log.begin(self.folder.log)
            with suppress(WriteError):
                self.folder.update(status="failed", reason=reason)
        log.error("%s. The checkpoints are intact.", reason)

    def _fail(self, error: Exception) -> Outcome:
        """Reports an error, records it in the folder if this job may write there, and returns the failed outcome."""
        outcome = Outcome("failed", redacted(describe_error(error)))
        if self.owns_process:
            report_error(error, self.invocation.full_error, is_first_to_say)
        if self.folder.is_lost():  # Whatever is at its path now is not this run.
            return outcome
        if self.processes.is_main and (self._begun or (self._created and not self._branched)):
            with suppress(WriteError, LimitError, DamagedError):
                if not (self._begun and self.folder.config.exists()):
                    self._books.write_config()
                self.folder.update(status="failed", reason=outcome.reason)
                if self._begun:
                    self._books.note_moved()
            self._log.begin(self.folder.log)
            log.error("The run has failed.", exc_info=error, extra={"file_only": True})
        if self._begun and (steps := step_folders(self.folder.checkpoints)):
            log.info(
                "The checkpoints are intact, up to step %d. To continue:\n  %s",
                max(steps),
                self._resume_command(),
            )
        return outcome


def _introduction(trainer: Trainer) -> str:
    model, processes, main = trainer.model, trainer.processes.count, trainer.optimizers["main"]
    parameters = sum(weight.numel() for weight in model.parameters())
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    share = f", of which {trained:,} train," if trained < parameters else ""
    place = trainer.parallel.device.type + (f" x {processes}" if processes > 1 else "")
    steps = f"{trainer.total_steps:,}" if trainer.total_steps else "an unknown number of"
    return (
        f"{type(model).__name__} with {parameters:,} parameters{share} on {place}; "
        f"{type(main.optimizer).__name__}; the scheduler moves by {main.scheduler.interval}; {steps} steps."
    )


def _compare_with_baseline(trainer: Trainer, test_metrics: dict[str, float]) -> None:
    """Logs the best validation and test scores beside those of the data's trivial baseline."""
    best = trainer.checkpoints.ranked()[:1]
    for split, scores in ("valid", best[0].metrics if best else {}), ("test", test_metrics):
        if scores and split in trainer.data.splits and (baseline := trainer.data.baseline(split)):
            for name, trivial in baseline.scores.items():
                if (tag := f"{prefix_of(split)}/{name}") in scores:
                    log.info("%s is %.5g, where %s gives %.5g.", tag, scores[tag], baseline.name, trivial)


def _in_words(outcome: Outcome) -> str:
    been = "been " if outcome.status in ("interrupted", "paused") else ""
    return been + outcome.status + (f" ({outcome.reason})" if outcome.reason else "")
