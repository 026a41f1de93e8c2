"""Logs and plots memory, and warns when it keeps growing."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from time import monotonic

import psutil
import torch

from steadytrain.contracts import EpochFinished, Policy, Reply, RunFinished, RunStarted, StepFinished
from steadytrain.contracts.settings import Count, Positive
from steadytrain.files.painter import Painter

log = logging.getLogger(__name__)

_MEGABYTE = 2**20
_PLOTTED_POINTS = 1000
_STEPS_BETWEEN_CHECKS = 1000  # within a long epoch


@dataclass
class Memory(Policy):
    """Logs and plots memory use, and warns if it keeps growing. It saves no state: the numbers are this process's."""

    plot_seconds: Positive = 60.0
    growth_checks: Count = 5  # warn after growth at this many checks in a row
    growth_megabytes: Positive = 100.0  # that comes to this much in all

    untracked = (
        "_process",
        "_points",
        "_stride",
        "_seen",
        "_levels",
        "_warned",
        "_painter",
        "_plot_due",
        "_checked_step",
    )

    def __post_init__(self) -> None:
        self._points: list[tuple[int, dict[str, float]]] = []
        self._stride = self._seen = 1
        self._levels: defaultdict[str, list[float]] = defaultdict(list)
        self._warned: set[str] = set()

    def run_started(self, event: RunStarted) -> None:
        self._run, self._process, self._painter = event, psutil.Process(), Painter()
        self._plot_due = monotonic() + self.plot_seconds
        self._checked_step = event.step
        if event.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(event.device)

    def _measure(self, step: int) -> dict[str, float]:
        sizes = {"memory/rss_mb": self._process.memory_info().rss}
        if (device := self._run.device).type == "cuda":
            statistics = torch.cuda.memory_stats(device)
            for kind in ("allocated", "reserved"):
                sizes[f"memory/cuda_{kind}_mb"] = statistics[f"{kind}_bytes.all.current"]
                sizes[f"memory/cuda_peak_{kind}_mb"] = statistics[f"{kind}_bytes.all.peak"]
        scalars = {tag: size / _MEGABYTE for tag, size in sizes.items()}
        self._seen += 1
        if self._seen % self._stride == 0:
            self._points.append((step, scalars))
        if len(self._points) > _PLOTTED_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride
        if monotonic() >= self._plot_due:
            self._plot()
        return scalars

    def step_finished(self, event: StepFinished) -> Reply:
        if not event.logged:
            return None
        scalars = self._measure(event.step)
        if event.step - self._checked_step >= _STEPS_BETWEEN_CHECKS:
            self._check_growth(event.step, scalars, event.recorder_bytes)
        return scalars

    def epoch_finished(self, event: EpochFinished) -> Reply:
        scalars = self._measure(event.step)
        self._check_growth(event.step, scalars, event.recorder_bytes)
        return scalars

    def _check_growth(self, step: int, scalars: dict[str, float], recorder_bytes: int) -> None:
        self._checked_step = step
        for tag in scalars.keys() & {"memory/rss_mb", "memory/cuda_allocated_mb"} - self._warned:
            # The recorder's ring fills slowly, up to its bound.
            level = scalars[tag] - (recorder_bytes / _MEGABYTE if tag == "memory/rss_mb" else 0)
            levels = self._levels[tag] = [*self._levels[tag][-self.growth_checks :], level]
            share = self.growth_megabytes / self.growth_checks / 4
            steady = len(levels) > self.growth_checks and all(
                after - before > share for before, after in pairwise(levels)
            )
            if steady and levels[-1] - levels[0] >= self.growth_megabytes:
                self._warned.add(tag)
                log.warning(
                    "%s keeps growing, by %.0f MB of late. Is something holding on to tensors?",
                    tag,
                    levels[-1] - levels[0],
                )

    def _plot(self, last: bool = False) -> None:
        self._plot_due = monotonic() + self.plot_seconds
        if not self._points or not self._run.is_main:
            return
        steps = [step for step, _ in self._points]
        series = {tag: (steps, [scalars[tag] for _, scalars in self._points]) for tag in self._points[0][1]}
        self._painter.paint(self._run.folder / "plots" / "memory.png", {"Memory (MB)": series}, last=last)

    def run_finished(self, event: RunFinished) -> None:
        if hasattr(self, "_painter"):  # it has none if another policy failed at the start
            self._plot(last=True)
            self._painter.close(finish=event.status != "failed")
