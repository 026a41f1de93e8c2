"""Moves a run's state to and from checkpoints and the recorder's ring."""

from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from steadytrain.contracts import Scalars, State
from steadytrain.engine.hyperparameters import Hyperparameters
from steadytrain.engine.progress import Progress, Timing
from steadytrain.engine.recorder import Ledger, Recorder
from steadytrain.engine.state import Registry, own_part
from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.metrics import MetricsLog
from steadytrain.runs.snapshots import Copier, snapshot


@dataclass(kw_only=True)
class Keeper:
    registry: Registry
    checkpoints: Checkpoints
    metrics_log: MetricsLog
    hyperparameters: Hyperparameters
    recorder: Recorder | None
    progress: Progress
    timing: Timing
    ledger: Ledger
    revision: int
    _copier: Copier = field(default_factory=Copier)
    _saved: Any = None

    def __post_init__(self) -> None:
        self.progress.ranking = self._ranking = f"{self.checkpoints.mode} {self.checkpoints.metric}"

    @property
    def _position(self) -> tuple[Any, ...]:
        return self.progress.step, self.progress.phase, self.progress.metrics_step, self.progress.stop_reason

    def load(self, saved: State) -> None:
        """Loads a state from disk."""
        processes = self.checkpoints.processes
        state = own_part(saved, processes)
        self.registry.load_state_dict(state)
        vars(self.ledger).update(state["shared"].get("ledger", {}))
        # Rolling back past a change of config would apply it to steps that were taken without it.
        if self.recorder and "anchor" in state["rank"] and state["shared"]["revision"] == self.revision:
            anchor = {part: state[part]["anchor"] for part in ("shared", "rank")}
            self.recorder.ring[anchor["shared"]["progress"]["step"]] = anchor
        self._rank_as_configured()
        self._saved = self._position

    def _rank_as_configured(self) -> None:
        """After a resume has changed the criterion, only the kept checkpoints can compete."""
        if self.progress.ranking != self._ranking:
            self.progress.ranking, self.progress.best = self._ranking, self.checkpoints.best_record()

    def drive(self) -> None:
        """Puts every value policy's value in force, as a loaded state or a new epoch needs."""
        progress = self.progress
        self.hyperparameters.drive(progress.latest_epoch, max(1, progress.step), self.hyperparameters.names)

    def remember(self, first: bool = False) -> None:
        if self.recorder and (first or self.recorder.wants_state(self.progress.step)):
            self.recorder.keep(self.progress.step, self.registry.state_dict(), first)

    def best_with(self, metrics: Scalars, step: int) -> dict[str, Any] | None:
        """The best record, if these metrics of this step are counted in."""
        best, metric = self.progress.best, self.checkpoints.metric
        if metric in metrics and self.checkpoints.is_better(metrics[metric], best and best["value"]):  # type: ignore[arg-type]
            return {"metric": metric, "value": metrics[metric], "step": step}
        return best

    @property
    def best(self) -> dict[str, Any] | None:
        progress = self.progress
        return self.best_with(progress.metrics, progress.step) if progress.is_cut_short else progress.best

    def save(self) -> None:
        started, progress = perf_counter(), self.progress
        self.checkpoints.check_folder()  # also waits until the copier's buffers are free
        if self._saved == self._position:
            return
        state = self._copier.copy(self.registry.state_dict())
        state["shared"]["ledger"] = snapshot(vars(self.ledger))
        state["shared"]["revision"] = self.revision
        reachable = []
        if self.recorder and (anchor := self.recorder.anchor(progress.step)) is not None:
            reachable = [step for step in self.recorder.ring if step >= anchor]
            for part in ("shared", "rank"):
                state[part]["anchor"] = self.recorder.ring[anchor][part]
        summary = {
            "step": progress.step,
            "epoch": progress.latest_epoch,
            "metrics": dict(progress.metrics) if progress.metrics_step == progress.step else {},
            "cut_short": progress.is_cut_short,
            "best": self.best,
            "attributes": self.hyperparameters.attributes(),
        }
        self.checkpoints.save(state, summary, self.metrics_log.sync, reachable)
        self._saved = self._position
        self.timing.checkpoint += perf_counter() - started

    def roll_back(self, step: int) -> None:
        assert self.recorder is not None
        self.registry.load_state_dict(self.recorder.ring[self.recorder.roll_back(step, self.ledger)])
        self.drive()
        self._rank_as_configured()
        # The checkpoint first: until it has replaced the later ones, a resume needs their metrics.
        self._saved = None
        self.save()
        self.checkpoints.wait()
        self.rewind_metrics()

    def rescue(self) -> None:
        """Puts the state and the metrics into a folder that has neither."""
        self.metrics_log.rescue()
        self._saved = None
        self.save()
        self.checkpoints.wait()
        self.rewind_metrics()

    def rewind_metrics(self) -> None:
        if self.checkpoints.processes.is_main:
            self.checkpoints.wait()
            self.metrics_log.rewind(self.progress.step, self.progress.epoch + self.progress.is_cut_short)
