"""What the checks share: fresh trainers of one config, and the form of a result."""

import copy
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from steadytrain.app.assembly import Trial
from steadytrain.app.components import Config
from steadytrain.data.text.running_text import RunningText
from steadytrain.engine import Trainer
from steadytrain.processes import Processes
from steadytrain.tasks import Translation

log = logging.getLogger(__name__)

T = TypeVar("T")

_NAMED = 8
_MOST_WORK, _FEW_SAMPLES = 2e10, 4  # parameters times tokens, in a batch on a CPU


class _TooHeavy(Exception):
    """The run must be built again, with smaller batches."""


class Result(NamedTuple):
    """Of one check. A finding's text says where, and its `advice` what to do."""

    verdict: Literal["ok", "found", "does not apply"]
    text: str
    advice: str = ""


def ok(text: str) -> Result:
    return Result("ok", text)


def found(text: str, advice: str) -> Result:
    return Result("found", text, advice)


def inapplicable(reason: str) -> Result:
    return Result("does not apply", reason)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


class Bench:
    """Has src/train.py build the run as often as a check needs, each time from nothing."""

    def __init__(self, config: Config, train: Callable[[Any], Any], scratch: Path) -> None:
        self.config, self._train, self._scratch = config, train, scratch
        self.refusals: list[Exception] = []  # of the probe, which would keep the run from training

    def with_trainer(self, purpose: Callable[[Trainer], T], folder: str, **replaced: Any) -> T:
        """One that is given the same `folder` as an earlier one resumes from what that has saved."""

        def begin(trainer: Trainer) -> T:
            if self._is_heavy(trainer):
                raise _TooHeavy
            trainer.epoch_limit, trainer.max_steps = None, trainer.total_steps  # its epochs may be made short
            if isinstance(task := trainer.parallel.task, Translation):
                task.beam, task.max_length_ratio = 1, 0.1  # or decoding would take longer than all else
            if saved := trainer.checkpoints.load_latest():
                trainer.load(saved)
            vars(trainer.probe)["refuse"] = self.refusals.append
            trainer.check()
            trainer.start_policies()
            return purpose(trainer)

        config = copy.deepcopy(self.config) | replaced
        with suppress(_TooHeavy):
            return Trial(config, self._scratch / folder, Processes()).use(self._train, begin)
        log.info("A step would be long on a CPU, so the checks take batches of %d.", _FEW_SAMPLES)
        self.config["data"] |= {"batch_size": _FEW_SAMPLES, "eval_batch_size": _FEW_SAMPLES}
        return self.with_trainer(purpose, folder, **replaced)

    def _is_heavy(self, trainer: Trainer) -> bool:
        data = trainer.data
        if not isinstance(data, RunningText) or trainer.parallel.device.type != "cpu":
            return False
        parameters = sum(one.numel() for one in trainer.parallel.model.parameters())
        return data.batch_size > _FEW_SAMPLES and parameters * data.batch_size * data.window > _MOST_WORK
