"""Reads from a run's curves and incidents what may have gone wrong: a sample, the learning rate, or neither."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steadytrain.loggers.curves import Curve
from steadytrain.ranking.results import Result
from steadytrain.recorder.diagnosis import layer_of_spike
from steadytrain.recorder.incidents import list_incidents, read_steps

_ORDINARY = 2  # A loss is ordinary up to so many times an earlier one.
_STANDS_OUT = 10  # times the loss of the batch's fifth highest
_LONGEST_SAMPLE = 10_000  # A sample's loss is a sum over its tokens, and the step's is a mean.

Incident = Mapping[str, Any]


def incidents_of(result: Result, curves: Mapping[str, Curve]) -> list[Incident]:
    """Returns a run's incidents, each with its `layer` or None. The layers may have been logged only in hindsight."""
    return [
        incident | {"layer": incident.get("layer") or layer_of_spike(curves, incident["step"])}
        for incident in list_incidents(result.folder)
    ]


def suspects_of(incident: Incident) -> dict[int, float]:
    """Returns the samples that caused an incident, with their losses; or none, if the model was at fault.

    Every batch has a highest loss. It means something only if it is far above the others, in a model that was sound.
    """
    losses = {int(entry["sample"]): float(entry["loss"]) for entry in incident.get("highest_losses", ())}
    if len(losses) < 2:
        return {}
    lines = [line for line in read_steps(incident["path"]) if line.step < incident["step"]]
    # The loss of a step that was skipped says nothing of the model.
    before, ordinary = [abs(line.loss) for line in lines if line.lr is not None], abs([*losses.values()][-1])
    if before and not (
        before[-1] <= _ORDINARY * before[0] and ordinary <= _LONGEST_SAMPLE * max(before[0], 1)
    ):
        return {}
    limit = _STANDS_OUT * max([ordinary, *before[-1:]])
    return (
        {sample: loss for sample, loss in losses.items() if not loss <= limit}
        if math.isfinite(ordinary)
        else {}
    )


def rise_of(losses: Curve | None) -> Curve | None:
    """Returns the last ordinary loss of a diverged run and its last finite one, if it has risen in between."""
    if losses is None or not len((losses := losses.where(np.isfinite(losses.values))).steps):
        return None
    # Beside the typical loss so far, the first one counts, since a run may blow up from its first steps on.
    limit = _ORDINARY * min(abs(losses.values[0]), 5 * abs(np.median(losses.values)))
    last_ordinary = np.flatnonzero(losses.values <= limit)[-1]
    return losses.where(np.array([last_ordinary, -1])) if last_ordinary < len(losses.steps) - 1 else None


def fatal_incident(incidents: Sequence[Incident], rise: Curve | None) -> Incident:
    """Returns the incident from which a diverged run never recovered, or {}."""
    if incidents and rise and incidents[-1]["step"] > rise.steps[0]:
        return next(incident for incident in incidents if incident["step"] > rise.steps[0])
    return incidents[-1] if incidents and incidents[-1].get("diverged") else {}


def rate_in_words(result: Result, curves: Mapping[str, Curve]) -> str:
    """Returns a sentence on the last learning rate that is known, and on the highest."""
    rates = curves.get("train/lr")
    if rates is None or not (rates := rates.where(rates.values > 0)).steps.size:
        return f"It had optimizer.lr={result.values.get('optimizer.lr')}."
    last, highest = f"{rates.values[-1]:.3g}", f"{rates.values.max():.3g}"
    told = f"The learning rate was {last} at step {int(rates.steps[-1]):,}"
    return f"{told}." if last == highest else f"{told}, and {highest} at its highest."


def count_of(result: Result, incidents: Sequence[Incident]) -> str:
    """Returns "3 incidents". A run without incidents.jsonl has recorded no more than it kept the evidence of."""
    limit = result.values.get("policy.spike.max_incidents", math.inf)
    is_capped = not result.folder.incident_list.exists() and len(incidents) >= limit > 0
    return f"{'at least ' * is_capped}{len(incidents):,} incident{'s' * (len(incidents) != 1)}"
