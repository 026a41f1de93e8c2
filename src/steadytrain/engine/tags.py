"""Computes the scalars that the engine logs, and names their tags."""

import math
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any

from steadytrain.boundary.media import as_logged
from steadytrain.contracts import MAIN, Scalars
from steadytrain.engine.step import Step
from steadytrain.engine.sums import ADDS_PARTS, COUNT_OF
from steadytrain.errors import UsageError, suggest


def mean_scalars(prefix: str, sums: Scalars, counts_tokens: bool) -> dict[str, float]:
    """Divides each sum by its count, and returns the means by tag, as in PREFIX/loss."""
    count = sums.get("count", 0.0)
    loss = sums["loss"] / count if count else math.nan
    if ADDS_PARTS in sums:
        loss = sum(
            total / (sums[COUNT_OF + name] or 1) for name, total in sums.items() if name[:6] == "parts/"
        )
    scalars = {f"{prefix}/loss": loss}
    if counts_tokens:
        scalars[f"{prefix}/ppl"] = math.inf if loss > 709 else math.exp(loss)
        scalars[f"{prefix}/bpc"] = loss / math.log(2)
    for name in sorted(sums.keys() - {"count", "examples", "loss"}):
        if not name.startswith(COUNT_OF):
            own = sums.get(COUNT_OF + name, count)
            scalars[f"{prefix}/{name.replace('parts/', 'loss/', 1)}"] = sums[name] / own if own else math.nan
    return scalars


def step_values(step: Step) -> dict[str, Any]:
    """Returns a step's line: the update's values, the task's media, and each active optimizer's scalars."""
    if not isinstance(step.scalars, Mapping | None):
        raise UsageError(f"{type(step.update).__name__} returned {step.scalars!r}, not a dict of scalars.")
    scalars = {
        f"update/{name}_step": as_logged(value, f"The update's '{name}'")
        for name, value in (step.scalars or {}).items()
    }
    scalars |= {
        f"train/{name}_step": as_logged(item, f"Output.metrics['{name}']")
        for name, item in step.media.items()
    }
    for name, turn in step.turns.items():
        own = "" if name == MAIN else f"/{name}"
        if result := step.results.get(name):
            scalars[f"train{own}/loss_step"] = result.loss
            scalars |= {f"train{own}/loss_step/{part}": value for part, value in result.parts.items()}
        for entry, rate in (turn.rates or {"": 0.0}).items():
            scalars[f"train/lr{own}/{entry}".rstrip("/")] = rate
        scalars[f"train{own}/grad_norm"] = turn.norm
    return scalars


def epoch_scalars(sums: Mapping[str, Scalars], seconds: float, counts_tokens: bool) -> dict[str, float]:
    """Returns an epoch's train/* and speed/* scalars, from its sums by optimizer."""
    scalars = mean_scalars("train", sums.get(MAIN, {}), counts_tokens)
    for name in sorted(sums.keys() - {MAIN}):
        scalars |= mean_scalars(f"train/{name}", sums[name], counts_tokens=False)
    busiest = max(sums.values(), key=lambda totals: totals.get("examples", 0.0))
    scalars["speed/examples_per_second"] = busiest.get("examples", 0.0) / seconds
    if counts_tokens:
        scalars["speed/tokens_per_second"] = busiest.get("count", 0.0) / seconds
    return scalars


def gives_way(tag: str) -> bool:
    """Returns whether a tag is one that the shipped tasks add unasked, which a user's value of that name replaces."""
    return tag.partition("/")[2].removesuffix("_step") in ("macro_f1", "mcc", "auroc", "mae", "rmse")


def refuse_taken(of_policies: Iterable[str], own: Container[str]) -> None:
    """Refuses a policy's tag that the run logs itself."""
    if taken := [tag for tag in of_policies if tag in own and not gives_way(tag)]:
        raise UsageError(f"A policy logs '{min(taken)}', which the run logs itself. Give it another name.")


def prefix_of(split: str) -> str:
    """Returns the prefix of a split's tags: "valid" gives "val", and "valid_news" gives "val_news"."""
    return "val" + split[5:] if split.partition("_")[0] == "valid" else split


def on_step_axis(tag: str) -> str:
    """Returns a tag's name on the step axis: val/loss gives val/loss_step, and val/loss/PART val/loss_step/PART."""
    prefix, name, *part = tag.split("/")
    return "/".join([prefix, f"{name}_step", *part])


def is_left_to_watch(metric: str, validating: bool) -> bool:
    """Returns whether only `steadytrain watch` can score the metric, since the run does not validate."""
    return not validating and metric.startswith("val/")


def not_logged(key: str, metric: str, tags: Collection[str]) -> UsageError:
    """Returns the error for a setting, `key`, that names a metric which is not among the logged `tags`."""
    if metric in map(on_step_axis, (tag for tag in tags if tag.startswith("val"))):
        return UsageError(f"{key}: '{metric}' is logged only with trainer.validate_every=N.")
    return UsageError(f"{key}: '{metric}' is not logged at the end of an epoch. {suggest(metric, tags)}")
