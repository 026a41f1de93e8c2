"""What the checks share: fresh trainers of one config, and the form of a result."""

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from steadytrain.config.components import Config
from steadytrain.engine import Trainer
from steadytrain.engine.lifecycle import prepare, start_policies
from steadytrain.hardware.processes import Processes
from steadytrain.launch.context import Builder, ScratchRun
from steadytrain.tasks import Translation

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAMED = 8
# On a CPU, a batch with more than `_MOST_WORK` parameters times tokens is cut to `_FEW_SAMPLES`.
_MOST_WORK, _FEW_SAMPLES = 2e10, 4


class _TooHeavy(Exception):
    """The run must be built again, with smaller batches."""


class Result(NamedTuple):
    """The result of one check. For a finding, `text` says where the fault is, and `advice` what to do."""

    verdict: Literal["ok", "found", "does not apply"]
    text: str
    advice: str = ""


def ok(text: str) -> Result:
    """Returns the result of a check that has found nothing wrong."""
    return Result("ok", text)


def found(text: str, advice: str) -> Result:
    """Returns the result of a check that has found a fault."""
    return Result("found", text, advice)


def inapplicable(reason: str) -> Result:
    """Returns the result of a check that cannot judge this run."""
    return Result("does not apply", reason)


def listed(names: Iterable[str]) -> str:
    """Joins the first few names with commas, and counts the rest."""
    names = list(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


class Bench:
    """Has src/train.py build the run as often as a check needs, each time from nothing."""

    def __init__(self, config: Config, build: Builder, scratch: Path) -> None:
        self.config, self._build, self._scratch = config, build, scratch
        self.total_steps: int | None = None  # of the run as it is configured, once a trainer has been built
        self.refusals: list[Exception] = []  # the probe's errors, which would keep the run from training

    def with_trainer(self, purpose: Callable[[Trainer], T], folder: str, **replaced: Any) -> T:
        """Builds and starts a trainer, with `replaced` nodes in its config, and returns what `purpose` makes of it.

        `folder` is a name within the scratch folder. A trainer resumes from what an earlier one has saved there.
        """

        def begin(trainer: Trainer) -> T:
            if self._is_heavy(trainer):
                raise _TooHeavy
            self.total_steps = self.total_steps or trainer.total_steps
            if isinstance(task := trainer.task, Translation):
                task.beam, task.max_length_ratio = 1, 0.1  # or decoding would take longer than all else
            trainer.probe.collect_refusals(self.refusals)
            prepare(trainer)
            start_policies(trainer)
            return purpose(trainer)

        config = copy.deepcopy(self.config) | replaced
        run = ScratchRun(config, self._scratch / folder, Processes())
        with suppress(_TooHeavy), run.built(self._build) as trainer:
            return begin(trainer)
        log.info("A step would be long on a CPU, so the checks take batches of %d.", _FEW_SAMPLES)
        self.config["data"] |= {"batch_size": _FEW_SAMPLES, "eval_batch_size": _FEW_SAMPLES}
        return self.with_trainer(purpose, folder, **replaced)

    def trainer_with(self, **settings: Any) -> Config:
        """Returns the `trainer` node with these settings and no limit in epochs, since a check may shorten epochs."""
        return self.config["trainer"] | {"max_epochs": None} | settings

    def _is_heavy(self, trainer: Trainer) -> bool:
        data: Any = trainer.data
        is_running_text = type(data).__module__.startswith("steadytrain.") and hasattr(data, "window")
        if not is_running_text or trainer.parallel.device.type != "cpu":
            return False
        parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
        return data.batch_size > _FEW_SAMPLES and parameters * data.batch_size * data.window > _MOST_WORK
