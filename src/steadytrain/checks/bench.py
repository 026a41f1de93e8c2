"""What the checks share: fresh trainers of one config, and the form of a result."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from steadytrain.app.assembly import Trial
from steadytrain.app.components import Config
from steadytrain.engine import Trainer
from steadytrain.processes import Processes
from steadytrain.tasks import Translation

T = TypeVar("T")

_NAMED = 8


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

    def with_trainer(self, purpose: Callable[[Trainer], T], folder: str, **replaced: Any) -> T:
        """One that is given the same `folder` as an earlier one resumes from what that has saved."""

        def begin(trainer: Trainer) -> T:
            trainer.max_epochs, trainer.max_steps = None, trainer.total_steps  # its epochs may be made short
            if isinstance(task := trainer.parallel.task, Translation):
                task.beam, task.max_length_ratio = 1, 0.1  # or decoding would take longer than all else
            if saved := trainer.checkpoints.load_latest():
                trainer.load(saved)
            trainer.check()
            trainer.start_policies()
            return purpose(trainer)

        config = copy.deepcopy(self.config) | replaced
        return Trial(config, self._scratch / folder, Processes()).use(self._train, begin)
