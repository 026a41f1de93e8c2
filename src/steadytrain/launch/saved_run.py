"""Rebuilds a run's data, task and model from its folder, for `evaluate`, `predict`, `load` and the other tools."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any, cast

import torch

from steadytrain.boundary.arrays import save_arrays
from steadytrain.config import live
from steadytrain.config.loading import load_config
from steadytrain.config.trust import read_trusted
from steadytrain.contracts import BatchStream, Output, Shard, State, Task
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.probe import Probe
from steadytrain.errors import UsageError, import_optional, suggest
from steadytrain.files.redaction import redacted_values
from steadytrain.hardware import devices
from steadytrain.hardware.determinism import naming_nondeterminism
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.launch.context import BuildContext, Builder
from steadytrain.launch.keeping_code import name_changes
from steadytrain.launch.script import load_script, script_path
from steadytrain.launch.splits import settle_splits
from steadytrain.runs import RunFolder
from steadytrain.runs.best import Weights, choose_checkpoint, naming_misfits, weights_in
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.code import SCRIPT, KeptCode, does_the_same
from steadytrain.runs.folder import step_folders, step_name
from steadytrain.runs.storage import read_manifest, read_state
from steadytrain.state.attributes import Attributes
from steadytrain.state.loans import noting_changes, take_back
from steadytrain.state.train_state import dataset_key, load_for_scoring, scored_objects

log = logging.getLogger(__name__)

_ROUNDING = 1e-4  # the relative difference that another machine or number of threads may explain
_being_opened: set[Path] = set()


def checkpoint_at(folder: RunFolder, which: str | None, trust: bool) -> Checkpoint:
    """Returns the checkpoint that `choose_checkpoint` does, or for a step that has none, one that a rerun has made."""
    if which is not None and which not in ("best", "last") and not which.isdecimal():
        raise UsageError(
            f"There is no checkpoint '{which}'. Choose best, last, or a step from 0 to {folder.record().step}."
        )
    if is_unsaved_step(folder, which):
        any_step = import_optional("reproduce.any_step", f"Step {which}, which has no checkpoint,")
        return any_step.rerun_checkpoint(folder, int(str(which)), trust)
    return choose_checkpoint(folder, which)


def is_unsaved_step(folder: RunFolder, which: str | None) -> bool:
    """Returns whether `which` is the number of a step without a checkpoint."""
    return which is not None and which.isdecimal() and int(which) not in step_folders(folder.checkpoints)


class _NoTask(Task):
    """Stands in for a live task that `load` was not given."""

    def step(self, model: Any, batch: Any) -> Output:
        raise live.not_given(["task"], "load")


class _ReadingOnDemand:
    """The `context` that a tool gives to a builder. Its `data` can be streamed, as it can in training."""

    def __init__(self, run: "SavedRun") -> None:
        self._run = run

    def __getattr__(self, name: str) -> Any:
        if name == "data" and not self._run.data.is_restored("train"):
            with generators_preserved():
                self._run.data.prepare(self._run.folder.data)
        return getattr(self._run, name)


class SavedRun(BuildContext):
    """A run's `data`, `task` and `model`, as src/train.py builds them. `load` puts a checkpoint's weights in.

    `objects` is None in a command. In `steadytrain.load` it has the caller's objects, by their keys in the config.
    `metrics` takes the place of the config's. `checkpoint` names the one that is to be loaded, as the user gave it,
    so that an edit since that step can be named.
    """

    task: Any  # A tool checks for the kind of task that it needs.

    def __init__(
        self,
        path: Path | str,
        device: str = "auto",
        threads: int | None = None,
        trust: bool = False,
        data_path: str | None = None,
        objects: live.Objects | None = None,
        metrics: Mapping[str, Any] | None = None,
        checkpoint: str | None = None,
    ) -> None:
        folder, is_command = RunFolder.existing(path, trust), objects is None
        _refuse_other_script(folder, checkpoint, is_command)
        way_out = "For the code that it kept, add --saved-code." * is_command
        self.has_new_code = name_changes(folder, way_out, checkpoint=checkpoint)
        saved = read_trusted(
            folder.standing_config, folder.path, trust, "--trust" if is_command else "trust=True"
        )
        if folder.is_config_edited():
            log.warning("%s has been edited. That counts once a resume has applied it.", folder.config)
        if metrics is not None:
            saved["metrics"] = dict(metrics)
        if data_path:
            if "path" not in saved["data"]:
                raise UsageError(
                    "--data-path does not apply: this run's data has no data.path. To tell a run where a dataset has "
                    "moved, resume it with that dataset's key."
                )
            saved["data"]["path"] = data_path

        self._task_class: str = saved["task"].get(live.MARK) or saved["task"]["_target_"]
        self.descriptions, self._given = live.descriptions(saved), objects or {}
        self._absent = self.descriptions.keys() - self._given.keys()
        if "model" in self._absent:
            raise live.not_given(["model"], "load")
        # A live object that was not given has a stand-in, until it is needed.
        stand_ins = {key: _NoTask() if key == "task" else range(2**31) for key in self._absent}
        nodes = {key: live.node_of(content, {}) for key, content in {**stand_ins, **self._given}.items()}
        config, _ = load_config(saved, nodes=nodes, only=("data", "task", "model", "metrics"))
        super().__init__(config, folder, Processes(), owns_process=is_command)
        self.past, self.has_state, self._record = folder, True, folder.record()
        self.facts = dict(self.descriptions.get("data.train", {}).get("facts", {}))

        # The thread count decides the order of additions, and so the last digits.
        threads = threads or next((start.threads for start in reversed(self._record.starts)), None)
        self._settings = threads, config["trainer"]["deterministic"], is_command
        devices.configure_torch(*self._settings)
        self.device = devices.choose_device(device, "--device" if is_command else "device")
        script = load_script()
        with _opening(folder):
            self.prepare(script.build_data, script.build_task, script.build_model)
        self._parallel = Parallel(self.processes)
        self._parallel.distribute(self.model, self.task, self.device)
        self.model.eval()
        self._findings: State | None = None  # what the run's probe found, if it holds for this code
        self._logged_loss: float | None = None  # the val/loss that `evaluate` should arrive at again

    def _read_data(self) -> None:
        """Takes what the run has saved of its data, so that most tools work without the original files."""
        saved = self.folder.checked_data()
        settle_splits(self.data, self.config, self.processes, self.folder, is_own=True, refuses=False)
        try:
            self.data.restore(saved)
        except FileNotFoundError as error:
            if not Path(error.filename or "").is_relative_to(saved):
                raise
            raise UsageError(f"{error.filename} is missing: the run never began, or is not whole.") from error

    def _call(self, name: str, build_part: Builder) -> Any:
        # The source may be large or gone, so it is read only for a builder that asks for the data.
        return super()._call(name, lambda config, _: build_part(config, cast(Any, _ReadingOnDemand(self))))

    def _remember_as_built(self, is_model_lent: bool = False) -> None:
        """Does nothing, since no `build` follows."""

    def _initialise_model(self, build_task: Builder) -> None:
        """Does nothing, since the checkpoint gives all weights, and gives lazy modules their shapes."""

    @property
    def objects(self) -> dict[str, Any]:
        """The objects whose attributes a score can depend on, by their keys in the config."""
        return scored_objects(self.model, self.task, self.data)

    def load(self, checkpoint: Checkpoint, weights: Weights = "scored") -> State:
        """Puts a checkpoint's weights and attributes in place, and returns the whole state that it has read."""
        has_live_task = "task" in {*self.descriptions, *self._given}
        task = None if has_live_task else self.task  # A live task may be in use for another run.
        saved = read_state(checkpoint.path, lazily=True)
        self._findings = None if self.has_new_code or has_live_task else saved["shared"].get("probe")
        is_repeatable = weights == "scored" and self._validates_as_the_run_did()
        self._logged_loss = checkpoint.metrics.get("val/loss") if is_repeatable else None
        own = {key: part for key, part in self.objects.items() if key == "model" or key not in self._given}
        for part in own.values():
            take_back(part)
        with naming_misfits(str(checkpoint.path)), noting_changes(own):
            load_for_scoring(self.model, task, own, saved, weights_in(saved, weights))
            apply_attributes(read_manifest(checkpoint.path)["attributes"], model=self.model, task=task)
        return saved

    def _validates_as_the_run_did(self) -> bool:
        """Returns whether nothing known, such as new code or another device, makes a score differ from the logged one."""
        settings, starts = self.config["trainer"], self._record.starts
        return (
            self.owns_process
            and not (self.has_new_code or settings.get("validation_batches") or settings.get("debug"))
            and settings["precision"] == "fp32"
            and all(start.code is not None and not (start.changes or start.code_changes) for start in starts)
            and all((start.device, start.processes) == (self.device.type, 1) for start in starts)
        )

    @property
    def has_its_task(self) -> bool:
        """Whether the task is of the class that the run had, and not another that `load` was given."""
        if "task" not in self._given:
            return "task" not in self._absent
        return self._task_class.rpartition(".")[2] == type(self.task).__qualname__.rpartition(".")[2]

    def check_split(self, split: str) -> None:
        """Makes a split ready to read, and refuses one that is missing or is no longer what the run had."""
        if split not in self.data.splits:
            raise UsageError(f"This run's data has no {split} split. {suggest(split, self.data.splits)}")
        key = dataset_key(split)
        is_cut = split == "valid" and getattr(self.data, "is_cut", False)
        if needed := self._absent & {"task", key, *(("data.train", "data.held_out") if is_cut else ())}:
            raise live.not_given(sorted(needed), "load")
        if not self.data.is_restored(split):
            self.data.prepare(self.folder.data)
        if key in self._given or self._record.data_checksums is None:  # A caller may score any data.
            return
        found: Any = redacted_values(self.data.checksums())
        saved: Any = redacted_values(self._record.data_checksums)
        if any(key.startswith("data.") for key in {*self.descriptions, *self._given}):
            found, saved = found.get(split), saved.get(split)  # The other splits may be stand-ins.
        if found != saved:
            raise UsageError(
                f"The data has changed since {self.folder.path} was trained, so its scores would not compare."
            )

    def move_to(self, device: torch.device) -> None:
        """Moves the model and the task."""
        self.model.to(device)
        self.task.to(device)

    def rounding(self) -> AbstractContextManager[None]:
        """Returns a context in which the run's `trainer.tf32` holds."""
        return devices.using_tf32(self.config["trainer"].get("tf32"))

    def autocast(self) -> Any:
        """Returns a context in which the run's `trainer.precision` holds."""
        return self._parallel.autocast(self.config["trainer"]["precision"])

    def evaluate(self, split: str, arrays_of_step: int | None = None) -> dict[str, float]:
        """Scores the loaded weights. Given a step to name the file by, it also saves what the task returned."""
        devices.configure_torch(*self._settings)
        config = self.config
        evaluator = Evaluator(
            self._parallel, config["trainer"]["precision"], config["metrics"], Attributes(self.objects)
        )
        stream, probe = (
            self.data.stream(split, config["seed"], Shard()),
            Probe(evaluator, self.data, config["seed"]),
        )
        start = stream.position()

        def rewound() -> BatchStream:
            stream.load_state_dict(start)
            return stream

        if self._findings:
            probe.load_state_dict(self._findings)
        with closing(stream), self.rounding(), naming_nondeterminism(set()):
            probe.check_evaluation(split, rewound)
            evaluation = evaluator.run(split, rewound().one_pass(), keep_arrays=arrays_of_step is not None)
            assert evaluation is not None
            probe.check_unproven(split, rewound, evaluation.metrics)
        logged, loss = self._logged_loss, evaluation.metrics.get("val/loss")
        if logged is not None and loss is not None and abs(loss - logged) > _ROUNDING * abs(logged):
            log.warning(
                "val/loss is %.6g, but the run logged %.6g for these weights. So the score depends on something that "
                "is not saved, such as a global or a closure's variable. Make that an attribute of the model.",
                loss,
                logged,
            )
        if arrays_of_step is not None:
            save_arrays(
                self.folder.path / "arrays" / split / f"{step_name(arrays_of_step)}.npz", evaluation.arrays
            )
        return evaluation.metrics


@contextmanager
def _opening(folder: RunFolder) -> Iterator[None]:
    """Refuses a builder that opens the very run that it is building, as one that always loads a teacher would."""
    if (path := folder.path.resolve()) in _being_opened:
        raise UsageError(
            f"Opening {folder.path} calls the functions of src/train.py, and one of them opens it again.\n"
            "Open it only for a config that asks for it. Or, without that edit, run "
            f"`steadytrain export {folder.path} weights.pt`, and read that file with torch.load."
        )
    _being_opened.add(path)
    try:
        yield
    finally:
        _being_opened.remove(path)


def _refuse_other_script(folder: RunFolder, checkpoint: str | None, is_command: bool) -> None:
    """Refuses a run that an altered copy of src/train.py built. It may have another model, though its weights fit."""
    try:
        kept = KeptCode.of_checkpoint(folder, checkpoint)
    except UsageError:  # `name_changes` reports that.
        return
    name = Path(kept.files[SCRIPT].home if SCRIPT in kept.files else SCRIPT).name
    if name != Path(SCRIPT).name and not does_the_same(kept.content(SCRIPT), script_path().read_bytes()):
        way_out = "Add --saved-code, or copy" if is_command else "Copy"
        raise UsageError(f"{name} built this run, and the tools build with {SCRIPT}. {way_out} it there.")
