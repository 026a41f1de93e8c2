"""Writes what a job records about its run: the config, the code, and each start and end in run.json."""

import logging
import os
import platform
import subprocess
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import hydra
import numpy
import torch

import steadytrain
from steadytrain.config import live
from steadytrain.config.components import Config
from steadytrain.config.invocation import Invocation
from steadytrain.config.saved import Past, as_yaml, write_config
from steadytrain.config.secrets import Secrets
from steadytrain.config.trust import code_settings
from steadytrain.engine import Trainer
from steadytrain.engine.lifecycle import FitResult
from steadytrain.engine.scoring import TestScores
from steadytrain.files.io import sha256
from steadytrain.files.redaction import redacted, redacted_values
from steadytrain.hardware.devices import tf32_in_force
from steadytrain.launch.context import BuildContext, Builder
from steadytrain.launch.fingerprints import RunFingerprint
from steadytrain.launch.keeping_code import CodeKeeper
from steadytrain.runs import checksums
from steadytrain.runs.record import Best, Changes, RunRecord, Start

log = logging.getLogger(__name__)

# These settings say what one command is to do, so the saved config has their defaults.
_FOR_ONE_COMMAND = {"resume": None, "branch": None, "until": None, "saved_code": False, "trust": False}


class Bookkeeper:
    """Writes a job's config.yaml, data/, code/ and run.json. Only the main process writes."""

    def __init__(
        self,
        job: BuildContext,
        invocation: Invocation,
        secrets: Secrets,
        fingerprint: RunFingerprint,
        build: Builder,
    ) -> None:
        self._job, self._folder, self._invocation = job, job.folder, invocation
        self._secrets, self._fingerprint = secrets, fingerprint
        self._code = CodeKeeper(job.folder, build)
        self.past = Past()  # what the folder held when the job began
        self._record_at_start = RunRecord()
        self._named: set[str] = set()  # the nondeterministic operations that are already recorded

    @property
    def config(self) -> Config:
        """The job's config as it is saved: with a reference for each secret, and a description of each live object."""
        return self._secrets.hidden_in(live.described(self._job.config))

    @property
    def trains_in_folder(self) -> bool:
        """Whether `hydra.job.chdir` is on. It stays as it last was unless the command sets it."""
        if self._invocation.trains_in_folder is not None:
            return self._invocation.trains_in_folder
        return any(start.chdir for start in self.past.record.starts[-1:])

    @property
    def _may_claim(self) -> bool:
        """Whether the run's code may be noted as the user's own. Trusting a stranger's run once does not do that."""
        return not (self._job.config.get("trust") and self.past.record.exists)

    def write_config(self) -> None:
        """Writes config.yaml, and notes the code that it names as the user's own choice."""
        saved = self.config | _FOR_ONE_COMMAND
        write_config(saved, self._folder)
        if self._may_claim:
            self._folder.owner.claim(code_settings(saved))

    def begin(
        self, trainer: Trainer, changes: Changes, moves: Changes, has_new_code: bool, withdrawn: Best | None
    ) -> None:
        """Records this start, and marks the run as running. `withdrawn` is a best score that new code has voided."""
        job, folder, record = self._job, self._folder, self.past.record
        start = present_start(self._invocation.command, job.processes.count, trainer.parallel.device)
        start = replace(start, chdir=self.trains_in_folder)
        if not job.has_state or not folder.data.exists():
            self._save_data(trainer)
        elif has_new_code or not checksums.list_of(folder.data).exists():
            # New code may read the same source differently, and the tools must read it as the run now does.
            checksums.renew_folder(folder.data, trainer.data.save)

        fields: dict[str, Any]
        if record.provenance:
            _warn_if_not_exact(record, start)
            if changes and self.past.config:
                checksums.write(folder.config_before(len(record.starts)), as_yaml(self.past.config))
            resume = replace(
                self._code.begin(start, self._may_claim),
                step=trainer.progress.step,
                validation_due=trainer.progress.validation_due,
                changes=changes,
                moved=moves or None,
                best=trainer.progress.best,
                knows_best=True,
                withdrawn=withdrawn,
            )
            fields = {"resumes": [*record.resumes, resume]}
        else:
            self.write_config()
            source = job.pretrained.get("pretrained")
            first = replace(
                self._code.begin(start, self._may_claim),
                pretrained=source and {key: source.facts[key] for key in ("name", "revision")},
                initial_weights=str(job.initial_weights) if job.initial_weights else None,
                data_checksums=redacted_values(trainer.data.checksums()),
            )
            fields = {"provenance": first, "resumes": []}

        # A branch, or a run whose record is rebuilt, takes on the checkpoints that are there.
        earlier = record.origins or sorted(set(folder.origins().values()))
        # Each start gets a random id, so that two copies of a run that train on separately can be told apart.
        fields["origins"] = [*earlier, os.urandom(8).hex()]
        fields["fingerprint"] = self._fingerprint.after_preflight(job.config)
        fields["metric_modes"] = dict(trainer.task.metric_modes)
        if not job.owns_process:
            fields["undriven"] = trainer.bindings.undriven
        folder.update(
            status="running", reason=None, log_sizes=None, log_checksum=None, **_standing(trainer), **fields
        )
        self._record_at_start = folder.record()
        if record.provenance:  # Only now that the changes are on record may the config show them.
            self.write_config()
        self.catch_up()

    def catch_up(self) -> None:
        """Records what training has shown since the start: later imports, and nondeterministic operations."""
        self._code.add_late_imports()
        if new := self._job.nondeterministic - self._named:
            self._named |= new
            log.info(
                "torch has no deterministic form of %s, so a rerun may round otherwise.",
                ", ".join(sorted(new)),
            )
            if self._job.processes.is_main:
                self._folder.update(
                    nondeterministic=sorted({*self._named, *self.past.record.nondeterministic})
                )

    def _save_data(self, trainer: Trainer) -> None:
        def save(folder: Path) -> None:
            for part in (trainer.data, *self._job.pretrained.values()):
                part.save(folder)

        checksums.write_folder(self._folder.data, save)

    def rebuild(self, trainer: Trainer) -> Path:
        """Rewrites a lost folder from memory, and returns its path, which is new if another run has taken the old."""
        folder = self._folder
        folder.lock.release()
        if folder.config.exists() or not folder.lock.acquire():
            folder.point_at(f"{folder.path}_rescued_{os.urandom(3).hex()}")
            folder.lock.acquire()
        folder.pin()
        self._job.config["run_dir"] = str(folder.path)
        self._save_data(trainer)
        self.write_config()
        self._code.write_again()
        recorded = {name: value for name, value in vars(self._record_at_start).items() if value is not None}
        folder.update(**recorded | {"checkpoints": []})
        return folder.path

    def note_moved(self) -> None:
        """Records what the run did to a caller's objects and globals, which a repeat must not take for an edit."""
        if not self._job.owns_process:
            self._folder.update(fingerprint=self._fingerprint.after_training(self._job.config))

    def end(self, trainer: Trainer, result: FitResult) -> None:
        """Records how the run has ended, and where it stands."""
        folder, outcome = self._folder, result.outcome
        if not folder.config.exists():
            log.warning("%s was moved or deleted in mid-run, and is written again.", folder.config)
            self.write_config()
        self.catch_up()
        self.note_moved()
        reason = outcome.reason and redacted(outcome.reason)
        standing = _standing(trainer, result.test)
        standing["log_checksum"] = sha256(folder.metrics) if folder.metrics.exists() else None
        folder.update(status=outcome.status, reason=reason, log_sizes=folder.log_sizes(), **standing)


def best_of(trainer: Trainer) -> Best | None:
    """Returns the run's best score, or if it does not validate, the best that a watcher has given a checkpoint."""
    return trainer.checkpointer.best or trainer.checkpoints.best_record()


def _standing(trainer: Trainer, test: TestScores | None = None) -> dict[str, Any]:
    """Returns the fields of run.json that say how far the run has come, and what it has scored."""
    progress = trainer.progress
    return {
        "step": progress.step,
        "epoch": progress.latest_epoch,
        "total_steps": trainer.total_steps,
        "best": best_of(trainer),
        "metrics": progress.latest_metrics | (test.metrics if test else {}),
        "tested_step": test.step if test else None,
    }


def _warn_if_not_exact(record: RunRecord, now: Start) -> None:
    before, deciding = record.starts[-1], ["versions", "device", "threads"]
    deciding += [] if now.device == "cpu" else ["gpu", "tf32"]
    if differing := [key for key in deciding if getattr(before, key) not in (None, getattr(now, key))]:
        log.warning(
            "Not the same %s as before, so this resume may not be bit-exact.", " and ".join(differing)
        )
    if record.nondeterministic:
        operations = ", ".join(record.nondeterministic)
        log.warning("This resume may not be bit-exact: torch has no deterministic form of %s.", operations)


def present_start(command: str | None, processes: int, device: torch.device) -> Start:
    """Describes this process: its command, the commit, the versions and the hardware."""
    commit, gpu = _git("rev-parse", "HEAD"), None
    if device.type == "cuda":
        gpu = f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    versions = {module.__name__: str(module.__version__) for module in (steadytrain, torch, hydra, numpy)}
    return Start(
        time=now(),
        command=command,
        working_folder=str(Path.cwd()),
        git_commit=commit,
        git_dirty=bool(_git("status", "--porcelain", "--untracked-files=no")) if commit else None,
        versions={"python": platform.python_version(), **versions},
        device=device.type,
        gpu=gpu,
        tf32=tf32_in_force(),
        instructions=torch.backends.cpu.get_cpu_capability(),
        threads=torch.get_num_threads(),
        processes=processes,
    )


def now() -> str:
    """Returns the local time to the second, as run.json spells it."""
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
