"""What is worked out and checked before the first step."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from steadytrain.contracts import Averager, BatchStream, Policy, Recording
from steadytrain.engine.step import Step
from steadytrain.errors import UsageError, suggest
from steadytrain.randomness import generators_preserved
from steadytrain.runs.snapshots import snapshot

# Passes whose lengths are counted; later ones are taken to be like these.
_COUNTED_PASSES = 1000
# Tags that policies add, which are known only once an epoch has ended.
_LATE_PREFIXES = ("policy/", "time/", "memory/")


def count_steps(
    stream: BatchStream,
    max_epochs: int | None,
    max_steps: int | None,
    steps_per_epoch: int | None,
    accumulate: int,
) -> int | None:
    if max_epochs is None:
        return max_steps
    total = max_epochs * (steps_per_epoch or 0)
    for index in range(0 if steps_per_epoch else min(max_epochs, _COUNTED_PASSES)):
        length = stream.length(index)
        if length is None or (max_steps and total >= max_steps):
            return max_steps
        total += -(-length // accumulate)
    if not steps_per_epoch and max_epochs > _COUNTED_PASSES:
        total = total * max_epochs // _COUNTED_PASSES
    return min(total, max_steps or total)


def by_key(policies: Mapping[str, Policy]) -> dict[str, Policy]:
    return {f"policy.{name}": policy for name, policy in policies.items()}


def find_averager(optimizer: Optimizer, policies: Mapping[str, Policy]) -> Averager | None:
    parts = {"optimizer": optimizer, **by_key(policies)}
    return _only_one(
        "average the weights", {key: part for key, part in parts.items() if isinstance(part, Averager)}
    )


def find_recording(policies: Mapping[str, Policy]) -> Recording | None:
    return _only_one(
        "set up the recorder", {key: one.recording for key, one in by_key(policies).items() if one.recording}
    )


def _only_one(role: str, candidates: Mapping[str, Any]) -> Any:
    if len(candidates) > 1:
        raise UsageError(f"{' and '.join(candidates)} both {role}. Keep one of them.")
    return next(iter(candidates.values()), None)


def probe(step: Step, stream: BatchStream, device: torch.device) -> dict[str, float]:
    """Runs the next batch forward and backward, undoes it, and returns its sums."""
    position, carried = snapshot(stream.state_dict()), snapshot(step.task.state_dict())
    with generators_preserved(device):
        sums = step.gradients([next(stream)]).sums
    step.undo_forward()
    step.model.zero_grad()
    step.task.load_state_dict(carried)
    stream.load_state_dict(position)
    return sums


def is_left_to_watcher(metric: str, validating: bool) -> bool:
    return not validating and metric.startswith("val/")


def not_logged(key: str, metric: str, tags: Collection[str]) -> UsageError:
    return UsageError(f"{key}: '{metric}' is not logged at the end of an epoch. {suggest(metric, tags)}")


def check_watched(
    tags: Collection[str], watchers: Mapping[str, Any], ranked_by: str, validating: bool
) -> None:
    for key, watcher in watchers.items():
        metric = getattr(watcher, "watches", None)
        if metric and is_left_to_watcher(metric, validating):
            raise UsageError(f"{key} reads {metric}, so it needs validation data and trainer.validate=true.")
        if metric and metric not in tags:
            raise not_logged(f"{key}.metric", metric, tags)
    if not (
        ranked_by in tags or ranked_by.startswith(_LATE_PREFIXES) or is_left_to_watcher(ranked_by, validating)
    ):
        raise not_logged("checkpoint.metric", ranked_by, tags)
