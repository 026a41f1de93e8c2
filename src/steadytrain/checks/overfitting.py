"""`cannot-overfit`: the loss on one batch must fall."""

import math
import time
from statistics import fmean
from typing import Any

from steadytrain.checks.bench import Bench, Result, found, inapplicable, ok
from steadytrain.config.components import entries
from steadytrain.contracts import MAIN
from steadytrain.engine import Trainer

_STEPS, _SECONDS, _FEWEST_STEPS = 300, 15.0, 25
_CLEAR_FALL, _FALL, _SLOW_FALL = 0.25, 0.1, 0.01  # as shares of the first loss
_RECENT = 3
_PLAIN = {"_target_": "steadytrain.contracts.Update"}
_ADAM = {"_target_": "torch.optim.Adam", "lr": 1e-3}


def check_overfit(bench: Bench) -> Result:
    """Trains on one batch. If the loss does not fall, tries plain Adam, to tell a bad optimizer from a bad model."""
    config = bench.config
    if entries(config, "optimizers") and config["update"]["_target_"].endswith("Alternating"):
        return inapplicable("several optimizers take turns, and their losses need not fall")
    # At the peak rate, since a long warm-up would outlast the check.
    scheduler = config["scheduler"]
    is_scheduled = scheduler.get("warmup_steps") or not scheduler["_target_"].endswith("Constant")
    replaced: dict[str, Any] = {
        "scheduler": {"_target_": "steadytrain.optim.Constant", "warmup_steps": 5 if is_scheduled else 0},
        "policy": {name: node for name, node in entries(config, "policy").items() if name == "freeze"},
        "checkpoint": {**config["checkpoint"], "metric": "train/loss", "mode": "min"},
        "trainer": bench.trainer_with(
            debug="overfit", max_steps=None, steps_per_epoch=_STEPS + 1, accumulate=1, validate_every=None
        ),
    }
    losses = bench.with_trainer(_losses_on_one_batch, "overfit", **replaced)
    if not losses or (0 <= losses[0] < 1e-4):
        return inapplicable("the first batch has no loss to lose")
    if _falls(losses):
        return ok(_course(losses))
    if math.isfinite(losses[-1]) and len(losses) < _FEWEST_STEPS:
        return inapplicable(f"only {len(losses)} steps fit into {_SECONDS:g} seconds; try debug=overfit")
    text = f"On one batch, again and again, {_course(losses)}."
    plain = {"optimizer": _ADAM, "param_groups": {}, "optimizers": {}, "update": _PLAIN}
    if _falls(bench.with_trainer(_losses_on_one_batch, "overfit", **replaced, **plain)):
        return found(
            f"{text} It does fall under plain Adam at a rate of 0.001.",
            f"Look at optimizer.lr ({config['optimizer'].get('lr')}), trainer.clip_norm, param_groups and the update.",
        )
    return found(
        f"{text} Nor does it fall under plain Adam, so the fault is in the model or the task.",
        "Look for a detach() or a wrong sign in the loss, for an output that ignores the input, for targets that do "
        "not belong to their inputs, and for frozen weights that leave too little to learn. debug=overfit shows the curve.",
    )


def _losses_on_one_batch(trainer: Trainer) -> list[float]:
    deadline = time.monotonic() + _SECONDS
    losses: list[float] = []
    while trainer.progress.step < _STEPS and time.monotonic() < deadline:
        if trainer.run(until=trainer.progress.step + 1):
            return [*losses, math.nan]
        if result := trainer.step.results.get(MAIN):
            losses.append(result.loss)
        if len(losses) > _RECENT and _fall(losses[0], fmean(losses[-_RECENT:])) > _CLEAR_FALL:
            break
    return losses


def _fall(first: float, later: float) -> float:
    return (first - later) / (abs(first) or 1.0)


def _falls(losses: list[float]) -> bool:
    """Returns whether the loss falls clearly, or slowly but on and on. If only a bias learns, it comes to rest."""
    if len(losses) <= _RECENT or not math.isfinite(losses[-1]):
        return False
    quarter = max(1, len(losses) // 4)
    half = _fall(losses[0], fmean(losses[-3 * quarter : -2 * quarter]))
    whole = _fall(losses[0], fmean(losses[-quarter:]))
    is_clear = _fall(losses[0], fmean(losses[-_RECENT:])) > _CLEAR_FALL
    return is_clear or whole > _FALL or (whole > _SLOW_FALL and whole - half > whole / 4)


def _course(losses: list[float]) -> str:
    return f"the loss goes from {losses[0]:.4g} to {losses[-1]:.4g} in {len(losses)} steps"
