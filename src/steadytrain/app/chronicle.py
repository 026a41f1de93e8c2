"""What a job writes about its run: the config, the code, and run.json's account of each start and each end."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steadytrain.app import live
from steadytrain.app.assembly import Assembly
from steadytrain.app.components import Config
from steadytrain.app.continuing import Changes, Past
from steadytrain.app.dependencies import fingerprint_of_files, fingerprint_of_objects
from steadytrain.app.invocation import Invocation
from steadytrain.app.keeping_code import CodeKeeper
from steadytrain.app.provenance import provenance
from steadytrain.app.saved_config import as_yaml, write_config
from steadytrain.app.secrets import Secrets
from steadytrain.app.trust import code_settings
from steadytrain.engine import Outcome, Trainer
from steadytrain.redaction import redacted, redacted_values
from steadytrain.runs import checksums
from steadytrain.runs.folder import starts_in
from steadytrain.state.fingerprint import without_moved

log = logging.getLogger(__name__)

_FOR_ONE_COMMAND = {"resume": None, "branch": None, "until": None, "saved_code": False, "trust": False}


class Chronicle:
    """Only the main process writes."""

    def __init__(self, job: Assembly, secrets: Secrets, train: Callable[..., Any]) -> None:
        self._job, self._folder, self._secrets = job, job.folder, secrets
        self.code = CodeKeeper(job.folder, train)
        self.past = Past()
        self._record_at_start: dict[str, Any] = {}
        self._named: set[str] = set()  # of the job's nondeterministic operations

    @property
    def config(self) -> Config:
        """As it is saved."""
        return self._secrets.hidden_in(live.described(self._job.config))

    @property
    def _may_claim(self) -> bool:
        """Trusting a stranger's run once does not make it one's own."""
        return not (self._job.config.get("trust") and self.past.record)

    def trains_in_folder(self, invocation: Invocation) -> bool:
        """As it last did, unless the command says. Hydra's own settings are not in the saved config."""
        if invocation.trains_in_folder is not None:
            return invocation.trains_in_folder
        return any(start.get("chdir") for start in starts_in(self.past.record)[-1:])

    def write_config(self) -> None:
        saved = self.config | _FOR_ONE_COMMAND
        write_config(saved, self._folder)
        if self._may_claim:
            self._folder.owner.claim(code_settings(saved))

    def begin(
        self,
        trainer: Trainer,
        invocation: Invocation,
        changes: Changes,
        moves: Changes,
        has_new_code: bool,
        withdrawn: Any,
    ) -> None:
        """`withdrawn` is the best that the new code has not reproduced."""
        job, folder, starts = self._job, self._folder, starts_in(self.past.record)
        here = provenance(invocation.command, job.processes.count, trainer.parallel.device)
        here["chdir"] = self.trains_in_folder(invocation)
        if not job.has_state or not folder.data.exists():
            self._save_data(trainer)
        elif has_new_code or not checksums.list_of(folder.data).exists():
            # New code may read the same source differently, and the tools must read it as the run now does.
            checksums.renew_folder(folder.data, trainer.data.save)
        fields: dict[str, Any]
        if starts:
            deciding = ["versions", "device", "threads"] + (
                [] if here["device"] == "cpu" else ["gpu", "tf32"]
            )
            if differing := [key for key in deciding if starts[-1].get(key, here[key]) != here[key]]:
                log.warning(
                    "Not the same %s as before, so this resume may not be bit-exact.", " and ".join(differing)
                )
            if operations := self.past.record.get("nondeterministic"):
                log.warning(
                    "This resume may not be bit-exact: torch has no deterministic form of %s.",
                    ", ".join(operations),
                )
            if changes and self.past.config:
                checksums.write(folder.config_before(len(starts)), as_yaml(self.past.config))
            progress = trainer.progress
            entry = {"step": progress.step, "changes": changes, **here, **self.code.begin(self._may_claim)}
            entry |= {"validation_due": progress.validation_due, "best": progress.best}
            entry |= {key: value for key, value in (("moved", moves), ("withdrawn", withdrawn)) if value}
            fields = {"resumes": [*starts[1:], entry]}
        else:
            self.write_config()
            here |= self.code.begin(self._may_claim)
            if source := job.pretrained.get("pretrained"):
                here["pretrained"] = {key: source.facts[key] for key in ("name", "revision")}
            if job.initial_weights:
                here["initial_weights"] = str(job.initial_weights)
            here["data_checksums"] = redacted_values(trainer.data.checksums())
            fields = {"provenance": here, "resumes": []}
        # A branch, or a run whose record is rebuilt, takes on the checkpoints that are there.
        earlier = self.past.record.get("origins") or sorted(set(folder.origins().values()))
        # Each start gets its own, so that two copies of a run that train on separately can be told apart.
        fields["origins"] = [*earlier, os.urandom(8).hex()]
        # A file that the start-up check has written to is no input.
        job.fingerprint = without_moved(job.fingerprint, fingerprint_of_files(job.config))
        fields["fingerprint"] = job.fingerprint
        if not job.owns_process:
            fields["undriven"] = trainer.bindings.undriven
        folder.update(status="running", reason=None, log_sizes=None, **standing(trainer), **fields)
        self._record_at_start = folder.record()
        if starts:
            self.write_config()
        self.catch_up()

    def catch_up(self) -> None:
        """Records what training has shown since the start: later imports, and nondeterministic operations."""
        self.code.add_late_imports()
        if new := self._job.nondeterministic - self._named:
            self._named |= new
            log.info(
                "torch has no deterministic form of %s, so a rerun may round otherwise.",
                ", ".join(sorted(new)),
            )
            if self._job.processes.is_main:
                self._folder.update(
                    nondeterministic=sorted({*self._named, *self.past.record.get("nondeterministic", ())})
                )

    def _save_data(self, trainer: Trainer) -> None:
        def save(folder: Path) -> None:
            for part in (trainer.data, *self._job.pretrained.values()):
                part.save(folder)

        checksums.write_folder(self._folder.data, save)

    def rebuild(self, trainer: Trainer) -> Path:
        """Makes a folder that was lost anew from memory; beside its path, if another run has taken that."""
        folder = self._folder
        folder.lock.release()
        if folder.config.exists() or not folder.lock.acquire():
            folder.point_at(f"{folder.path}_rescued_{os.urandom(3).hex()}")
            folder.lock.acquire()
        folder.pin()
        self._job.config["run_dir"] = str(folder.path)
        self._save_data(trainer)
        self.write_config()
        self.code.write_again()
        folder.update(**{**self._record_at_start, "checkpoints": []})
        return folder.path

    def note_moved(self) -> None:
        """A caller's objects and globals keep what the run did to them, which a repeat must not take for an edit."""
        job = self._job
        if not job.owns_process:
            fingerprint = without_moved(job.fingerprint, fingerprint_of_objects(job.config))
            self._folder.update(fingerprint=fingerprint | job.first_values.unmoved())

    def end(self, trainer: Trainer, outcome: Outcome) -> None:
        if not self._folder.config.exists():
            log.warning("%s was moved or deleted in mid-run, and is written again.", self._folder.config)
            self.write_config()
        self.catch_up()
        self.note_moved()
        reason = outcome.reason and redacted(outcome.reason)
        self._folder.update(
            status=outcome.status, reason=reason, log_sizes=self._folder.log_sizes(), **standing(trainer)
        )


def standing(trainer: Trainer) -> dict[str, Any]:
    progress = trainer.progress
    return {
        "step": progress.step,
        "epoch": progress.latest_epoch,
        "total_steps": trainer.total_steps,
        "best": trainer.best or trainer.checkpoints.best_record(),
        "metrics": trainer.final_metrics,
        "tested_step": trainer.tested_step,
    }
