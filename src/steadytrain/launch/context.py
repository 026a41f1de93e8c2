"""`BuildContext`, which gives src/train.py the folder, the device and the data's facts while it builds a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from steadytrain.config import live
from steadytrain.config.arguments import Arguments
from steadytrain.config.components import Config, entries
from steadytrain.config.defaults import built_by, fill_in
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import load_config
from steadytrain.config.resolvers import PRETRAINED
from steadytrain.contracts import Data, Shard, Task
from steadytrain.engine import Trainer, lifecycle
from steadytrain.engine.requests import Signals
from steadytrain.errors import UsageError, import_optional
from steadytrain.files.redaction import redacted_values
from steadytrain.hardware import devices
from steadytrain.hardware.determinism import naming_nondeterminism
from steadytrain.hardware.parallel import Parallel
from steadytrain.hardware.processes import Processes, under_torchrun
from steadytrain.hardware.randomness import seed_everything
from steadytrain.launch import edits
from steadytrain.launch.fingerprints import fingerprint_of_data, listed
from steadytrain.launch.initial_weights import find_origin, load_initial
from steadytrain.launch.script import ROOT
from steadytrain.launch.splits import settle_splits
from steadytrain.runs import RunFolder
from steadytrain.state import modes
from steadytrain.state.fingerprint import differences, of_data
from steadytrain.state.packing import copied
from steadytrain.tensors import to_device

Builder = Callable[[Config, "BuildContext"], Any]  # `build`, `build_data` and the like, in src/train.py


class BuildContext:
    """The `context` argument of src/train.py's functions. They may read these attributes:

    - `data`, `task` and `model`, each once it is built, and the data's `facts`;
    - `device`, `processes` and the run's `folder`.

    Each subclass builds a run for one purpose: `Job` to train it, `ScratchRun` to rerun it, `SavedRun` to score it.
    """

    refuses_overlap = True  # whether held-out samples that are also in the training set are an error

    def __init__(self, config: Config, folder: RunFolder, processes: Processes, owns_process: bool) -> None:
        self.config, self.folder, self.processes = {**config, "run_dir": str(folder.path)}, folder, processes
        self.owns_process = owns_process  # false in `fit` and `load`, which run in their caller's process
        self.device = torch.device("cpu")  # until `built` has chosen
        self.facts: dict[str, Any] = {}  # such as `vocab_size`, once the data has been read
        self.signals = Signals(may_exit=owns_process)
        self.revision = 0  # how often resumes have changed the config
        self.past: RunFolder | None = None  # the earlier run whose vocabulary and data checksums apply
        self.has_state = False  # the weights will come from a checkpoint of `past`
        self.initial_weights: Path | None = None  # the checkpoint or file that `init_from` has loaded
        self.nondeterministic: set[str] = set()  # operations that have run without a deterministic kernel

    @contextmanager
    def built(self, build: Builder) -> Iterator[Trainer]:
        """Yields the trainer that `build` makes, with the config's torch settings in force, and then closes it."""
        settings = self.config["trainer"]
        devices.configure_torch(settings["threads"], settings["deterministic"], self.owns_process)
        self.device = devices.choose_device(settings["device"])
        with edits.config_unchanged(self.config, "build"):
            trainer = build(self.config, self)
        try:
            edits.refuse_other_builders(build, self._builders)
            self._as_built.check_trainer(trainer)
            with devices.using_tf32(trainer.config.tf32), naming_nondeterminism(self.nondeterministic):
                yield trainer
        finally:
            lifecycle.close(trainer)

    def prepare(
        self, build_data: Builder, build_task: Builder, build_model: Builder
    ) -> tuple[Data, Task, nn.Module]:
        """Returns the data, the task and the model, made in the same way for training and for every tool."""
        self._builders = {"build_data": build_data, "build_task": build_task, "build_model": build_model}
        if self.owns_process and not self.has_state:
            edits.refuse_names_in_main(self.config)
        self.prepare_data(build_data)
        self.task: Task = self._given_or_built("task", build_task)
        # Seeding again keeps the weights from depending on how many random numbers the data drew.
        seed_everything(self.config["seed"])
        self.model: nn.Module = self._given_or_built("model", build_model)
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"model._target_ must give a torch.nn.Module, not {type(self.model).__name__}.")
        if not self.has_state and live.content_of(self.config["model"]) is None:
            self.task.check_model(self.model, edits.configured_part(self.config, self.model))
        self._initialise_model(build_task)
        self._remember_as_built()
        return self.data, self.task, self.model

    def distribute(self, parallel: Parallel) -> None:
        """Has `parallel` move the model and the task to the device, and wrap them for several processes."""
        self.refuse_changes()
        parallel.distribute(self.model, self.task, self.device)
        self._remember_as_built(edits.lends_model(self.config))  # The components are made next.

    def refuse_changes(self) -> None:
        """Raises if `build` has changed the data, the task or the model, which the tools would not see."""
        self._as_built.check_attributes()

    def _remember_as_built(self, is_model_lent: bool = False) -> None:
        self._as_built = edits.AsBuilt(self.data, self.task, self.model, is_model_lent)

    def prepare_data(self, build_data: Builder) -> None:
        """Builds the data, has it read its sources, and notes its facts."""
        seed_everything(self.config["seed"])
        self.data: Data = self._call("build_data", build_data)
        if not isinstance(self.data, Data):
            raise UsageError(
                "data._target_ must be a steadytrain.contracts.Data. For a torch Dataset, use data=dataset."
            )
        self._read_data()
        self.facts |= self.data.facts()

    def _given_or_built(self, key: str, build_part: Builder) -> Any:
        """Returns the live object that `fit` or `load` was given for `key`, as it is, or else builds one."""
        given = live.content_of(self.config[key])
        return self._call(f"build_{key}", build_part) if given is None else given

    def _call(self, name: str, build_part: Builder) -> Any:
        with edits.config_unchanged(self.config, name):
            return build_part(self.config, self)

    @cached_property
    def pretrained(self) -> dict[str, Any]:
        """The keyword that tells the data and the model where model=hf comes from. It is empty for other models."""
        model, task = self.config["model"], self.config["task"]
        if model.get("_target_") != PRETRAINED:
            return {}
        classifies = "_target_" in task and getattr(built_by("task", task), "domain", None) == "samples"
        saved = self._saved_data if self.has_state else None
        source = import_optional("huggingface.source", "model=hf").Source
        return {"pretrained": source(model.get("name"), model.get("revision"), saved, classifies)}

    @cached_property
    def _saved_data(self) -> Path | None:
        """The data folder of the run that gives the vocabulary, with its checksums verified, or None."""
        return source.checked_data() if (source := self._vocabulary_source()) else None

    def _vocabulary_source(self) -> RunFolder | None:
        """Returns the run whose vocabulary the weights were trained with, or None for new weights."""
        if self.has_state:
            return self.past
        return origin.run if (origin := find_origin(self.config)) else None

    def _read_data(self) -> None:
        """Has the data read its sources, and compares their checksums with those that the earlier run recorded."""
        data, saved_data, earlier = self.data, self._saved_data, self._vocabulary_source()
        settle_splits(data, self.config, self.processes, earlier, earlier is self.past, self.refuses_overlap)
        data.prepare(saved_data)
        found = redacted_values(data.checksums())  # A checksum may be made from an address.
        recorded = self.past.record().data_checksums if self.past else None
        saved = found if recorded is None else redacted_values(recorded)
        if changed := sorted(name for name in {*saved, *found} if saved.get(name) != found.get(name)):
            where = f" in {path}" if (path := self.config["data"].get("path")) else ""
            self._meet_changed_data(f"{', '.join(changed)}{where}")
        self._compare_fingerprints()

    def _meet_changed_data(self, parts: str) -> None:
        """Refuses data whose `parts` have changed since the run began. A subclass may allow that."""
        raise UsageError(
            f"The data has changed since this run began: {parts}.\n"
            "Put the original back, or choose another run_dir. To start from these weights there, add init_from=RUN."
        )

    def _compare_fingerprints(self) -> None:
        """Does nothing here. A subclass compares the run's inputs with the fingerprint that was recorded."""

    def _initialise_model(self, build_task: Builder) -> None:
        """Gives lazy modules their shapes, and loads the weights of `init_from` unless a checkpoint will follow."""
        if lazy_names(self.model):
            # A second task is built for this, since a dry run may change the task.
            materialise(self.model, self._given_or_built("task", build_task), self.data, self.config)
        if not self.has_state and (origin := find_origin(self.config)):
            self.initial_weights = load_initial(self.model, origin, self.config.get("init_skip"))


class ScratchRun(BuildContext):
    """Builds a run in a scratch folder and without trackers, in order to rerun or check it."""

    refuses_overlap = False  # `check` reports it, among its other findings

    def __init__(
        self,
        config: Config,
        scratch: Path,
        processes: Processes,
        *,
        past: RunFolder | None = None,
        has_state: bool = False,
        revision: int = 0,
        owns_process: bool = True,
        allows_changed_data: bool = False,
    ) -> None:
        super().__init__({**config, "logger": {}}, RunFolder(scratch), processes, owns_process)
        self.folder.path.mkdir(parents=True, exist_ok=True)  # A policy may write there.
        self.past, self.has_state, self.revision = past, has_state, revision
        self._allows_changed_data = allows_changed_data
        self.changed_data: str | None = (
            None  # names what differs from the past run's data, if that is allowed
        )

    def _vocabulary_source(self) -> RunFolder | None:
        return self.past or super()._vocabulary_source()

    def _meet_changed_data(self, parts: str) -> None:
        if not self._allows_changed_data:
            super()._meet_changed_data(parts)
        self.changed_data = parts

    def _compare_fingerprints(self) -> None:
        before = self.past.record().fingerprint if self.past and self._allows_changed_data else None
        if before and not self.changed_data:
            changes = differences(of_data(before), fingerprint_of_data(self.config, self.data))
            self.changed_data = listed(changes) or None


def scratch_config(command: str, arguments: Arguments) -> Config:
    """Composes the config of a new run, of which a command takes a few steps in one process."""
    if under_torchrun():
        raise UsageError(f"{command} runs in one process. Start it without torchrun.")
    invocation = Invocation(ROOT / "conf", ("steadytrain", command))
    config, _ = load_config(arguments, invocation)
    fill_in(config, None, invocation.overridden)
    config["parallel"] = {"_target_": "steadytrain.engine.Parallel"}
    config["trainer"]["compile"] = False  # which would take longer than all else, and hide the modules
    return config


def lazy_names(model: nn.Module) -> list[str]:
    """Returns the names of the parameters and buffers that have no shape yet."""
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


def materialise(model: nn.Module, task: Task, data: Data, config: Config) -> None:
    """Gives lazy modules their shapes, which optimizers and DDP need, by a dry run on the first batch."""
    device = next(model.parameters()).device
    stream, state = data.stream("train", config["seed"], Shard()), copied(task.state_dict())
    try:
        batch = to_device(next(stream).data, device)
    finally:
        stream.close()
    task.to(device)
    with modes.evaluating(model), torch.enable_grad():  # A gradient penalty needs a graph.
        for method in ("step", *(f"{name}_loss" for name in entries(config, "optimizers"))):
            if lazy_names(model) and hasattr(task, method):
                getattr(task, method)(model, batch)
    task.load_state_dict(state)
    if names := lazy_names(model):
        raise UsageError(
            f"model.{names[0]} is lazy, and a pass in eval mode does not reach it. Give that layer its sizes."
        )
