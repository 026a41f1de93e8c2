"""One run, from claiming its folder to recording how it ended."""

import copy
import logging
import os
import shlex
import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from torch import nn

from steadytrain.app import live
from steadytrain.app.checking import check_config
from steadytrain.app.components import PLAIN, Config
from steadytrain.app.console import LogFile, log_file, report_error
from steadytrain.app.continuing import Changes, Past, compare, read_past
from steadytrain.app.cuts import settle_splits
from steadytrain.app.implied import fill_in
from steadytrain.app.initial_weights import find_origin, load_initial
from steadytrain.app.invocation import Invocation
from steadytrain.app.lazy import lazy_names, materialise
from steadytrain.app.origins import Origins
from steadytrain.app.paths import make_paths_absolute
from steadytrain.app.pretrained import offered_source
from steadytrain.app.provenance import provenance
from steadytrain.app.saved_config import describe
from steadytrain.app.trust import code_settings, first_untrusted
from steadytrain.contracts import Data
from steadytrain.engine import Outcome, Trainer
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.replay import replay
from steadytrain.engine.requests import InterruptedAtStart, Signals
from steadytrain.engine.watchdog import Watchdog
from steadytrain.errors import UsageError, WriteError, describe_error
from steadytrain.files import write_text
from steadytrain.limits import LimitError, check_yaml
from steadytrain.processes import Processes
from steadytrain.redaction import redacted, redacted_values
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import FolderLost, refuse_url, step_folders

log = logging.getLogger(__name__)

_ENDED = ("completed", "stopped", "diverged")


class Job:
    """What src/train.py needs besides the config. Nothing in the folder changes until the checks have passed."""

    def __init__(
        self,
        config: Config,
        path: Path,
        processes: Processes,
        invocation: Invocation | None = None,
        origins: Origins | None = None,
    ) -> None:
        refuse_url(config.get("init_from") or "")
        make_paths_absolute(config)
        self.folder, self.processes = RunFolder(path), processes
        self.config = {**config, "run_dir": str(self.folder.path)}
        self.invocation = invocation or Invocation()
        self.owns_process = self.invocation.called_at is None
        self.signals = Signals(may_exit=self.owns_process)
        self.revision = 0
        self._saved_in = self.folder
        self._record: dict[str, Any] = {}
        self._record_at_start: dict[str, Any] = {}
        self._changes: Changes = {}
        self._moves: Changes = {}
        self._origins = origins or Origins()
        self._watchdog = Watchdog(processes, self._record_hang)
        self._has_state = self._created = self._begun = False
        self._log = LogFile()

    # Called by src/train.py

    @cached_property
    def pretrained(self) -> dict[str, Any]:
        """What to offer the data and the model: for model=hf, where it comes from."""
        return offered_source(self.config, self._saved_in.data if self._has_state else None)

    def prepare_data(self, data: Data) -> None:
        if not isinstance(data, Data):
            raise UsageError(
                "data._target_ must be a steadytrain.contracts.Data. For a torch Dataset, use data=dataset."
            )
        settle_splits(data, self.config)
        self._data = data
        source = self._saved_in if self._has_state else (origin := find_origin(self.config)) and origin.run
        data.prepare(source.data if source else None)
        found = redacted_values(data.checksums())  # a checksum may be made from an address
        saved = redacted_values(self._record.get("provenance", {}).get("data_checksums", found))
        if changed := sorted(name for name in {*saved, *found} if saved.get(name) != found.get(name)):
            where = f" in {path}" if (path := self.config["data"].get("path")) else ""
            raise UsageError(
                f"The data has changed since this run began: {', '.join(changed)}{where}.\n"
                "Put the original back, or start a new run from these weights with init_from=RUN."
            )

    def initialise(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"model._target_ must give a torch.nn.Module, not {type(model).__name__}.")
        if lazy_names(model):
            materialise(model, self._data, self.config)
        if not self._has_state and (origin := find_origin(self.config)):
            load_initial(model, origin, self.config.get("init_skip"))

    def run(self, trainer: Trainer) -> Outcome:
        self._watchdog.minutes = trainer.parallel.timeout_minutes or self._watchdog.minutes
        self._watchdog.step = lambda: trainer.progress.step + (not trainer.progress.validation_due)
        try:
            self._check_built(trainer)
            if self.config.get("replay"):
                diagnosis = replay(trainer, Path(self.config["replay"]))
                self.processes.on_main(lambda: print(diagnosis))
                return Outcome("completed")
            trainer.prepare()
            self.signals.deferring = True
            self.processes.on_main(lambda: self._begin(trainer))
            self._begun = True
            outcome = trainer.fit(self.invocation.called_at)
        except FolderLost:
            outcome = self._rescue(trainer)
        finally:
            if not (self.owns_process or self.processes.count > 1 or trainer.last_saved or self._has_state):
                trainer.frozen.put_back_changed()  # `fit` puts back the rest of a model that was never saved
            trainer.close()
            # They may be a caller's objects. The model keeps the values that belong to its weights.
            apply_attributes(trainer.bindings.undriven, task=trainer.parallel.task, update=trainer.update)
        self.processes.on_main(lambda: self._finish(trainer, outcome))
        return outcome

    def _check_built(self, trainer: Trainer) -> None:
        """A fork's src/train.py may be older than its config."""
        unbuilt = ["update", "optimizers", "param_groups"] if trainer.update is None else []
        unbuilt += ["logger"] if trainer.loggers is None else []
        if asked := [key for key in unbuilt if self.config.get(key) not in (None, {}, PLAIN)]:
            raise UsageError(f"{asked[0]} would have no effect: src/train.py does not build it.")

    # The life of the job

    def execute(self, train: Callable[["Job"], Outcome], own_keys: Collection[str] = ()) -> Outcome:
        """Raises `UsageError` only if nothing was started or changed; in a caller's process, every error."""
        if absent := live.descriptions(self.config):
            raise live.not_given(absent, "fit")
        check_config(self.config, own_keys)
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
                unused = not (self._begun or self.folder.config.exists() or self.folder.holds_results())
                if self._created and unused and not self.folder.is_lost():
                    shutil.rmtree(self.folder.path, ignore_errors=True)
                self.folder.lock.release()

    def _replay(self, train: Callable[["Job"], Outcome]) -> Outcome:
        self._record, self._has_state = self.folder.record(), True
        fill_in(self.config, copy.deepcopy(self.config), ())
        with tempfile.TemporaryDirectory() as scratch:
            self.folder = RunFolder(scratch)
            return train(self)

    def _train(self, train: Callable[["Job"], Outcome]) -> Outcome:
        past = self.processes.on_main(self._claim)
        self._record, self._has_state = past.record, past.has_state
        self.folder.pin()
        self._origins.keep_former(self.config, past.config)
        fill_in(self.config, past.config, self.invocation.overridden)
        self._changes, self._moves = self.processes.on_main(
            lambda: compare(past, self._config_to_save(), live.described(self.config), self.folder.path)
        )
        if self._record.get("status") in _ENDED and not (self._changes or self._moves):
            outcome = Outcome(self._record["status"], self._record["reason"])
            log.info("%s has already %s; nothing to do.", self.folder.path, _told(outcome))
            return outcome
        self.revision = sum(bool(entry["changes"]) for entry in self._record.get("resumes", ())) + bool(
            self._changes
        )
        return train(self)

    def _claim(self) -> Past:
        folder, created = self.folder, not self.folder.path.exists()
        if folder.path.is_file() or (folder.path / ".jobs").exists():
            raise UsageError(f"run_dir: {folder.path} is a file or a sweep's folder. Choose another.")
        folder.check_links(bool(self.config.get("trust")))
        if not folder.lock.acquire():
            raise UsageError(f"Another process is using {folder.path}. Stop it, or choose another run_dir.")
        self._created = created
        return read_past(folder, bool(self.config.get("resume")))

    def _begin(self, trainer: Trainer) -> None:
        step = trainer.progress.step
        here = provenance(self.invocation.command, self.processes.count, trainer.parallel.device)
        resumes = self._record.get("resumes", [])
        fields: dict[str, Any]
        if not self._has_state or not self.folder.data.exists():
            self._save_data(trainer)
        if "provenance" in self._record:
            before = (resumes or [self._record["provenance"]])[-1]
            if differing := [key for key in ("versions", "device", "threads") if before[key] != here[key]]:
                log.warning(
                    "Not the same %s as before, so this resume may not be bit-exact.", " and ".join(differing)
                )
            moved = {"moved": self._moves} if self._moves else {}
            fields = {"resumes": [*resumes, {"step": step, "changes": self._changes, **moved, **here}]}
        else:
            self._write_config()
            checksums = redacted_values(trainer.data.checksums())
            if source := self.pretrained.get("pretrained"):
                here["pretrained"] = {key: source.facts[key] for key in ("name", "revision")}
            fields = {"provenance": {**here, "data_checksums": checksums}, "resumes": []}
        if not self.owns_process:
            fields["undriven"] = trainer.bindings.undriven
        self.folder.update(status="running", reason=None, **_standing(trainer), **fields)
        self._record_at_start = self.folder.record()
        if "provenance" in self._record:
            self._write_config()
        self._log.begin(self.folder.log)
        parameters = sum(one.numel() for one in trainer.parallel.model.parameters())
        trained = sum(one.numel() for one in trainer.parallel.model.parameters() if one.requires_grad)
        log.info("Run folder: %s", self.folder.path)
        log.info(
            "%s with %s parameters%s on %s; %s; the scheduler moves by %s; %s steps.",
            type(trainer.parallel.model).__name__,
            f"{parameters:,}",
            f", of which {trained:,} train," if trained < parameters else "",
            trainer.parallel.device.type + (f" x {self.processes.count}" if self.processes.count > 1 else ""),
            type(trainer.optimizer).__name__,
            trainer.scheduler.interval,
            f"{trainer.total_steps:,}" if trainer.total_steps else "an unknown number of",
        )
        if "provenance" in self._record:
            log.info("Resuming from step %d. %s", step, describe(self._changes | self._moves, limit=100))

    def _save_data(self, trainer: Trainer) -> None:
        for part in (trainer.data, *self.pretrained.values()):
            part.save(self.folder.data)

    def _rescue(self, trainer: Trainer) -> Outcome:
        """Makes the folder anew from memory; beside its path, if another run has taken that."""
        folder, lost = self.folder, self.folder.path

        def rebuild() -> Path:
            folder.lock.release()
            if folder.config.exists() or not folder.lock.acquire():
                folder.point_at(f"{lost}_rescued_{os.urandom(3).hex()}")
                folder.lock.acquire()
            self.config["run_dir"] = str(folder.path)
            self._save_data(trainer)
            self._write_config()
            folder.update(**{**self._record_at_start, "checkpoints": []})
            self._log.begin(folder.log)
            return folder.path

        if (path := self.processes.on_main(rebuild)) != folder.path:
            folder.point_at(path)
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

    def _config_to_save(self) -> Config:
        return self._origins.secrets.hidden_in(live.described(self.config))

    def _write_config(self) -> None:
        saved = {**self._config_to_save(), "resume": None, "trust": False}
        text = OmegaConf.to_yaml(saved)
        check_yaml(text, "The config")  # or it could not be read again
        for path in (self.folder.config, self.folder.config_in_force):
            write_text(path, text)
        # Trusting a stranger's run once does not make it one's own.
        if not (self.config.get("trust") and self._record):
            self.folder.owner.claim(code_settings(saved))

    def _finish(self, trainer: Trainer, outcome: Outcome) -> None:
        standing = _standing(trainer)
        if not self.folder.config.exists():
            log.warning("%s was moved or deleted in mid-run, and is written again.", self.folder.config)
            self._write_config()
        self.folder.update(
            status=outcome.status, reason=outcome.reason and redacted(outcome.reason), **standing
        )
        best = standing["best"]
        summary = f" Best {best['metric']}: {best['value']:.5g} at step {best['step']}." if best else ""
        log.info("The run has %s.%s", _told(outcome), summary)
        if outcome.status in ("interrupted", "failed"):
            log.info("Saved at step %d. To continue:\n  %s", standing["step"], self._resume_command())

    def _resume_command(self) -> str:
        saved, words = self._config_to_save(), [f"resume={self.folder.path}"]
        words += ["trust=true"] if first_untrusted(saved, self.folder.path) else []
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
            report_error(error, self.invocation.full_error)
        if self.processes.is_main and (self._begun or self._created):
            with suppress(WriteError, LimitError):
                if not (self._begun and self.folder.config.exists()):
                    self._write_config()
                self.folder.update(status="failed", reason=outcome.reason)
            self._log.begin(self.folder.log)
            log.error("The run has failed.", exc_info=error, extra={"file_only": True})
        if self._begun and step_folders(self.folder.checkpoints):
            step = max(step_folders(self.folder.checkpoints))
            log.info(
                "The checkpoints are intact, up to step %d. To continue:\n  %s", step, self._resume_command()
            )
        return outcome


def _standing(trainer: Trainer) -> dict[str, Any]:
    progress = trainer.progress
    return {
        "step": progress.step,
        "epoch": progress.latest_epoch,
        "best": trainer.best or trainer.checkpoints.best_record(),
        "metrics": trainer.final_metrics,
    }


def _told(outcome: Outcome) -> str:
    been = "been " if outcome.status == "interrupted" else ""
    return been + outcome.status + (f" ({outcome.reason})" if outcome.reason else "")
