"""What is worked out and checked before the first step."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from steadytrain.contracts import Averager, BatchStream, Data, Policy, Recording, Update
from steadytrain.engine.averages import ScheduleFree
from steadytrain.engine.optimizers import Optimizers
from steadytrain.engine.tags import on_step_axis
from steadytrain.errors import UsageError, suggest
from steadytrain.improvement import Ranks, known_mode

log = logging.getLogger(__name__)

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


def validation_splits(data: Data, validate: bool, **settings: int | None) -> list[str]:
    """`settings` are those that mean nothing without validation."""
    splits = [split for split in data.splits if split.partition("_")[0] == "valid"]
    if splits and "valid" not in splits:
        raise UsageError("data.valid_sets are further validation sets: give data.valid first.")
    if not (validate and splits) and (idle := [key for key, value in settings.items() if value]):
        raise UsageError(f"trainer.{idle[0]} needs validation data and trainer.validate=true.")
    return splits if validate else []


def find_averagers(optimizers: Optimizers, policies: Mapping[str, Policy]) -> list[Averager]:
    """Any number of optimizers, since each has its own parameters; or one policy."""
    own = {
        key: one if isinstance(one, Averager) else ScheduleFree(one)
        for key, one in optimizers.by_key("optimizer").items()
        if isinstance(one, Averager) or ScheduleFree.fits(one)
    }
    others = {key: one for key, one in by_key(policies).items() if isinstance(one, Averager)}
    _only_one("average the weights", dict(list(own.items())[:1]) | others)
    return [*own.values(), *others.values()]


def checked_update(update: Any) -> Update:
    if update is None or type(update) is Update:
        return Update()
    if not isinstance(update, Update):
        raise UsageError("update._target_ must be a subclass of steadytrain.contracts.Update.")
    kind = type(update)
    if kind.__call__ is Update.__call__:
        raise UsageError(
            f"{kind.__name__} must define __call__(self, step), or it would be the plain update."
        )
    if (kind.state_dict is Update.state_dict) != (kind.load_state_dict is Update.load_state_dict):
        raise UsageError(
            f"{kind.__name__} must define both state_dict and load_state_dict, or it cannot resume."
        )
    return update


def find_recording(policies: Mapping[str, Policy]) -> Recording | None:
    return _only_one(
        "set up the recorder", {key: one.recording for key, one in by_key(policies).items() if one.recording}
    )


def _only_one(role: str, candidates: Mapping[str, Any]) -> Any:
    if len(candidates) > 1:
        raise UsageError(f"{' and '.join(candidates)} both {role}. Keep one of them.")
    return next(iter(candidates.values()), None)


def is_left_to_watcher(metric: str, validating: bool) -> bool:
    return not validating and metric.startswith("val/")


def not_logged(key: str, metric: str, tags: Collection[str]) -> UsageError:
    if metric in map(on_step_axis, (tag for tag in tags if tag.startswith("val"))):
        return UsageError(f"{key}: '{metric}' is logged only with trainer.validate_every=N.")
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


def check_modes(parts: Mapping[str, Any]) -> None:
    for key, part in parts.items():
        if isinstance(part, Ranks) and not (part.mode or known_mode(part.metric)):
            name = part.metric.rpartition("/")[2].removesuffix("_step")
            raise UsageError(
                f"Is a lower or a higher {part.metric} better? Set {key}.mode=min or {key}.mode=max; or for a metric of "
                f"the task's, declare it in the task's class, as in metric_modes = {{'{name}': 'max'}}."
            )
