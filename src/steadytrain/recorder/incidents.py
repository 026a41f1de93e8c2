"""Writes and reads an incident's folder, which holds the evidence around one loss spike."""

import json
import logging
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from steadytrain.contracts import State
from steadytrain.errors import UsageError
from steadytrain.files.io import replacing, to_json, write_text, writing
from steadytrain.files.limits import JSON_BYTES, LINE_BYTES, read_limited
from steadytrain.files.painter import Painter
from steadytrain.hardware.processes import Processes
from steadytrain.loggers.json_lines import JsonLines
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

    def __init__(self, folder: RunFolder, processes: Processes, stands: Callable[[int], bool]) -> None:
        """`stands` says of an earlier start's incident, by its step, whether it is still part of the run's past."""
        self._folder, self._processes, self.painter = folder, processes, Painter(checksums.write)
        # Read now: by the time of an incident, someone may have moved the file.
        self._config = folder.config.read_text(encoding="utf-8") if folder.config.exists() else ""
        self._list: JsonLines | None = None
        if processes.is_main and folder.incident_list.exists():
            self._list = _list_of(folder)
            self._list.rewind(lambda line: stands(line["step"]))

    def note(self, line: dict[str, Any]) -> None:
        """Adds an incident to incidents.jsonl, which lists them all, however few have their evidence kept."""
        if self._processes.is_main:
            if self._list is None:
                self._list = _list_of(self._folder)
                self._list.rewind(bool)
            self._list.append(line)
            self._list.sync()

    def close_files(self) -> None:
        """Closes the list, and draws the plots that are still lacking."""
        if self._list:
            self._list.close()
        self.painter.close()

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


def _list_of(folder: RunFolder) -> JsonLines:
    def known(line: Any) -> dict[str, Any]:
        return {key: line[key] for key in ("step", "reason", "action", *{"layer"} & line.keys())}

    return JsonLines(folder.incident_list, LINE_BYTES, known)


def list_incidents(folder: RunFolder) -> list[dict[str, Any]]:
    """Returns all of a run's incidents in order, each with its `step`, `reason` and `action`, and perhaps a `layer`.

    One whose evidence is kept has its whole report, and the `path` of its folder.
    """
    found = {line["step"]: line for line in _list_of(folder)}
    found |= {
        step: read_incident(path) | {"path": path} for step, path in step_folders(folder.incidents).items()
    }
    return [found[step] for step in sorted(found)]


def read_steps(path: Path) -> list[StepLine]:
    """Returns the steps around an incident, or none if its steps.jsonl cannot be read."""
    try:
        lines = map(json.loads, read_limited(path / "steps.jsonl", JSON_BYTES).splitlines())
        return [
            StepLine(
                int(line["step"]),
                float(line["loss"]),
                line["lr"] and float(line["lr"]),
                float(line["grad_norm"]),
            )
            for line in lines
        ]
    except (OSError, ValueError, LookupError, TypeError):
        return []


def read_incident(path: Path) -> dict[str, Any]:
    """Returns the report in an incident's folder, and refuses a folder that has none."""
    try:
        report = checksums.read_json(path / "incident.json")
    except OSError as error:
        raise UsageError(f"{path} is not an incident, such as RUN/incidents/step_000000457.") from error
    check_format(report, path)
    return report
