"""The MLflow logger. Its x axis is the step, also for an epoch's values."""

import math
import os
import re
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from steadytrain.boundary.media import apart, to_pillow
from steadytrain.contracts import Histogram, Image, LoggedRun, Logger, Media, Scalars, Values
from steadytrain.errors import import_extra
from steadytrain.files.locks import Lock
from steadytrain.loggers.metrics import MEASURED

_SECONDS_BETWEEN_BATCHES = 5.0
_STATUSES = {"completed": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "paused": "SCHEDULED"}


@dataclass(kw_only=True)
class MLflow(Logger):
    """Logs a run to MLflow, by default in an mlflow.db beside the run's folder.

    It asks the store what that already has, so a step that is run again adds a point only if its value differs.
    """

    tracking_uri: str | None = None
    experiment: str = "steadytrain"
    name: str | None = None

    def __post_init__(self) -> None:
        self._mlflow = import_extra("mlflow", "mlflow", "logger=mlflow")

    def open(self, run: LoggedRun) -> None:
        found = self._find_or_create(run)
        client, self._id = self._client, found.info.run_id
        client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so what a resume has changed becomes a tag.
        settings = {_key(key): str(value)[:500] for key, value in run.settings.items()}
        first, entities = found.data.params, self._mlflow.entities
        params = [entities.Param(key, now) for key, now in settings.items() if key not in first]
        changed = (key for key in first.keys() & settings.keys() if first[key] != settings[key])
        tags = [entities.RunTag(f"now.{key}", settings[key]) for key in changed]
        client.log_batch(self._id, params=params, tags=tags)
        points = (point for key in found.data.metrics for point in client.get_metric_history(self._id, key))
        self._held = {
            (point.key, point.step): point.value
            for point in sorted(points, key=lambda point: point.timestamp)
        }
        self._waiting: list[Any] = []
        self._sent_at = time.monotonic()
        folders = client.list_artifacts(self._id, "media")
        files = {file.path for folder in folders for file in client.list_artifacts(self._id, folder.path)}
        for line in run.lines():
            scalars, media = apart(line.values)
            self._add(line.step, {**scalars, "epoch": line.epoch})
            for tag, value in media.items():
                if _place(tag, line.step, value) not in files:
                    self._upload(tag, line.step, value)
        self._send()

    def _find_or_create(self, run: LoggedRun) -> Any:
        uri, artifacts = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI"), None
        with ExitStack() as turn:
            if not uri:
                uri = f"sqlite:///{run.folder.parent / 'mlflow.db'}"
                artifacts = (run.folder.parent / "mlartifacts").as_uri()
                lock = Lock(run.folder.parent / ".mlflow.lock")  # a sweep's jobs would all create the tables
                lock.acquire(patience=120)
                turn.callback(lock.release)
            client = self._client = self._mlflow.MlflowClient(uri)
            if existing := client.get_experiment_by_name(self.experiment):
                experiment = existing.experiment_id
            else:
                experiment = client.create_experiment(self.experiment, artifacts)
        if found := client.search_runs([experiment], f"tags.run_folder_id = '{run.id}'"):
            return found[0]
        return client.create_run(
            experiment, tags={"run_folder_id": run.id}, run_name=self.name or run.folder.name
        )

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        scalars, media = apart(values)
        self._add(step, {**scalars, "epoch": epoch})
        for tag, value in media.items():
            self._upload(tag, step, value)
        if time.monotonic() - self._sent_at >= _SECONDS_BETWEEN_BATCHES:
            self._send()

    def _add(self, step: int, scalars: Scalars) -> None:
        for tag, value in scalars.items():
            held = self._held.get(place := (_key(tag), step))
            # A store may give back an infinity as the largest float, and NaN does not equal itself.
            is_same = held is not None and (held == value or not (math.isfinite(value) or abs(held) < 1e308))
            if not (is_same or (held is not None and tag.startswith(MEASURED))):
                self._held[place] = value
                self._waiting.append(
                    self._mlflow.entities.Metric(place[0], value, time.time_ns() // 10**6, step)
                )

    def _send(self) -> None:
        if self._waiting:
            self._client.log_batch(self._id, self._waiting)
        self._waiting, self._sent_at = [], time.monotonic()

    def _upload(self, tag: str, step: int, media: Media) -> None:
        place = _place(tag, step, media)
        if isinstance(media, Image):
            self._client.log_image(self._id, to_pillow(media), place)
        elif isinstance(media, Histogram):
            self._client.log_dict(self._id, {"counts": media.values, "edges": media.edges}, place)
        else:
            self._client.log_text(self._id, media.text, place)

    def close(self, status: str, metrics: Scalars) -> None:
        last = max((step for _, step in self._held), default=0)
        self._add(last, {tag: value for tag, value in metrics.items() if tag.startswith("test/")})
        self._send()
        self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))


def _key(tag: str) -> str:
    """Returns the tag with "_" for each character that MLflow may refuse in a key."""
    return re.sub(r"[^\w./ -]", "_", tag)


def _place(tag: str, step: int, media: Media) -> str:
    """Returns the path of a media value among the run's artifacts."""
    ending = "png" if isinstance(media, Image) else "json" if isinstance(media, Histogram) else "txt"
    return f"media/{re.sub(r'[^0-9A-Za-z_-]', '_', tag)}/step_{step:09d}.{ending}"
