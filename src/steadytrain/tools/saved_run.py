"""Rebuilds a run's data, task and model from its folder."""

import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from steadytrain.app import live
from steadytrain.app.building import build
from steadytrain.app.checking import resolve
from steadytrain.app.cuts import settle_splits
from steadytrain.app.keeping_code import name_changes
from steadytrain.app.pretrained import offered_source
from steadytrain.app.secrets import Secrets
from steadytrain.app.trust import read_trusted
from steadytrain.app.weights import Weights, naming_misfits, weights_in
from steadytrain.arrays import save_arrays
from steadytrain.contracts import BatchStream, Output, Shard, State, Task
from steadytrain.engine import Parallel
from steadytrain.engine.bindings import apply_attributes
from steadytrain.engine.determinism import naming_nondeterminism
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.hardware import choose_device, configure_torch, using_tf32
from steadytrain.engine.probe import Probe
from steadytrain.engine.state import dataset_key, load_for_scoring, scored_objects
from steadytrain.errors import UsageError, suggest
from steadytrain.processes import Processes
from steadytrain.randomness import seed_everything
from steadytrain.redaction import redacted_values
from steadytrain.runs import RunFolder
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.folder import step_name
from steadytrain.runs.storage import read_manifest, read_state
from steadytrain.state.attributes import Attributes
from steadytrain.state.loans import noting_changes, take_back

log = logging.getLogger(__name__)


class _NoTask(Task):
    """Stands in for a live task that `load` was not given."""

    def step(self, model: Any, batch: Any) -> Output:
        raise live.not_given(["task"], "load")


class SavedRun:
    """A run's data, task and model, ready to take a checkpoint's weights and to be scored."""

    def __init__(
        self,
        path: Path | str,
        device: str = "auto",
        threads: int | None = None,
        trust: bool = False,
        data_path: str | None = None,
        objects: live.Objects | None = None,
    ) -> None:
        """`objects` come from `load`, whose caller owns the process."""
        self.folder = RunFolder.existing(path, trust)
        self._has_new_code = name_changes(
            self.folder, "" if objects is not None else "For the code that it kept, add --saved-code."
        )
        self.config = read_trusted(
            self.folder.standing_config,
            self.folder.path,
            trust,
            "--trust" if objects is None else "trust=True",
        )
        if self.folder.is_config_edited():
            log.warning("%s has been edited. That counts once a resume has applied it.", self.folder.config)
        self._read_secrets()
        if data_path:
            if "path" not in self.config["data"]:
                raise UsageError(
                    "--data-path does not apply: this run's data has no data.path. To tell a run where a dataset has "
                    "moved, resume it with that dataset's key."
                )
            self.config["data"]["path"] = data_path
        record = self.folder.record()
        self._provenance = record.get("provenance", {})
        # The thread count decides the order of additions, and so the last digits.
        threads = threads or (record.get("resumes") or [self._provenance])[-1].get("threads")
        self._settings = threads, self.config["trainer"]["deterministic"], objects is None
        configure_torch(*self._settings)
        seed_everything(self.config["seed"])
        self._task_class: str = self.config["task"].get("_live_") or self.config["task"]["_target_"]
        facts = self._put_objects(objects or {})
        self.pretrained = offered_source(self.config, self.folder.checked_data())
        self.data = build("data", self.config["data"], **self.pretrained)
        settle_splits(self.data, self.config, Processes(), self.folder, is_own=True, refuses=False)
        try:
            self.data.restore(self.folder.data)
        except FileNotFoundError as error:
            if not Path(error.filename or "").is_relative_to(self.folder.data):
                raise
            raise UsageError(f"{error.filename} is missing: the run never began, or is not whole.") from error
        facts |= self.data.facts()
        self.task = build("task", self.config["task"], **facts)
        seed_everything(self.config["seed"])  # as the run did: a model may draw what it does not save
        self.model = build("model", self.config["model"], **facts, **self.pretrained)
        self._parallel = Parallel(Processes())
        self._parallel.distribute(
            self.model, self.task, choose_device(device, "--device" if objects is None else "device")
        )
        self.model.eval()
        self._findings: State | None = None  # of the run's probe, if they hold for this code

    def _read_secrets(self) -> None:
        """Only those of the parts that are built here."""
        cfg = OmegaConf.create(self.config)
        Secrets(cfg)
        self.config |= {key: resolve(cfg[key]) for key in ("data", "task", "model", "metrics") if cfg[key]}

    def _put_objects(self, objects: live.Objects) -> dict[str, Any]:
        """Returns the facts of a live training set. What is not given has a stand-in, until it is needed."""
        saved = live.descriptions(self.config)
        self._absent, self._given = saved.keys() - objects.keys(), objects
        self._has_live_data = any(key.startswith("data.") for key in {*saved, *objects})
        self._has_live_task, self._descriptions = "task" in {*saved, *objects}, saved
        if "model" in self._absent:
            raise live.not_given(["model"], "load")
        if "model" in objects:
            live.renew(objects["model"])
        stand_ins = {key: _NoTask() if key == "task" else range(2**31) for key in self._absent}
        for key, content in (stand_ins | dict(objects)).items():
            live.put(self.config, key, live.node_of(content, {}))
        return dict(saved.get("data.train", {}).get("facts", {}))

    @property
    def objects(self) -> dict[str, Any]:
        return scored_objects(self.model, self.task, self.data)

    def load(self, checkpoint: Checkpoint, weights: Weights = "scored") -> State:
        """Returns the state that it has read."""
        task = None if self._has_live_task else self.task  # its owner may use it for another run
        saved = read_state(checkpoint.path, lazily=True)
        self._findings = None if self._has_new_code or self._has_live_task else saved["shared"].get("probe")
        own = {key: one for key, one in self.objects.items() if key == "model" or key not in self._given}
        for one in own.values():
            take_back(one)
        with naming_misfits(str(checkpoint.path)), noting_changes(own):
            load_for_scoring(self.model, task, own, saved, weights_in(saved, weights))
            apply_attributes(read_manifest(checkpoint.path)["attributes"], model=self.model, task=task)
        return saved

    @property
    def has_its_task(self) -> bool:
        """The class that the run had, and not another that `load` was given."""
        if "task" not in self._given:
            return "task" not in self._absent
        name = type(self.task).__qualname__
        return self._task_class.rpartition(".")[2] == name.rpartition(".")[2]

    def check_split(self, split: str) -> None:
        if split not in self.data.splits:
            raise UsageError(f"This run's data has no {split} split. {suggest(split, self.data.splits)}")
        key = dataset_key(split)
        is_cut = split == "valid" and getattr(self.data, "is_cut", False)
        if needed := self._absent & {"task", key, *(("data.train", "data.held_out") if is_cut else ())}:
            raise live.not_given(sorted(needed), "load")
        if not self.data.is_restored(split):
            self.data.prepare(self.folder.data)
        if key in self._given:
            if self._descriptions.get(key) not in (None, live.describe(key, self._given[key])):
                log.warning("This is not the %s set that the run had, so the scores do not compare.", split)
            return
        found: Any = redacted_values(self.data.checksums())
        saved: Any = redacted_values(self._provenance.get("data_checksums", found))
        if self._has_live_data:  # of which the other splits may be stand-ins
            found, saved = found.get(split), saved.get(split)
        if found != saved:
            raise UsageError(
                f"The data has changed since {self.folder.path} was trained, so its scores would not compare."
            )

    def move_to(self, device: torch.device) -> None:
        self.model.to(device)
        self.task.to(device)

    def rounding(self) -> AbstractContextManager[None]:
        """The run's `trainer.tf32`."""
        return using_tf32(self.config["trainer"].get("tf32"))

    def autocast(self) -> Any:
        return self._parallel.autocast(self.config["trainer"]["precision"])

    def evaluate(self, split: str, arrays_of_step: int | None = None) -> dict[str, float]:
        """Scores the loaded weights, and saves their arrays if a step number is given for the file."""
        configure_torch(*self._settings)
        evaluator = Evaluator(
            self._parallel,
            self.config["trainer"]["precision"],
            self.config["metrics"],
            Attributes(self.objects),
        )
        stream, probe = (
            self.data.stream(split, self.config["seed"], Shard()),
            Probe(evaluator, self.data, self.config["seed"]),
        )
        start = stream.position()

        def rewound() -> BatchStream:
            stream.load_state_dict(start)
            return stream

        if self._findings:
            probe.load_state_dict(self._findings)
        try:
            with self.rounding(), naming_nondeterminism(set()):
                probe.check_evaluation(split, rewound)
                evaluation = evaluator.run(
                    split, rewound().one_pass(), keep_arrays=arrays_of_step is not None
                )
                assert evaluation is not None
                probe.check_unproven(split, rewound, evaluation.metrics)
        finally:
            stream.close()
        if arrays_of_step is not None:
            save_arrays(
                self.folder.path / "arrays" / split / f"{step_name(arrays_of_step)}.npz", evaluation.arrays
            )
        return evaluation.metrics
