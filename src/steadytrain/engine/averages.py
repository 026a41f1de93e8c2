"""Provides averaged weights for scoring, and measures batch norm's statistics for those weights."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

from torch import Tensor

from steadytrain.contracts import Averager, BatchStream, Policy, State
from steadytrain.engine.evaluation import Evaluator, using_averages
from steadytrain.engine.frozen import FrozenTensors
from steadytrain.engine.optimizers import Optimizers
from steadytrain.errors import UsageError, describe_error
from steadytrain.state import modes
from steadytrain.state.packing import copied
from steadytrain.state.snapshot import Snapshot

log = logging.getLogger(__name__)

_STATISTICS_BATCHES = 50


class ScheduleFree:
    """Makes an `Averager` of an optimizer whose `eval()` moves the weights to their average, and `train()` back."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        optimizer.train()

    @staticmethod
    def fits(optimizer: Any) -> bool:
        """Returns whether an optimizer has `train` and `eval` methods."""
        return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))

    def averages(self) -> dict[Tensor, Tensor]:
        """Returns each weight's average, and leaves the weights exactly as they were."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        weights = [
            weight
            for group in groups
            for weight in group["params"]
            if weight.requires_grad or state.get(weight)
        ]
        # `eval` followed by `train` leaves rounding errors, so the weights are restored from a copy.
        with using_averages({weight: weight for weight in weights}):
            self._optimizer.eval()
            averages = {weight: weight.detach().clone() for weight in weights}
            self._optimizer.train()
        return averages


class Averages:
    """The averaged weights from all of a run's averagers."""

    def __init__(
        self, averagers: Sequence[Averager], evaluator: Evaluator, stream: BatchStream, frozen: FrozenTensors
    ) -> None:
        """`stream` is the training stream, at its start."""
        self._averagers, self._evaluator, self._frozen = averagers, evaluator, frozen
        self._model = evaluator.parallel.model
        self._stream, self._start = stream, copied(stream.state_dict(), "The stream's state_dict()")
        self._measured: tuple[int, dict[Tensor, Tensor]] | None = None

    def weights(self) -> dict[Tensor, Tensor]:
        """Returns each averaged parameter's average. The dict is empty if nothing averages yet."""
        return {
            weight: average for averager in self._averagers for weight, average in averager.averages().items()
        }

    def with_statistics(self, step: int) -> Mapping[Tensor, Tensor]:
        """Returns the averaged weights, and batch norm's statistics for them, measured at most once a step."""
        return self.weights() | self._statistics(step)

    def statistics_to_save(self, step: int) -> State:
        """Returns the averages' batch norm statistics by name. A failure only warns, to keep the checkpoint."""
        try:
            statistics = self._statistics(step)
        except Exception as error:
            log.warning("Step %d is saved with the raw weights' statistics: %s", step, describe_error(error))
            return {}
        named = self._model.named_buffers(remove_duplicate=False)
        return {name: statistics[buffer] for name, buffer in named if buffer in statistics}

    def forget(self) -> None:
        """Drops the measured statistics. Call it after loading a state, whose weights may differ at the same step."""
        self._measured = None

    def _statistics(self, step: int) -> dict[Tensor, Tensor]:
        if not (self._averagers and (norms := modes.batch_norms(self._model))):
            return {}
        if self._measured is None or self._measured[0] != step:
            weights = self.weights()
            with using_averages(weights):
                self._measured = step, self._measure(norms) if weights else {}
        return self._measured[1]

    def _measure(self, norms: list[Any]) -> dict[Tensor, Tensor]:
        """Measures statistics as `torch.optim.swa_utils.update_bn` does, on the first batches of the first pass."""
        position, attributes = self._stream.position(), self._evaluator.attributes
        found = Snapshot(attributes.roots, watches_weight=lambda weight: not self._frozen.holds(weight))
        try:
            with self._evaluator.isolated():
                self._stream.load_state_dict(copied(self._start))
                for norm in norms:
                    norm.momentum = None
                    norm.num_batches_tracked.zero_()  # a layer that no batch reaches keeps its statistics
                for batch in islice(self._stream.one_pass(), _STATISTICS_BATCHES):
                    with (
                        modes.allowing_one_sample(self._model) if batch.last or batch.short else nullcontext()
                    ):
                        self._evaluator.forward(batch)
            measured = [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]
            return {buffer: buffer.clone() for buffer in measured}
        finally:
            found.put_back(attributes.caches)
            self._stream.load_state_dict(position)


def find_averagers(optimizers: Optimizers, policies: Mapping[str, Policy]) -> list[Averager]:
    """Returns what averages the weights: one policy, or any number of optimizers, as each has its own weights."""
    of_optimizers = {
        key: optimizer if isinstance(optimizer, Averager) else ScheduleFree(optimizer)
        for key, optimizer in optimizers.by_key("optimizer").items()
        if isinstance(optimizer, Averager) or ScheduleFree.fits(optimizer)
    }
    of_policies = {key: policy for key, policy in policies.items() if isinstance(policy, Averager)}
    if len(rivals := [*list(of_optimizers)[:1], *of_policies]) > 1:
        raise UsageError(f"{' and '.join(rivals)} both average the weights. Keep one of them.")
    return [*of_optimizers.values(), *of_policies.values()]
