"""Saves a run's state and restores it. runs/checkpoints.py decides when a checkpoint is due, and which are kept."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import filterfalse
from time import perf_counter
from typing import Any

from steadytrain.contracts import State, Task
from steadytrain.engine.averages import Averages
from steadytrain.engine.bindings import Bindings
from steadytrain.engine.frozen import FrozenTensors
from steadytrain.engine.probe import Probe
from steadytrain.engine.requests import Requests
from steadytrain.loggers.metrics import MetricsLog
from steadytrain.recorder.recorder import Recorder
from steadytrain.runs.best import is_withdrawn
from steadytrain.runs.catalog import read_rescored
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.record import Best
from steadytrain.runs.storage import remove_unused_frozen
from steadytrain.state.copying import Copier
from steadytrain.state.train_state import TrainState, own_part
from steadytrain.tensors import local_part


@dataclass
class Checkpointer:
    """Moves a `TrainState` to and from the run's folder and the recorder's ring of states in memory.

    Every process must call each method. `save` writes nothing until `start_saving` has been called.
    """

    state: TrainState
    checkpoints: Checkpoints
    _: KW_ONLY
    task: Task
    requests: Requests
    bindings: Bindings
    averages: Averages
    frozen: FrozenTensors
    recorder: Recorder
    probe: Probe
    metrics_log: MetricsLog
    watchers: Mapping[str, Any]  # the optimizers, schedulers and policies

    def __post_init__(self) -> None:
        self._progress, self._processes = self.state.progress, self.checkpoints.processes
        self._copier = Copier()
        self._is_saving = False
        self._before_saving: Callable[[], None] = lambda: None
        self._saved_position: tuple[Any, ...] | None = None
        self.last_saved: State | None = None  # in the copier's buffers, which the next save overwrites

    @property
    def best(self) -> Best | None:
        """The best score so far. Unlike `progress.best`, it counts a validation that cut an epoch short."""
        progress = self._progress
        provisional = progress.metrics if progress.is_cut_short else {}
        return self.checkpoints.criterion.best_with(progress.best, provisional, progress.step)

    def weights_are_finite(self) -> bool:
        """Returns whether the trained weights are finite in every process, and so worth scoring and saving."""
        weights = filterfalse(self.frozen.holds, self.state.model.parameters())
        return not self._processes.any(not all(local_part(weight).isfinite().all() for weight in weights))

    # Saving

    def start_saving(self, before_saving: Callable[[], None]) -> None:
        """Turns `save` on, and opens the run's logs. `before_saving` will be called before each checkpoint's write.

        Until then the folder is untouched, so a start that is refused changes nothing.
        """
        self._is_saving, self._before_saving = True, before_saving
        self.rewind_metrics()

    def live_state(self) -> State:
        """Returns the state with stand-ins for frozen tensors. It aliases the rest: copy it before the next step."""
        return self.frozen.set_apart(self.state.state_dict())

    def between_steps(self) -> None:
        """Saves if that has been asked for, and gives the recorder its copy when one is due."""
        if self.requests.save:
            self.save()
        elif self._is_saving and self._copier.is_new:
            # Allocates the buffers that a save copies into, so that the first save is as quick as the rest. It waits
            # until now because the first step creates the optimizers' state.
            self._copier.reserve(self.live_state())
        self.recorder.snapshot_if_due(self._progress.step, self.live_state)

    def save(self) -> None:
        """Saves the state unless it is saved already. It waits only for a copy in memory, which a thread writes."""
        self._save(if_wanted=self._is_saving and self._saved_position != self._progress.position)

    def save_now(self) -> None:
        """Saves, even before `start_saving`, and waits until the checkpoint is on disk."""
        self._save(if_wanted=True)
        self.checkpoints.wait()

    def _save(self, if_wanted: bool) -> None:
        started, progress, self.requests.save = perf_counter(), self._progress, False
        self.checkpoints.check_folder()  # This also waits for the last write, whose buffers the copier reuses.
        if not if_wanted:
            return
        statistics = self.averages.statistics_to_save(progress.step)
        state = self.live_state()
        state["shared"]["averages"] |= statistics
        self.last_saved = state = self._copier.copy(state)
        state["shared"]["revision"] = self.requests.revision
        rollback_steps = self.recorder.add_to_checkpoint(state, progress.step)
        summary = {
            "step": progress.step,
            "epoch": progress.latest_epoch,
            "metrics": progress.metrics_now,
            "cut_short": progress.is_cut_short,
            "validation_due": progress.validation_due,
            "best": self.best,
            "attributes": self.bindings.attributes(),
        }
        self._before_saving()
        self.checkpoints.save(state, summary, self.metrics_log.sync, rollback_steps)
        self._saved_position = progress.position
        self.state.timing.checkpoint += perf_counter() - started

    def overwrite_folder(self) -> None:
        """Makes the present state the folder's latest, in place of any later checkpoints and logged lines."""
        # The checkpoint comes first: until it has replaced the later ones, a resume needs their metrics.
        self._save(if_wanted=self._is_saving)
        self.checkpoints.wait()
        self.rewind_metrics()

    def rewind_metrics(self) -> None:
        """Cuts the logs back to the lines that belong to the present state's past."""
        if self._is_saving and self._processes.is_main:
            self.checkpoints.wait()  # A save in progress syncs the files that the rewind closes.
            self.metrics_log.rewind(self._progress.has_logged, self._progress.step)

    def close(self) -> None:
        """Waits for any write, closes the logs, and deletes the files of frozen tensors that no checkpoint needs."""
        self.checkpoints.close()
        self.metrics_log.close()
        if self._processes.is_main:  # A start that was refused takes away only what it wrote itself.
            remove_unused_frozen(self.checkpoints.folder, None if self._is_saving else self.frozen.written)

    # Restoring

    def restore(self, state: State) -> None:
        """Loads a state that is in memory into the run's objects, and leaves `state` itself untouched."""
        progress, folder = self._progress, self.checkpoints.folder
        self.state.load_state_dict(state)
        self.averages.forget()
        self.bindings.drive_all()
        # The state's best score no longer holds if a resume has chosen another `checkpoint.metric`, or if changed code
        # has scored the checkpoints anew. The best of the kept checkpoints then takes its place.
        ranking = str(self.checkpoints.criterion)
        if progress.ranking != ranking or is_withdrawn(progress.best, folder):
            progress.ranking, progress.best = ranking, self.checkpoints.best_record()
        # Early stopping and the like remember scores too, and must not compare the old code's with the new code's.
        if progress.step <= read_rescored(folder)["step"]:
            for watcher in self.watchers.values():
                if hasattr(watcher, "forget_scores"):
                    watcher.forget_scores()

    def load(self, saved: State) -> None:
        """Restores a state that was read from disk, where it has a part for each process that saved it."""
        state = own_part(saved, self._processes)
        has_same_config = state["shared"].get("revision") == self.requests.revision
        if not has_same_config:
            self.probe.distrust_saved_findings()
        self.restore(state)
        if "task" not in state["rank"]:  # The task's carried state was for another number of processes.
            self.task.reset()
        self.recorder.take_from_checkpoint(state, has_same_config)
        self._saved_position = self._progress.position

    def load_latest(self) -> None:
        """Restores the newest sound checkpoint, if the run has saved one."""
        if saved := self.checkpoints.load_latest():
            self.load(saved)

    def roll_back(self) -> None:
        """Goes back to the recorder's state from before the current step, in memory and on disk."""
        self.restore(self.recorder.roll_back(self._progress.step + 1))
        self.overwrite_folder()
