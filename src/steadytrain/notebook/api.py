"""`fit` and `load`: training and its results from a notebook or a script."""

import logging
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from steadytrain.cli import standalone
from steadytrain.cli.answers import as_trained, in_own_units
from steadytrain.cli.destination import Destination
from steadytrain.config import live
from steadytrain.config.arguments import Arguments, key_of
from steadytrain.config.components import Config
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import (
    load_config,
    timeout_in,
)
from steadytrain.config.saved import read_config
from steadytrain.contracts import Policy, State, Task, Update
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.frozen import frozen_tensors
from steadytrain.errors import UsageError, import_optional, suggest
from steadytrain.hardware.processes import Processes, connect
from steadytrain.hardware.randomness import seed_everything
from steadytrain.launch.console import logging_only
from steadytrain.launch.context import BuildContext, lazy_names, materialise
from steadytrain.launch.job import Job
from steadytrain.launch.saved_run import SavedRun, checkpoint_at, is_unsaved_step
from steadytrain.launch.script import ROOT, load_script
from steadytrain.launch.slurm import refuse_copies
from steadytrain.loggers.metrics import all_metrics, tags_of
from steadytrain.notebook import live_objects
from steadytrain.notebook.live_objects import by_key, describe, renew
from steadytrain.notebook.process_settings import borrowed_process
from steadytrain.runs import RunFolder
from steadytrain.runs.best import choose_checkpoint
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.folder import step_folders
from steadytrain.runs.storage import read_manifest, scored_weights
from steadytrain.state import modes
from steadytrain.state.copying import Copier
from steadytrain.state.first_values import FirstValues
from steadytrain.state.loans import noting_changes, take_back
from steadytrain.state.modules import Buffers
from steadytrain.state.packing import pack, unpack
from steadytrain.state.snapshot import Snapshot
from steadytrain.state.train_state import dataset_key, load_for_scoring

log = logging.getLogger(__name__)


class _Loaded(NamedTuple):
    """A checkpoint in memory."""

    saved: SavedRun
    state: State  # of the model and the task
    attributes: dict[str, float]  # as value policies had set them


class Run:
    """A run's record, and a model with the weights of one of its checkpoints. `fit` and `load` return it."""

    def __init__(
        self, path: Path | str, checkpoint: str | None, objects: live.Objects, device: str, trust: bool
    ) -> None:
        self._folder = RunFolder.existing(path, trust)
        self._checkpoint, self._objects, self._device, self._trust = checkpoint, objects, device, trust
        record = self._folder.record()
        self._folder.warn_of_losses()
        self.path = self._folder.path
        self.status, self.reason = record.status or "not started", record.reason
        self.best = record.best  # the metric, its value and the step
        self.metrics = record.metrics  # the latest validation's, and the test's
        config = read_config(self._folder.standing_config)
        self._live_keys = set(live.descriptions(config))
        self.config: DictConfig = OmegaConf.create(config, flags={"readonly": True})
        if checkpoint is not None:
            _ = self._chosen  # so that a wrong one is refused now

    def __repr__(self) -> str:
        best = (
            self.best
            and f", best {self.best['metric']} {float(self.best['value']):.5g} at step {self.best['step']}"
        )
        return f"<Run {self.path}: {self.status}{best or ''}>"

    @cached_property
    def _chosen(self) -> Checkpoint:
        which = self._checkpoint or (None if self.best else "last")
        if self._live_keys and is_unsaved_step(self._folder, which):
            return self._branched_to(int(str(which)), sorted(self._live_keys - self._objects.keys()))
        with borrowed_process():
            return checkpoint_at(self._folder, which, self._trust)

    def _branched_to(self, step: int, absent: list[str]) -> Checkpoint:
        """Reruns a run on live objects, as only `fit` can: by a branch that pauses where it begins."""
        overrides = [f"branch={self.path}@{step}", f"until={step}"]
        if absent:
            raise UsageError(
                f"Step {step} has no checkpoint, and a rerun needs the objects that fit was given: "
                f"{', '.join(absent)}. Pass them to load, or to fit({', '.join(map(repr, overrides))})."
            )
        any_step = import_optional("reproduce.any_step", f"Step {step}, which has no checkpoint,")
        overrides += [f"run_dir={any_step.temporary_folder()}", f"trust={self._trust}", "trainer.test=false"]
        overrides += [f"logger.{name}=null" for name in self.config.get("logger") or ()]
        # The branch is no run of the caller's, to be told how to continue.
        with logging_only(logging.WARNING):
            branch = _fit(overrides, self._objects, None)
        return choose_checkpoint(RunFolder(branch.path), str(step))

    @cached_property
    def _loaded(self) -> _Loaded:
        with borrowed_process():
            checkpoint = self._chosen
            if "model" in self._objects:
                renew(self._objects["model"])
            saved = SavedRun(
                self.path, self._device, trust=self._trust, objects=self._objects, checkpoint=self._checkpoint
            )
            state = saved.load(checkpoint)
        shared = {
            key: state["shared"][key] for key in state["shared"].keys() & {"buffers", "flags", "on_device"}
        }
        shared["model"] = scored_weights(state["shared"])
        return _Loaded(saved, {**state, "shared": shared}, read_manifest(checkpoint.path)["attributes"])

    @cached_property
    def model(self) -> nn.Module:
        """The model in eval mode, with the weights that validation scored: the averages, where there are any.

        A regression's model predicts the target in its own units.
        """
        return in_own_units(self._loaded.saved.model, self._loaded.saved.task)

    def export(self, path: Path | str) -> None:
        """Writes `model` to an .onnx or .pt2 file, as `steadytrain export` does."""
        if (ending := Path(path).suffix) not in standalone.ENDINGS:
            raise UsageError(
                f"{path} must end in .onnx or .pt2. For the weights alone, save run.model.state_dict()."
            )
        output, saved = Destination(Path(path), [self._folder]), self._loaded.saved
        device = next(saved.model.parameters()).device
        with borrowed_process(), modes.evaluating(saved.model):
            try:
                saved.move_to(torch.device("cpu"))
                content = standalone.exported(saved, ending)
            finally:
                saved.move_to(device)
        with output.open() as file:
            file.write(content)

    def evaluate(self, split: str = "valid") -> dict[str, float]:
        """Scores the checkpoint on "valid", "test" or "valid_NAME", whatever has been done to `model` since."""
        saved, state, attributes = self._loaded
        model, task = saved.model, saved.task
        with borrowed_process():
            saved.check_split(split)
            key = dataset_key(split)
            if key in self._objects and saved.descriptions.get(key) not in (
                None,
                describe(key, self._objects[key]),
            ):
                log.warning("This is not the %s set that the run had, so the scores do not compare.", split)
            objects = saved.objects
            present, found = _state_of(model, task), Snapshot(objects)
            try:
                for content in objects.values():
                    take_back(content)
                # The state would not fit another class of task than the run's.
                its_task = task if saved.has_its_task else None
                load_for_scoring(model, its_task, objects, state, state["shared"]["model"])
                apply_attributes(attributes, model=model, task=task)
                return saved.evaluate(split)
            finally:
                load_for_scoring(model, task, {}, present, present["shared"]["model"])
                found.put_back()

    def history(self, tag: str) -> list[float]:
        """Returns each value that was logged under the tag, in order."""
        return [line[tag] for line in self._lines(tag)]

    def steps(self, tag: str) -> list[int]:
        """Returns the step of each value in `history`."""
        return [line["step"] for line in self._lines(tag)]

    def _lines(self, tag: str) -> list[dict[str, Any]]:
        lines = list(all_metrics(self._folder))
        if tag not in (logged := {name for line in lines for name in tags_of(line)}):
            raise UsageError(f"This run has not logged '{tag}'. {suggest(tag, logged)}")
        return [line for line in lines if tag in line]


def _state_of(model: nn.Module, task: Task | None = None, spared: Iterable[Tensor] = ()) -> State:
    """Returns a copy of the state on the host, as `load_for_scoring` takes it. `spared` tensors are not copied."""
    with modes.as_saved(model):
        shared = {"model": model.state_dict(), "buffers": Buffers(model).state_dict()}
        state = {"shared": shared, "ranks": [{"task": task.state_dict() if task else {}}]}
        return unpack(Copier().copy(pack(state, "The state"), spared))


def fit(
    *overrides: str,
    model: nn.Module | None = None,
    train: Any = None,
    valid: Any = None,
    test: Any = None,
    valid_sets: Mapping[str, Any] | None = None,
    held_out: Any = None,
    task: Task | None = None,
    update: Update | None = None,
    policies: Sequence[Policy] | Mapping[str, Policy] | None = None,
    config_dir: Path | str | None = None,
) -> Run:
    """Trains as src/train.py does with these overrides. Each object that is given takes the place of the config's."""
    objects = by_key(
        model=as_trained(model),
        train=train,
        valid=valid,
        test=test,
        valid_sets=valid_sets,
        held_out=held_out,
        task=task,
        update=update,
        policies=policies,
    )
    run = _fit(overrides, objects, config_dir)
    if model is not None and step_folders(RunFolder(run.path).checkpoints):
        _ = run.model  # This loads the weights now. The caller holds the object, so it must not change later.
    return run


def _fit(overrides: Sequence[str], objects: live.Objects, config_dir: Path | str | None) -> Run:
    arguments = _arguments(overrides, objects, config_dir)
    refuse_copies(arguments, shlex.join(sys.argv))
    invocation = Invocation(ROOT / "conf", ("steadytrain.fit",), called_at=time.time())
    if arguments.value("hydra.job.chdir"):
        invocation.trains_in_folder = arguments.is_on("hydra.job.chdir")
    first_values, script = FirstValues(objects.get("model")), load_script()
    with borrowed_process():
        # `_lending` adds each object's description, once it has taken back what an earlier run did to it.
        nodes = {key: live.node_of(content, {}) for key, content in objects.items()}
        config, secrets = load_config(arguments, invocation, nodes=nodes)
        processes = connect(timeout_in(config))
        path = Path(str(processes.on_main(lambda: config.get("run_dir") or invocation.new_folder)))
        with _lending(objects, config, RunFolder(path), script):
            job = Job(config, secrets, path, processes, invocation, first_values)
            job.execute(script.build)
    return Run(job.folder.path, None, objects, config["trainer"]["device"], trust=True)


def load(
    path: Path | str,
    checkpoint: str | int | None = None,
    *,
    model: nn.Module | None = None,
    train: Any = None,
    valid: Any = None,
    test: Any = None,
    valid_sets: Mapping[str, Any] | None = None,
    held_out: Any = None,
    task: Task | None = None,
    update: Update | None = None,
    policies: Sequence[Policy] | Mapping[str, Policy] | None = None,
    device: str = "auto",
    trust: bool = False,
) -> Run:
    """Opens a run. `checkpoint` is "best", "last" or any step; by default the best, if there is one.

    Pass again the objects that `fit` was given, where they are needed. A `model` gets the checkpoint's weights at
    once.
    """
    objects = by_key(
        model=as_trained(model),
        train=train,
        valid=valid,
        test=test,
        valid_sets=valid_sets,
        held_out=held_out,
        task=task,
        update=update,
        policies=policies,
    )
    run = Run(path, None if checkpoint is None else str(checkpoint), objects, device, trust)
    if model is not None:
        _ = run.model
    return run


def _arguments(overrides: Sequence[str], objects: live.Objects, config_dir: Path | str | None) -> Arguments:
    """Checks the overrides of `fit`, and adds those that the given objects imply."""
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise UsageError(
            f"Overrides are strings, as in 'seed=1', not {type(wrong[0]).__name__}. Pass objects by keyword."
        )
    if joined := [
        override for override in overrides if re.fullmatch(r"[^\s'\"{\[]+(\s+[+~]?[\w.@]+=\S+)+", override)
    ]:
        raise UsageError(
            f"Pass each override as a string of its own: {', '.join(map(repr, joined[0].split()))}."
        )
    arguments = Arguments.parse(list(overrides))
    keys = [key_of(override).rpartition("@")[2] for override in arguments.overrides]
    if arguments.flags or "replay" in keys:
        raise UsageError(
            f"fit takes overrides such as 'seed=1', not '{(arguments.flags or ['replay'])[0]}'. "
            "Sweeps and replays need the command line."
        )
    for key in keys:
        if replaced := [given for given in objects if f"{key}.".startswith(f"{given}.")]:
            raise UsageError(
                f"The override of {key} would have no effect, since {replaced[0]} is given as an object."
            )
    if not {"resume", "branch"} & set(keys):
        if any(key.startswith("data.") for key in objects) and not {"data", "experiment"} & set(keys):
            arguments.overrides.insert(0, "data=dataset")
        if "model" in objects:
            arguments.overrides.insert(0, "model=custom")
    if config_dir:
        arguments.flags += ["--config-dir", str(config_dir)]
    return arguments


@contextmanager
def _lending(objects: live.Objects, config: Config, folder: RunFolder, script: ModuleType) -> Iterator[None]:
    """Puts the objects into the config, and afterwards undoes what would mislead the next run that gets them."""
    if "model" in objects and config["parallel"]["_target_"].endswith("FullySharded"):
        raise UsageError(
            "parallel=fsdp would take your model object apart. Name its class in the config instead."
        )
    model = objects.get("model", nn.Module())
    live_objects.refuse_modes_left_by_a_run(model)
    if step_folders(folder.checkpoints) or config.get("branch"):  # the weights will be replaced too
        take_back(model)
    with suppress(UsageError):  # the folder may hold a run of another model, which the job refuses
        apply_attributes(folder.record().undriven, model=objects.get("model"))
    for key, content in sorted(objects.items(), key=lambda item: item[0] == "model"):
        renew(content)
        if key == "model" and lazy_names(model):  # its description has the shapes
            context = BuildContext(config, folder, Processes(), owns_process=False)
            seed_everything(config["seed"])
            (data := script.build_data(config, context)).prepare()
            context.facts |= data.facts()
            materialise(model, script.build_task(config, context), data, config)
        live.put(config, key, live.node_of(content, describe(key, content)))
    live_objects.note_trained(model)
    before = _state_of(model, spared=frozen_tensors(model))
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        with noting_changes(objects):
            yield
    finally:
        for parameter, flag in trainable.items():
            parameter.requires_grad, parameter.grad = flag, None
        if not step_folders(folder.checkpoints):  # so that repeating the call starts where this one did
            take_back(model)
            load_for_scoring(model, None, {}, before, before["shared"]["model"])
