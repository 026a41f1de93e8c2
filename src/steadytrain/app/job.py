"""One run, from claiming its folder to recording how it ended."""

import copy
import logging
import shlex
import tempfile
from collections.abc import Callable, Collection
from contextlib import chdir, nullcontext, suppress
from pathlib import Path
from typing import Any

from steadytrain.app import branching, live, planned
from steadytrain.app.assembly import Assembly, Trial
from steadytrain.app.checking import check_config
from steadytrain.app.chronicle import Chronicle, standing
from steadytrain.app.components import Config
from steadytrain.app.console import LogFile, log_file, report_error
from steadytrain.app.continuing import Changes, Past, compare, read_past
from steadytrain.app.dependencies import (
    fingerprint_of_data,
    fingerprint_of_files,
    fingerprint_of_objects,
    listed,
    refusal_of_run,
)
from steadytrain.app.implied import fill_in
from steadytrain.app.invocation import Invocation
from steadytrain.app.keeping_code import edited_files, name_changes
from steadytrain.app.paths import make_paths_absolute, refuse_folder_in_data
from steadytrain.app.saved_code import code_in_use
from steadytrain.app.saved_config import describe
from steadytrain.app.secrets import Secrets, variables_in
from steadytrain.app.trust import check_trusted, first_untrusted
from steadytrain.contracts import Data
from steadytrain.engine import Outcome, Trainer
from steadytrain.engine.replay import replay, starting_state
from steadytrain.engine.requests import InterruptedAtStart
from steadytrain.engine.rescoring import rescore
from steadytrain.engine.tags import prefix_of
from steadytrain.engine.watchdog import Watchdog
from steadytrain.errors import DamagedError, UsageError, WriteError, describe_error
from steadytrain.limits import LimitError
from steadytrain.processes import Processes, is_first_to_say
from steadytrain.redaction import redacted
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.folder import ENDED, FINISHED, FolderLost, refuse_url, step_folders
from steadytrain.state.fingerprint import OF_FILE, OF_FIRST_VALUES, Fingerprint, differences

log = logging.getLogger(__name__)


class _Compared(Exception):
    """Leaves src/train.py once it has built the data of a run that has nothing left to do."""


class Job(Assembly):
    """What src/train.py needs besides the config. Nothing in the folder changes until the checks have passed."""

    def __init__(
        self,
        config: Config,
        path: Path,
        processes: Processes,
        invocation: Invocation | None = None,
        secrets: Secrets | None = None,
    ) -> None:
        refuse_url(config.get("init_from") or "")
        make_paths_absolute(config)
        self.invocation = invocation or Invocation()
        super().__init__(config, RunFolder(path), processes, self.invocation.called_at is None)
        self._trust = bool(config.get("trust"))
        self._changes: Changes = {}
        self._moves: Changes = {}
        self._changed_code: list[str] = []
        self._next_change: planned.Change | None = None  # of a branch's parent
        self._secrets = secrets or Secrets()
        self._watchdog = Watchdog(processes, self._record_hang)
        self._only_compares = self._created = self._branched = self._begun = self._is_change_due = False
        self._log = LogFile()

    def execute(self, train: Callable[[Any], Outcome], own_keys: Collection[str] = ()) -> Outcome:
        """Raises `UsageError` only if nothing was started or changed; in a caller's process, every error."""
        if absent := live.descriptions(self.config):
            raise live.not_given(absent, "fit")
        check_config(self.config, own_keys)
        if self.config.get("saved_code") and not code_in_use():
            raise UsageError("saved_code=true works only on the command line, with resume or branch.")
        self._chronicle = Chronicle(self, self._secrets, train)
        with log_file() as self._log, self.signals, self._watchdog:
            try:
                return self._replay(train) if self.config.get("replay") else self._train(train)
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

    def _replay(self, train: Callable[[Any], Outcome]) -> Outcome:
        fill_in(self.config, copy.deepcopy(self.config), ())
        name_changes(self.folder, train=train)
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(self.config, Path(scratch), self.processes)
            incident = Path(self.config["replay"]).expanduser()
            trial.past, trial.has_state = self.folder, starting_state(incident) is not None
            diagnosis = trial.use(train, lambda trainer: replay(trainer, incident))
        self.processes.on_main(lambda: print(diagnosis))
        return Outcome("completed")

    # Before the trainer is built

    def _train(self, train: Callable[[Any], Outcome]) -> Outcome:
        self.processes.on_main(self._claim)
        self.folder.pin()
        if self.config.get("branch"):
            self._branched = self.processes.on_main(lambda: not self.folder.config.exists())
            branching.make_branch(self, self._chronicle.config, train, self.invocation.overridden)
        outcome = self._train_from_past(train)
        while self._is_change_due:
            self.config |= {"resume": str(self.folder.path), "branch": None}
            self.signals.deferring = self._is_change_due = False
            outcome = self._train_from_past(train)
        return outcome

    def _claim(self) -> None:
        folder, created = self.folder, not self.folder.path.exists()
        if not folder.holds_run():
            refuse_folder_in_data(self.config, folder.path)
        folder.claim(self._trust)
        self._created = created

    def _train_from_past(self, train: Callable[[Any], Outcome]) -> Outcome:
        folder, resuming = self.folder, bool(self.config.get("resume"))
        self._chronicle.past = past = self.processes.on_main(lambda: read_past(folder, resuming))
        record, self.has_state = past.record, past.has_state
        self.past = folder if past.record or past.has_state else None
        self._settle_config(past)
        self.processes.on_main(folder.warn_of_losses)
        if self._is_repeat(past) and (edited := self.processes.on_main(lambda: edited_files(folder, train))):
            raise refusal_of_run(folder.path, edited, record.get("status") in ENDED)
        if "provenance" in record and not self._is_repeat(past):
            self._changed_code = self.processes.on_main(
                lambda: name_changes(folder, "For the code that it kept, add saved_code=true.", train)
            )
        is_mended = resuming and self._changed_code and record.get("status") == "diverged"
        if (outcome := self._outcome_without_work(record)) and not (
            self._changes or self._moves or is_mended
        ):
            if self._is_repeat(past):
                self._only_compares = True
                with suppress(_Compared):
                    train(self)
            log.info("%s has already %s; nothing to do.", folder.path, _told(outcome))
            return outcome
        revisions = [entry["changes"] for entry in record.get("resumes", ())]
        self.revision = sum(map(bool, [*revisions, self._changes]))
        return train(self)

    def _is_repeat(self, past: Past) -> bool:
        """Returns whether the command finds its own run with something to lose, and does not ask to change it.

        A run that has failed is waiting to be mended, so any command that finds it resumes it.
        """
        record, status = past.record, past.record.get("status")
        has_begun = branching.has_begun(record) if "branch" in record else "provenance" in record
        is_at_stake = status in ENDED or (past.has_state and status != "failed")
        return has_begun and is_at_stake and not self.config.get("resume")

    def _compare_fingerprints(self, data: Data) -> None:
        past, given = self._chronicle.past, self.first_values
        self.fingerprint = self.processes.on_main(
            lambda: (
                fingerprint_of_objects(self.config)
                | fingerprint_of_data(self.config, data)
                | fingerprint_of_files(self.config)
            )
        )
        before = past.record.get("fingerprint", self.fingerprint)
        # Each process may have seeded its model in its own way, and all start from the first one's.
        first_values = self.processes.on_main(lambda: given.constants | given.seeded)
        if changes := differences(before, self.fingerprint | first_values):
            if self._is_repeat(past):
                raise refusal_of_run(self.folder.path, changes, past.record.get("status") in ENDED)
            # A checkpoint replaces the weights that the run began with.
            changes = [
                one for one in changes if not one.startswith((f"{OF_FILE}init_from=", OF_FIRST_VALUES))
            ]
            if past.has_state and changes:
                log.warning("Changed since this run was trained: %s.", listed(changes))
                self._changed_code += changes
        given.note_used()
        if self._only_compares:
            raise _Compared
        self._inherit_fingerprint(before)

    def _inherit_fingerprint(self, before: Fingerprint) -> None:
        """Keeps what only earlier starts could know: which entries training moves, and how the model began."""
        self.fingerprint |= {
            name: None for name, one in before.items() if one is None and " samples " not in name
        }
        began_with = {name: one for name, one in before.items() if name.startswith(OF_FIRST_VALUES)}
        self.fingerprint |= began_with if self._chronicle.past.has_state else self.first_values.seeded

    def _outcome_without_work(self, record: dict[str, Any]) -> Outcome | None:
        return Outcome(record["status"], record["reason"]) if record.get("status") in ENDED else None

    def _settle_config(self, past: Past) -> None:
        expected: Collection[str] | None
        expected, self._next_change = planned.follow(self.config, self.folder)
        if expected:
            check_trusted(
                self._chronicle.config, self.folder.planned, self.folder.path, self._trust, "trust=true"
            )
        fill_in(self.config, past.config, self.invocation.overridden)
        if self.config.get("branch") and not branching.has_begun(past.record):
            expected = None  # all its overrides are changes to the parent's config
        self._changes, self._moves = self.processes.on_main(
            lambda: compare(
                past, self._chronicle.config, live.described(self.config), self.folder.path, expected
            )
        )

    # With the trainer

    def run(self, trainer: Trainer) -> Outcome:
        self._watchdog.minutes = trainer.parallel.timeout_minutes or self._watchdog.minutes
        self._watchdog.step = lambda: trainer.progress.step + (not trainer.progress.validation_due)
        try:
            self._check_built(trainer)
            with self._computing(trainer):
                outcome = self._prepare_and_fit(trainer)
        except FolderLost:
            outcome = self._rescue(trainer)
        finally:
            if not (self.owns_process or self.processes.count > 1 or trainer.last_saved or self.has_state):
                trainer.frozen.put_back_changed()  # `fit` puts back the rest of a model that was never saved
            self._release(trainer)
        self.processes.on_main(lambda: self._finish(trainer, outcome))
        return outcome

    def _prepare_and_fit(self, trainer: Trainer) -> Outcome:
        trainer.probe.is_distrusted = bool(self._changed_code)
        trainer.prepare()
        if (until := self.config.get("until")) is not None and until < trainer.progress.step:
            raise UsageError(
                f"until={until}, but the run is at step {trainer.progress.step} already. "
                f"To go back, start a new run with branch={shlex.quote(f'{self.folder.path}@{until}')}."
            )
        withdrawn = self._check_best(trainer) if self._changed_code and self.has_state else None
        self.signals.deferring = True
        self.processes.on_main(lambda: self._begin(trainer, withdrawn))
        self._begun, trainer.before_saving = True, self._chronicle.catch_up
        with chdir(self.folder.path) if self._chronicle.trains_in_folder(self.invocation) else nullcontext():
            return self._fit(trainer, until)

    def _fit(self, trainer: Trainer, until: int | None) -> Outcome:
        change = self._next_change
        if not change or (until is not None and (until, True) <= (change.step, change.validated)):
            return trainer.fit(self.invocation.called_at, until)
        outcome = trainer.fit(self.invocation.called_at, change.step, change.validated)
        self._is_change_due = outcome.exit_code == 0 and trainer.progress.step == change.step
        return outcome

    def _check_best(self, trainer: Trainer) -> Any:
        """Returns the best so far, if the changed code has withdrawn it."""
        best, rescored = trainer.best, rescore(trainer)
        if rescored:
            self.processes.on_main(lambda: checksums.write_json(self.folder.rescored, rescored))
        trainer.load(trainer.checkpoints.load_latest() or {})
        return best if rescored else None

    def _begin(self, trainer: Trainer, withdrawn: Any) -> None:
        self._chronicle.begin(
            trainer, self.invocation, self._changes, self._moves, bool(self._changed_code), withdrawn
        )
        self._log.begin(self.folder.log)
        log.info("Run folder: %s", self.folder.path)
        log.info("%s", _introduction(trainer))
        if variables := variables_in(self._chronicle.config):
            log.info("No secret is stored. A resume and the tools read them from: %s", ", ".join(variables))
        record, step = self._chronicle.past.record, trainer.progress.step
        changes = describe(self._changes | self._moves, limit=100)
        if "branch" in record and not branching.has_begun(record):
            log.info("Branching from %s at step %d. %s", record["branch"]["parent"], step, changes)
        elif "provenance" in record:
            log.info("Resuming from step %d. %s", step, changes)

    def _rescue(self, trainer: Trainer) -> Outcome:
        folder, lost = self.folder, self.folder.path
        if (path := self.processes.on_main(lambda: self._chronicle.rebuild(trainer))) != folder.path:
            folder.point_at(path)
        self.processes.on_main(lambda: self._log.begin(folder.log))
        folder.pin()
        trainer.metrics_log.rescue()
        if trainer.frozen.is_in_use:  # older states may need files that went with the folder
            trainer.recorder.ring.states.clear()
        trainer.overwrite_folder()
        reason = (
            f"{lost} was moved or deleted in mid-run. The state and the metrics are saved in {path}, "
            "but no earlier checkpoint"
        )
        return Outcome("failed", reason)

    # The end

    def _finish(self, trainer: Trainer, outcome: Outcome) -> None:
        self._chronicle.end(trainer, outcome)
        if self._is_change_due:
            log.info("The parent's config changed at step %d, and the branch follows.", trainer.progress.step)
            return
        best = standing(trainer)["best"]
        summary = f" Best {best['metric']}: {best['value']:.5g} at step {best['step']}." if best else ""
        log.info("The run has %s.%s", _told(outcome), summary)
        if outcome.status in FINISHED:
            _compare_with_baseline(trainer)
        if outcome.status in ("interrupted", "paused", "failed"):
            log.info("Saved at step %d. To continue:\n  %s", trainer.progress.step, self._resume_command())

    def _resume_command(self) -> str:
        saved, words = self._chronicle.config, [f"resume={self.folder.path}"]
        words += ["trust=true"] if first_untrusted(saved, self.folder.path) else []
        words += ["saved_code=true"] if self.config.get("saved_code") else []
        if self.owns_process:
            return f"{self.invocation.program} {shlex.join(words)}"
        arguments = [*map(repr, words), *(["THE SAME OBJECTS"] if live.descriptions(saved) else [])]
        return f"{self.invocation.program}({', '.join(arguments)})"

    def _record_hang(self, reason: str) -> None:
        """In the watchdog's thread, and perhaps not in the main process."""
        if self._begun:
            self._log.begin(self.folder.log)
            with suppress(WriteError):
                self.folder.update(status="failed", reason=reason)
        log.error("%s. The checkpoints are intact.", reason)

    def _fail(self, error: Exception) -> Outcome:
        outcome = Outcome("failed", redacted(describe_error(error)))
        if self.owns_process:
            report_error(error, self.invocation.full_error, is_first_to_say)
        if self.folder.is_lost():  # whatever is at its path now is not this run
            return outcome
        if self.processes.is_main and (self._begun or (self._created and not self._branched)):
            with suppress(WriteError, LimitError, DamagedError):
                if not (self._begun and self.folder.config.exists()):
                    self._chronicle.write_config()
                self.folder.update(status="failed", reason=outcome.reason)
                if self._begun:
                    self._chronicle.note_moved()
            self._log.begin(self.folder.log)
            log.error("The run has failed.", exc_info=error, extra={"file_only": True})
        if self._begun and step_folders(self.folder.checkpoints):
            step = max(step_folders(self.folder.checkpoints))
            log.info(
                "The checkpoints are intact, up to step %d. To continue:\n  %s", step, self._resume_command()
            )
        return outcome


def _introduction(trainer: Trainer) -> str:
    model, processes = trainer.parallel.model, trainer.parallel.processes.count
    parameters = sum(one.numel() for one in model.parameters())
    trained = sum(one.numel() for one in model.parameters() if one.requires_grad)
    share = f", of which {trained:,} train," if trained < parameters else ""
    place = trainer.parallel.device.type + (f" x {processes}" if processes > 1 else "")
    steps = f"{trainer.total_steps:,}" if trainer.total_steps else "an unknown number of"
    return (
        f"{type(model).__name__} with {parameters:,} parameters{share} on {place}; "
        f"{type(trainer.optimizer).__name__}; the scheduler moves by {trainer.scheduler.interval}; {steps} steps."
    )


def _compare_with_baseline(trainer: Trainer) -> None:
    best = trainer.checkpoints.ranked()[:1]
    for split, scores in ("valid", best[0].metrics if best else {}), ("test", trainer.test_metrics):
        if scores and split in trainer.data.splits and (baseline := trainer.data.baseline(split)):
            for name, trivial in baseline.scores.items():
                if (tag := f"{prefix_of(split)}/{name}") in scores:
                    log.info("%s is %.5g, where %s gives %.5g.", tag, scores[tag], baseline.name, trivial)


def _told(outcome: Outcome) -> str:
    been = "been " if outcome.status in ("interrupted", "paused") else ""
    return been + outcome.status + (f" ({outcome.reason})" if outcome.reason else "")
