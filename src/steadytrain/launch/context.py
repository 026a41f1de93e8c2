"""What src/train.py is handed while it builds a run: the folder, the device, and what follows from the data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from steadytrain.config import live
from steadytrain.config.components import Config, entries
from steadytrain.config.defaults import built_by
from steadytrain.config.resolvers import PRETRAINED
from steadytrain.contracts import Data, Shard, Task
from steadytrain.engine import Trainer, lifecycle
from steadytrain.engine.requests import Signals
from steadytrain.errors import UsageError, import_optional
from steadytrain.files.redaction import redacted_values
from steadytrain.hardware import devices
from steadytrain.hardware.determinism import naming_nondeterminism
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import seed_everything
from steadytrain.launch.fingerprints import fingerprint_of_data, listed
from steadytrain.launch.initial_weights import find_origin, load_initial
from steadytrain.launch.splits import settle_splits
from steadytrain.runs import RunFolder
from steadytrain.state import modes
from steadytrain.state.fingerprint import differences, of_data
from steadytrain.state.packing import copied
from steadytrain.tensors import to_device

Builder = Callable[[Config, "BuildContext"], Any]  # one of the functions of src/train.py


class BuildContext:
    """The surroundings in which a run is built. `Job` trains the run, `ScratchRun` reruns it, and `SavedRun` scores it."""

    refuses_overlap = True  # between the training set and a held-out one

    def __init__(self, config: Config, folder: RunFolder, processes: Processes, owns_process: bool) -> None:
        self.config, self.folder, self.processes = {**config, "run_dir": str(folder.path)}, folder, processes
        self.owns_process = owns_process  # false in `fit` and `load`, which borrow their caller's
        self.device = torch.device("cpu")  # until `built` has chosen
        self.facts: dict[str, Any] = {}  # what the data says of itself, once it has been read
        self.signals = Signals(may_exit=owns_process)
        self.revision = 0  # how often resumes have changed the config
        self.past: RunFolder | None = None  # the run whose vocabulary and data checksums hold
        self.has_state = False  # the weights will come from one of its checkpoints
        self.initial_weights: Path | None = None  # where `init_from` has led
        self.nondeterministic: set[str] = set()  # operations that have run without a deterministic kernel

    @contextmanager
    def built(self, build: Builder) -> Iterator[Trainer]:
        """Has src/train.py's `build` make the trainer, with torch's settings in force, and closes it afterwards."""
        settings = self.config["trainer"]
        devices.configure_torch(settings["threads"], settings["deterministic"], self.owns_process)
        self.device = devices.choose_device(settings["device"])
        trainer = build(self.config, self)
        try:
            for name in ("data", "task", "model"):
                if getattr(trainer, name) is not getattr(self, name):
                    raise UsageError(
                        f"`build` in src/train.py replaces the {name}, which `evaluate` and the other tools would "
                        f"not see. Make that change in `build_{name}`."
                    )
            with devices.using_tf32(trainer.config.tf32), naming_nondeterminism(self.nondeterministic):
                yield trainer
        finally:
            lifecycle.close(trainer)

    def prepare(
        self, build_data: Builder, build_task: Builder, build_model: Builder
    ) -> tuple[Data, Task, nn.Module]:
        """Returns the data, the task and the model, made in the same way for training and for every tool."""
        self.prepare_data(build_data)
        self.task: Task = self._given_or_built("task", build_task)
        seed_everything(
            self.config["seed"]
        )  # Again, so that the weights do not depend on what the data drew.
        self.model: nn.Module = self._given_or_built("model", build_model)
        if not isinstance(self.model, nn.Module):
            raise UsageError(f"model._target_ must give a torch.nn.Module, not {type(self.model).__name__}.")
        self._initialise_model(build_task)
        return self.data, self.task, self.model

    def prepare_data(self, build_data: Builder) -> None:
        """Builds the data, has it read its sources, and notes its facts."""
        seed_everything(self.config["seed"])
        self.data: Data = build_data(self.config, self)
        if not isinstance(self.data, Data):
            raise UsageError(
                "data._target_ must be a steadytrain.contracts.Data. For a torch Dataset, use data=dataset."
            )
        self._read_data()
        self.facts |= self.data.facts()

    def _given_or_built(self, key: str, build_part: Builder) -> Any:
        """An object that was handed to `fit` or `load` is finished already, and is used as it is."""
        given = live.content_of(self.config[key])
        return build_part(self.config, self) if given is None else given

    @cached_property
    def pretrained(self) -> dict[str, Any]:
        """For model=hf, the `pretrained` argument of the data and the model, which says where that model comes from."""
        model, task = self.config["model"], self.config["task"]
        if model.get("_target_") != PRETRAINED:
            return {}
        classifies = "_target_" in task and getattr(built_by("task", task), "domain", None) == "samples"
        saved = self._saved_data if self.has_state else None
        source = import_optional("huggingface.source", "model=hf").Source
        return {"pretrained": source(model.get("name"), model.get("revision"), saved, classifies)}

    @cached_property
    def _saved_data(self) -> Path | None:
        """The checked data folder of the run whose vocabulary holds, if there is one."""
        return source.checked_data() if (source := self._vocabulary_source()) else None

    def _vocabulary_source(self) -> RunFolder | None:
        if self.has_state:
            return self.past
        return origin.run if (origin := find_origin(self.config)) else None

    def _read_data(self) -> None:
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
        raise UsageError(
            f"The data has changed since this run began: {parts}.\n"
            "Put the original back, or choose another run_dir. To start from these weights there, add init_from=RUN."
        )

    def _compare_fingerprints(self) -> None:
        """A subclass compares what the run is built from with what it was built from before."""

    def _initialise_model(self, build_task: Builder) -> None:
        if lazy_names(self.model):
            # With a task of its own, since a dry run may change one.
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
        self.changed_data: str | None = None  # the parts that are not the past run's, if that is allowed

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


def lazy_names(model: nn.Module) -> list[str]:
    """Returns the names of the parameters and buffers that have no shape yet."""
    return [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_lazy(tensor)]


def materialise(model: nn.Module, task: Task, data: Data, config: Config) -> None:
    """Gives lazy modules their shapes, by a dry run on the first batch. An optimizer or DDP could not take them without."""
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
