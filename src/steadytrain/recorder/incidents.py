"""Writes and reads an incident's folder, which holds the evidence around one loss spike."""

import logging
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.files.io import replacing, to_json, write_text, writing
from steadytrain.files.painter import Painter
from steadytrain.hardware.processes import Processes
from steadytrain.runs import checksums, storage
from steadytrain.runs.folder import FORMAT_VERSION, RunFolder, check_format, step_folders, step_name

log = logging.getLogger(__name__)


class StepLine(NamedTuple):
    """A line of an incident's steps.jsonl."""

    step: int
    loss: float
    lr: float | None  # None where no update was made
    grad_norm: float


class Incidents:
    """Writes a run's incidents. Every process calls each method; sharded states are written by all of them."""

    def __init__(self, folder: RunFolder, processes: Processes) -> None:
        self._folder, self._processes, self.painter = folder, processes, Painter(checksums.write)
        # Read now: by the time of an incident, someone may have moved the file.
        self._config = folder.config.read_text(encoding="utf-8") if folder.config.exists() else ""

    def path(self, step: int) -> Path:
        """Returns the folder of the incident at this step."""
        return self._folder.incidents / step_name(step)

    def count_besides(self, step: int) -> int:
        """Returns how many incidents are on disk, apart from one at this step, which would be replaced."""
        return self._processes.on_main(lambda: len(step_folders(self._folder.incidents).keys() - {step}))

    def open(
        self,
        report: dict[str, Any],
        states: dict[int, State],
        batch: Any,
        text: str,
        lines: Sequence[StepLine],
    ) -> None:
        """Writes a new incident's report, earlier states and batch. The folder appears only when it is whole."""
        path = self.path(report["step"])
        partial = path.with_name(f".partial-{path.name}")
        self._processes.on_main(lambda: storage.recover(self._folder.incidents))
        for step, state in states.items():
            self._write_state(partial, step, state)

        def finish() -> None:
            with writing(path):
                checksums.write(partial / "config.yaml", self._config)
                try:
                    with replacing(partial / "batch.pt") as temporary:
                        torch.save(batch, temporary)
                except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
                    log.warning("The incident's batch could not be saved: %s", error)
                checksums.write(partial / "batch.txt", text)
                checksums.write_json(partial / "incident.json", {"format_version": FORMAT_VERSION, **report})
                _write_lines(partial, lines)
                storage.publish(partial, path)
            self._plot(report["step"], lines)

        self._processes.on_main(finish)

    def add_state(self, incident: int, step: int, state: State) -> None:
        """Adds the state of a later step to the incident that began at step `incident`."""
        self._write_state(self.path(incident), step, state)

    def _write_state(self, path: Path, step: int, state: State) -> None:
        storage.write_state(path / "states" / step_name(step), state, {"step": step}, self._processes)

    def close(self, incident: int, lines: Sequence[StepLine]) -> None:
        """Rewrites an incident's steps.jsonl and its plot, now with the steps that followed it."""
        if self._processes.is_main:
            _write_lines(self.path(incident), lines)
            self._plot(incident, lines)

    def _plot(self, incident: int, lines: Sequence[StepLine]) -> None:
        steps = [line.step for line in lines]
        panels = {
            title: {title: (steps, [getattr(line, field) for line in lines])}
            for field, title in (("loss", "loss"), ("grad_norm", "gradient norm"))
        }
        self.painter.paint(self.path(incident) / "loss.png", panels, incident)


def _write_lines(path: Path, lines: Sequence[StepLine]) -> None:
    write_text(path / "steps.jsonl", "".join(to_json(line._asdict()) + "\n" for line in lines))


def read_incident(path: Path) -> dict[str, Any]:
    """Returns the report in an incident's folder, and refuses a folder that has none."""
    try:
        report = checksums.read_json(path / "incident.json")
    except OSError as error:
        raise UsageError(f"{path} is not an incident, such as RUN/incidents/step_000000457.") from error
    check_format(report, path)
    return report
