"""The layout of a run's folder, its lock, and the reading and updating of its run.json."""

import filecmp
import logging
import os
import re
import shlex
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import yaml

from steadytrain.errors import DamagedError, UsageError, WriteError
from steadytrain.files.io import holds_anything, is_same_file, read_json, write_json, writing
from steadytrain.files.limits import CONFIG_BYTES, JSON_BYTES, check_yaml, parse_yaml, read_limited
from steadytrain.files.locks import Lock
from steadytrain.runs import checksums
from steadytrain.runs.ownership import Ownership
from steadytrain.runs.record import RunRecord, as_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# These keys of a config say what to do with a run, and are no part of the run itself.
INVOCATION_KEYS = ("run_dir", "resume", "branch", "until", "saved_code", "replay", "trust")

# Jobs that differ only in these are repeats of one setting.
REPEAT_KEYS = ("data.split_seed", "data.fold", "seed")
# What a sweep and Hydra's plugins write beside the jobs' folders.
SWEEP_NAMES = (
    *("leaderboard.csv", "events.out.tfevents.0.hparams", "multirun.yaml"),
    *("optuna.db", "optimization_results.yaml", ".submitit", ".jobs"),
)


def step_name(step: int) -> str:
    """Returns the name of the folder of a step's checkpoint or incident, such as step_000000100."""
    return f"step_{step:09d}"


def step_folders(parent: Path) -> dict[int, Path]:
    """Returns the saved states or the incidents in a folder, by step and in order. Anything else there is ignored."""
    paths = parent.iterdir() if parent.is_dir() else ()
    named = (path for path in paths if re.fullmatch(r"step_\d{9}", path.name))
    # A pruned checkpoint leaves its folder behind if the user has put a file there.
    own_files = ("manifest.json", "shared.pt", "ranks.pt", "incident.json", "steps.jsonl")
    return {
        int(path.name[5:]): path
        for path in sorted(named)
        if any((path / name).exists() for name in own_files)
    }


def refuse_taken(folder: Path, names: Iterable[str], owner: str) -> None:
    """Before a new run or sweep starts in a folder, refuses if it would write where the user or another run has files."""
    place = folder.resolve()
    for above in map(RunFolder, place.parents):
        if place.relative_to(above.path).parts[0] in RunFolder.NAMES and above.holds_run():
            raise UsageError(
                f"run_dir: {folder} is among the files of the run in {above.path}. Choose another."
            )
    if taken := [name for name in names if holds_anything(folder / name)]:
        raise UsageError(
            f"run_dir: {folder} already holds {', '.join(taken)}, where a {owner} keeps its own files. "
            f"Nothing was changed. Choose a new folder, as in run_dir={shlex.quote(str(folder / 'outputs' / owner))}."
        )


def check_format(contents: dict[str, Any], path: Path) -> None:
    """Raises if a JSON file's contents are in a newer format than this release can read."""
    if contents["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {contents['format_version']}, newer than this steadytrain's "
            f"{FORMAT_VERSION}. Upgrade to open it."
        )


def refuse_url(path: Path | str) -> None:
    """Raises if the path is a URL, such as s3://bucket/run."""
    if re.match(r"[A-Za-z][\w+.:-]+:/", str(path)):
        raise UsageError(
            f"A run's folder must be on a file system, and {str(path).partition('/')[0]}// is a URL. "
            "Use a local or mounted folder, and copy it from there."
        )


class FolderLost(Exception):
    """The run's folder was moved or deleted. Raised between steps, where the state can still be saved."""


class RunFolder:
    """Holds the paths in one run's folder, and reads and updates its record. Creating one touches no file."""

    # All that a run writes has one of these names, or lies in a folder that has. Other names are the user's.
    NAMES = (
        *("config.yaml", "run.json", "rescored.json", "metrics.jsonl", "media.jsonl", "train.log"),
        *("incidents.jsonl", "mistakes.json", "evaluated", "inspected"),
        *("checkpoints", "frozen", "incidents", "data", "code", "configs"),
        *("tensorboard", "watch", "arrays", "plots", "traces", "wandb"),
        *(".config.yaml", checksums.FOLDER, ".branch", ".partial-branch", ".starting", ".lock"),
    )

    def __init__(self, path: Path | str) -> None:
        self._updating = threading.Lock()
        self.point_at(path)

    def point_at(self, path: Path | str) -> None:
        """Sets all the paths for a folder. A run calls this again to move on when its folder is lost."""
        refuse_url(path)
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.media = self.path / "media.jsonl"
        self.log = self.path / "train.log"
        self.data = self.path / "data"
        self.code = self.path / "code"
        self.configs = self.path / "configs"
        self.planned = self.configs / "planned.yaml"  # the parent's later changes, which a branch follows
        self.rescored = self.path / "rescored.json"  # the scores that were made again after a change of code
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.frozen = self.path / "frozen"
        self.incidents = self.path / "incidents"
        self.incident_list = self.path / "incidents.jsonl"  # also names those whose evidence is not kept
        self.mistakes = self.path / "mistakes.json"  # the rows or images that a classifier got most wrong
        self.watch = self.path / "watch"
        self.evaluated = self.path / "evaluated"
        self.inspected = self.path / "inspected"  # what `inspect` has logged in hindsight
        self.config_in_force = self.path / ".config.yaml"  # a copy, which reveals edits to config.yaml
        self.lock, self.owner = Lock(self.path / ".lock"), Ownership(self.path, self.path / ".lock")
        self.run_json = self.path / "run.json"
        self._starting = self.path / ".starting"  # marks the folder as a run's until it has a config
        self._pinned: os.stat_result | None = None

    @property
    def standing_config(self) -> Path:
        """The config with which the run last trained. An edit to config.yaml counts once a resume has applied it."""
        if self.config_in_force.exists():
            return self.config_in_force
        if known := checksums.listed(self.config_in_force):
            with suppress(OSError, UnicodeError):  # The caller's own read will report these.
                if checksums.checksum_of(read_limited(self.config, CONFIG_BYTES).encode()) not in known:
                    problem = "is missing, and config.yaml differs from it"
                    raise checksums.damaged(self.config_in_force, self.config_in_force, problem)
        return self.config

    def settings(self) -> dict[str, Any]:
        """Returns the standing config as plain values. This is the quick way, for callers that build nothing."""
        path = self.standing_config
        try:
            text = checksums.read_text(path, CONFIG_BYTES)
            check_yaml(text, path)
            config = parse_yaml(text)
        except (OSError, yaml.YAMLError) as error:
            raise UsageError(f"Cannot read {path}: {error}") from error
        if not isinstance(config, dict):
            raise UsageError(f"{path} is not a run's config.")
        return config

    def is_config_edited(self) -> bool:
        """Returns whether config.yaml has been edited since the run last trained."""
        return self.config.exists() and not filecmp.cmp(self.config, self.standing_config, shallow=False)

    def checked_data(self) -> Path:
        """Returns the data folder, once each file that the run saved there has been found sound."""
        checksums.check_folder(self.data)
        return self.data

    def config_before(self, resume: int) -> Path:
        """Returns the path of the config that a resume replaced. The first resume is 1."""
        return self.configs / f"before_resume_{resume}.yaml"

    def claim(self, trust: bool) -> None:
        """Takes the lock. A folder that holds no run yet must have nothing of the user's under a run's names."""
        if self.path.is_file() or self.holds_sweep():
            raise UsageError(f"run_dir: {self.path} is a file or a sweep's folder. Choose another.")
        self.check_links(trust)
        if is_new := not (self.holds_run() or self.lock.is_held()):
            refuse_taken(self.path, filterfalse(self._is_harmless, self.NAMES), "run")
        if not self.lock.acquire():
            raise UsageError(f"Another process is using {self.path}. Stop it, or choose another run_dir.")
        if is_new:
            with writing(self._starting):
                self._starting.touch()

    def _is_harmless(self, name: str) -> bool:
        """Returns whether a new run may start although the folder already holds something under this name."""
        if name == self.log.name and self.log.is_file():
            # The shell or a scheduler may send this command's output there.
            return not self.log.stat().st_size or is_same_file(self.log, 1) or is_same_file(self.log, 2)
        return name.startswith(".") and (self.path / ".lock").exists()  # as `rm -r RUN/*` leaves them

    def release(self) -> None:
        """Releases the lock. The `.starting` marker stays only if a start failed halfway, so the next may go on."""
        if self.lock.is_ours() and not self.is_lost():
            begun = (self.data, self.code, self.frozen, self.path / ".branch")
            if self.config_in_force.exists() or not any(map(holds_anything, begun)):
                with suppress(OSError):
                    self._starting.unlink()
        self.lock.release()

    def delete(self) -> None:
        """Deletes what a run has written, and the folder unless it holds anything else."""
        for path in (self.path / name for name in self.NAMES):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        with suppress(OSError):
            self.path.rmdir()

    def pin(self) -> None:
        """Remembers which folder is at the path, for `is_lost`. The open lock file keeps its inode, and so tells."""
        self._pinned = (self.path / ".lock").stat()

    def is_lost(self) -> bool:
        """Returns whether the folder has been moved, deleted or taken over since `pin`."""
        try:
            is_same = self._pinned is None or os.path.samestat(self._pinned, (self.path / ".lock").stat())
            return not is_same or self.lock.is_lost()
        except (FileNotFoundError, NotADirectoryError):
            return True

    def check_is_ours(self) -> None:
        """Raises if the folder is lost. Call it right before a change, since another run may have taken the path."""
        if self.is_lost():
            raise WriteError(f"{self.path} was moved, deleted or taken over in mid-run.")

    def check_links(self, trust: bool) -> None:
        """Refuses a stranger's run whose links lead out of it. A folder without a run is the user's own choice."""
        if (
            os.path.lexists(self.config)
            or os.path.lexists(self.run_json)
            or (self.path / ".lock").is_symlink()
        ):
            self.owner.check_links(trust)

    def holds_run(self) -> bool:
        """Returns whether a run has been started here. Another program's config.yaml or run.json does not count."""
        with suppress(OSError, ValueError, UsageError):
            if self.run_json.is_file() and '"format_version"' in read_limited(self.run_json, JSON_BYTES):
                return True
        # run.json may be damaged, or not written yet.
        has_more = os.path.exists(self.config_in_force) or os.path.exists(self.metrics)
        return os.path.exists(self._starting) or (os.path.exists(self.config) and has_more)

    def holds_sweep(self) -> bool:
        """Returns whether the folder is a sweep's."""
        return (self.path / ".jobs").exists()

    def holds_results(self) -> bool:
        """Returns whether the folder has a log of metrics or any checkpoint."""
        return self.metrics.exists() or any(self.checkpoints.glob("*"))

    @classmethod
    def existing(cls, path: Path | str, trust: bool = False, to_resume: bool = False) -> "RunFolder":
        """Opens a run's folder, and raises if it holds no run, is unsafe to read, or mixes the files of two runs.

        With `to_resume`, run.json may be missing, since a resume rebuilds it.
        """
        folder = cls(path)
        if not folder.config.is_file():
            if folder.holds_sweep():
                raise UsageError(
                    f"{folder.path} is a sweep's folder, not a run's. Name one of the jobs in it."
                )
            raise UsageError(f"{folder.path} is not a run folder: it has no config.yaml.")
        folder.check_links(trust)
        folder.check_is_one_run()
        if not to_resume:
            folder.check_record_is_there()
        return folder

    def record(self) -> RunRecord:
        """Reads run.json. Before the run has begun there is none, and the record is empty."""
        with self._reading_record():
            return RunRecord.from_json(self._saved_record())

    def update(self, **fields: Any) -> None:
        """Sets some of `RunRecord`'s fields in run.json, and leaves all else there as it is."""
        with self._updating:
            with self._reading_record():
                saved = self._saved_record()
            # A run gets checksums only when this release trains it. Until then its kept code may write here too.
            write = checksums.write_json if (self.path / checksums.FOLDER).exists() else write_json
            write(
                self.run_json,
                saved | as_json(fields) | {"format_version": FORMAT_VERSION},
                self.check_is_ours,
            )

    def _saved_record(self) -> dict[str, Any]:
        try:
            saved = read_json(self.run_json)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        check_format(saved, self.run_json)
        return checksums.unsealed(saved, self.run_json)

    @contextmanager
    def _reading_record(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise DamagedError(
                f"{self.run_json} is damaged ({error}). Delete it, and a resume rebuilds it from the checkpoints."
            ) from error

    def lost_checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoints that run.json lists and the folder lacks; none while another process may prune."""
        listed = {entry["step"] for entry in self.record().checkpoints}
        lost = listed - step_folders(self.checkpoints).keys()
        if lost and not self.lock.is_ours() and self.lock.is_held():
            return {}
        return {step: self.checkpoints / step_name(step) for step in sorted(lost)}

    def check_record_is_there(self) -> None:
        """Raises if the run has checkpoints but no run.json."""
        if not self.run_json.exists() and step_folders(self.checkpoints):
            raise DamagedError(f"{self.run_json} is missing. A resume rebuilds it from the checkpoints.")

    def origins(self) -> dict[Path, str]:
        """Returns, by checkpoint, the id of the start that wrote it. Checkpoints of older releases have none."""
        found = {}
        for path in step_folders(self.checkpoints).values():
            with suppress(OSError, KeyError, UsageError):  # Damage is reported when it is loaded.
                found[path] = checksums.read_json(path / "manifest.json")["origin"]
        return found

    def check_is_one_run(self) -> None:
        """Raises if a checkpoint and run.json are from different runs, which their own checksums cannot show."""
        if not (own := self.record().origins):
            return
        for path, origin in self.origins().items():
            if origin not in own:
                raise DamagedError(
                    f"{path} and {self.run_json} are from different runs, or from different copies of one. "
                    "Restore the wrong one, or move it away. To start from another run's weights, use init_from=RUN."
                )

    def log_sizes(self) -> dict[str, int]:
        """Returns the sizes in bytes of metrics.jsonl and media.jsonl, by file name."""
        return {path.name: path.stat().st_size for path in (self.metrics, self.media) if path.exists()}

    def warn_of_losses(self) -> None:
        """Warns of checkpoints and logged lines that are gone, which no checksum can show."""
        record, sizes = self.record(), self.log_sizes()
        for path in self.lost_checkpoints().values():
            log.warning("%s is gone, though the run had kept it.", path)
        # A run that was killed has noted no sizes, but one that has taken a step has a log.
        expected = record.log_sizes or ({self.metrics.name: 0} if record.step else {})
        for name, size in expected.items():
            if sizes.get(name, -1) < size:
                fate = "is shorter than the run left it" if name in sizes else "is gone"
                log.warning("%s %s, so the run's curves lack what it held.", self.path / name, fate)
