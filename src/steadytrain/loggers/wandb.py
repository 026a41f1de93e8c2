"""The Weights & Biases logger. W&B's own step can only grow, so ours is logged as `step`, every chart's x axis."""

import html
import time
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from steadytrain.contracts import Histogram, Image, LoggedRun, Logger, Scalars, Text, Values
from steadytrain.errors import import_extra
from steadytrain.files.io import read_json, write_json

# W&B holds lines back for up to 15 seconds, and a kill loses those.
_SECONDS_UNTIL_SAFE = 30.0

Position = tuple[int, bool]  # a step, and whether its epoch's line is meant


@dataclass(kw_only=True)
class WandB(Logger):
    """Logs a run to Weights & Biases.

    Offline, W&B cannot be asked what it has, so a note in the run's folder says up to which line it surely has all.
    """

    project: str = "steadytrain"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] | None = None
    mode: Literal["online", "offline"] | None = None

    def __post_init__(self) -> None:
        self._wandb = import_extra("wandb", "wandb", "logger=wandb")
        self._run: Any = None

    def open(self, run: LoggedRun) -> None:
        self._note = run.folder / "wandb" / f"safe-{run.id[:16]}.json"
        if self._run is None:
            self._run = self._wandb.init(
                id=run.id[:16],
                resume="allow",
                reinit="create_new",
                dir=run.folder,
                project=self.project,
                entity=self.entity,
                name=self.name or run.folder.name,
                group=self.group,
                tags=self.tags,
                mode=self.mode,
                # Capturing the console would take the streams from under our log; a prompt would hold the run up.
                settings=self._wandb.Settings(console="off", login_timeout=60),
            )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")
        step, ends_epoch = read_json(self._note) if self._note.exists() else (-1, False)
        self._safe = self._latest = step, ends_epoch
        self._recent: deque[tuple[float, int]] = deque()
        missed = (line for line in run.lines() if (line.step, line.axis == "epoch") > (step, ends_epoch))
        for line in missed:
            self.write(*line)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        self._run.log(
            {**{tag: self._theirs(value) for tag, value in values.items()}, "step": step, "epoch": epoch}
        )
        self._latest, now = (step, axis == "epoch"), time.monotonic()
        if not self._recent or now - self._recent[-1][0] >= _SECONDS_UNTIL_SAFE / 6:
            self._recent.append((now, step))
        while now - self._recent[0][0] >= _SECONDS_UNTIL_SAFE:
            self._mark_safe((self._recent.popleft()[1] - 1, True))

    def _theirs(self, value: Any) -> Any:
        if isinstance(value, Image):
            return self._wandb.Image(value.pixels)
        if isinstance(value, Histogram):
            return self._wandb.Histogram(np_histogram=(value.values, value.edges))
        if isinstance(value, Text):
            return self._wandb.Html(f"<pre>{html.escape(value.text)}</pre>", data_is_not_path=True)
        return value

    def _mark_safe(self, position: Position) -> None:
        self._safe = position
        write_json(self._note, position)

    def rewind(self, step: int) -> None:
        self._recent.clear()
        self._latest = min(self._latest, (step, True))
        self._mark_safe(min(self._safe, self._latest))

    def close(self, status: str, metrics: Scalars) -> None:
        run, self._run = self._run, None
        run.summary.update({**metrics, "status": status})
        run.finish(exit_code=int(status in ("failed", "diverged")))
        self._mark_safe(self._latest)
