"""A validation: a pass over each of the run's validation sets, and a look at the model that was scored."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from steadytrain.boundary import modes
from steadytrain.boundary.media import apart
from steadytrain.contracts import Batch, BatchStream, Media, Task, Text
from steadytrain.engine.debugging import FEW
from steadytrain.engine.evaluation import Evaluation, Evaluator, using_averages
from steadytrain.engine.probe import Probe
from steadytrain.engine.tags import on_step_axis, refuse_taken
from steadytrain.errors import describe_error

log = logging.getLogger(__name__)


def batch_limits(validate_every: Any, validation_batches: Any, debug: Any) -> dict[str, int | None]:
    """How many batches of a held-out set are read: by "epoch", in the "test", and by "step" if that is on."""
    few = FEW if debug in ("quick", "overfit") else None
    if validate_every:
        return {"epoch": few, "test": few, "step": few or validation_batches}
    return {"epoch": few or validation_batches, "test": few}


@dataclass
class Validation:
    """A run's validation sets. They are scored on the averaged weights, where there are any."""

    evaluator: Evaluator
    probe: Probe
    streams: Mapping[str, BatchStream]  # by split
    averages: Callable[[], Mapping[Tensor, Tensor]]
    keep_arrays: bool  # of "valid", at an epoch's end
    limits: Mapping[str, int | None]  # from `batch_limits`
    samples: int  # how many the task is to show, at an epoch's end
    tell_policies: Callable[[bool], dict[str, Any]] | None  # of `by_step`; it gives their values by tag

    def __post_init__(self) -> None:
        self._starts = {split: stream.state_dict() for split, stream in self.streams.items()}
        self._has_warned = False

    @property
    def writes_samples(self) -> bool:
        has_examples = type(self.evaluator.parallel.task).examples_to_log is not Task.examples_to_log
        return bool(has_examples and self.streams and self.samples)

    def tags(self) -> set[str]:
        """Those of an epoch. It runs one batch of each set to learn them."""
        for split in self.streams:
            self.probe.check_evaluation(split, partial(self._rewound, split))
        passes = (
            self.evaluator.run(split, self._batches(split, 1), names_only=True) for split in self.streams
        )
        return {tag for one in passes if one for tag in one.metrics}

    def run(self, should_stop: Callable[[], bool], by_step: bool = False) -> Evaluation | None:
        """None if it was told to stop."""
        values: dict[str, Any] = {}
        arrays = {}
        with using_averages(self.averages() if self.streams or self.tell_policies else {}):
            for split in self.streams:
                one = self.evaluator.run(
                    split,
                    self._batches(split, self.limits.get("step" if by_step else "epoch")),
                    keep_arrays=self.keep_arrays and split == "valid" and not by_step,
                    should_stop=should_stop,
                )
                if one is None:
                    return None
                self.probe.check_unproven(split, partial(self._rewound, split), one.metrics)
                for tag, value in {**one.metrics, **one.media}.items():
                    values[on_step_axis(tag) if by_step else tag] = value
                arrays.update(one.arrays)
            if self.writes_samples and not by_step:
                values = {**self._examples(), **values}
            if self.tell_policies:
                with self.evaluator.isolated(), modes.evaluating(self.evaluator.parallel.model):
                    added = self.tell_policies(by_step)
                refuse_taken(added, apart(values)[0])
                values |= self.evaluator.parallel.processes.gather(added)[0]  # any may decide what is best
        scalars, media = apart(values)
        return Evaluation(scalars, arrays, media)

    def _examples(self) -> dict[str, Media]:
        """Nobody has asked for them, so a model that cannot give them must not lose its run."""
        parallel, text = self.evaluator.parallel, ""
        with self.evaluator.leaving_attributes(), self.evaluator.isolated(), modes.evaluating(parallel.model):
            try:
                batch = self.evaluator.on_device(next(self._batches("valid", 1)))
                text = "\n\n".join(parallel.task.examples_to_log(parallel.model, batch, self.samples))
            except Exception as error:
                if not self._has_warned:
                    log.warning("No samples are logged: %s", describe_error(error))
                self._has_warned = True
        return {"val/samples": Text(text)} if text else {}

    def _batches(self, split: str, limit: int | None) -> Iterator[Batch]:
        return islice(self._rewound(split).one_pass(), limit)

    def _rewound(self, split: str) -> BatchStream:
        self.streams[split].load_state_dict(self._starts[split])
        return self.streams[split]
