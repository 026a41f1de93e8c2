"""The progress bar, or plain lines where there is no terminal, and a line per epoch."""

import logging
import sys
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic
from typing import Any

from steadytrain.contracts import (
    EpochFinished,
    Policy,
    RunFinished,
    RunStarted,
    Scalars,
    StepFinished,
    StepValidated,
)
from steadytrain.contracts.settings import Count, Positive

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.1


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _by_split(metrics: Scalars) -> list[str]:
    """Returns a text such as "val loss 0.5 accuracy 0.8" for each split, without the parts of a loss."""
    shown: dict[str, str] = {}
    for tag, value in metrics.items():
        split, _, name = tag.partition("/")
        if split.partition("_")[0] in ("train", "val") and ("/" not in name or name.endswith("/loss")):
            shown[split] = f"{shown.get(split, split)} {name} {value:.4g}"
    return list(shown.values())


@dataclass
class Progress(Policy):
    """Shows how far the run has come."""

    every_epochs: Count = 1
    plain_seconds: Positive = 30.0  # between lines, where there is no terminal

    untracked = ("_bar", "_due")

    def run_started(self, event: RunStarted) -> None:
        self._run, self._started = event, monotonic()
        self._bar: Any = None
        if event.is_main and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(
                total=event.total_steps, initial=event.step, unit="step", leave=False, dynamic_ncols=True
            )
        self._period = self.plain_seconds if self._bar is None else _BAR_SECONDS
        self._due = self._started + self._period

    def step_finished(self, event: StepFinished) -> None:
        if (now := monotonic()) < self._due:
            return
        self._due = now + self._period
        if self._bar is not None:
            self._bar.set_description(f"epoch {event.epoch}", refresh=False)
            self._bar.set_postfix(loss=f"{event.loss:.4g}", refresh=False)
            self._bar.update(event.step - self._bar.n)
            return
        total, left = self._run.total_steps, ""
        if total:
            pace = (now - self._started) / max(1, event.step - self._run.step)
            left = f" | {_clock(pace * max(0, total - event.step))} left"
        log.info("step %d/%s | loss %.4g%s", event.step, total or "?", event.loss, left)

    def step_validated(self, event: StepValidated) -> None:
        log.info(
            "%s", " | ".join([f"step {event.step}/{self._run.total_steps or '?'}", *_by_split(event.metrics)])
        )

    def epoch_finished(self, event: EpochFinished) -> None:
        total, metrics = self._run.total_steps, event.metrics
        if (event.epoch + 1) % self.every_epochs and event.step != total:
            return
        parts = [
            f"epoch {event.epoch}",
            f"step {event.step}" + (f"/{total}" if total else ""),
            _clock(monotonic() - self._started),
            f"{metrics['speed/examples_per_second']:,.0f} examples/s",
        ]
        parts += _by_split(metrics)
        parts.append(f"lr {event.lr:.3g}")
        if "best/value" in metrics:
            since = metrics["best/steps_since"]
            parts.append(
                f"best {metrics['best/value']:.4g}" + (f" ({since:.0f} steps ago)" if since else " (new)")
            )
        log.info("%s", " | ".join(parts))

    def run_finished(self, event: RunFinished) -> None:
        if getattr(self, "_bar", None) is not None:
            self._bar.close()
