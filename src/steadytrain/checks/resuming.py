"""`resume`: a few steps, a save and a fresh start must give the same bits as going on."""

from typing import Any, NamedTuple

from steadytrain.boundary.media import apart
from steadytrain.checks.attributes import global_values
from steadytrain.checks.bench import Bench, Result, found, inapplicable, listed, ok
from steadytrain.checks.unused import GradientWatch
from steadytrain.contracts import State, Values
from steadytrain.engine import Trainer
from steadytrain.loggers.comparing import differing
from steadytrain.loggers.metrics import MetricsLog
from steadytrain.runs.snapshots import snapshot
from steadytrain.tensors import differing_tensors

# Epochs are cut to two steps, so that one ends before the save and two after it.
_EPOCH_STEPS, _SAVE_AT, _STEPS = 2, 3, 6


class _Lines(MetricsLog):
    """Keeps a run's scalars in memory."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.checkpoints.folder, {})
        self.by_step: dict[int, dict[str, Any]] = {}

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        self.by_step.setdefault(step, {}).update(apart(values)[0])


class _Course(NamedTuple):
    """What a trainer held at the save, and what came after it."""

    saved_at: int
    attributes: dict[str, Any]
    lines: dict[int, dict[str, Any]]
    weights: State


def check_resume(bench: Bench) -> dict[str, Result]:
    """Its steps also show which parameters get gradients."""

    def straight_through(trainer: Trainer) -> tuple[_Course, Result]:
        _shorten(trainer)
        with GradientWatch(trainer) as watch:
            _run(trainer, min(_SAVE_AT, (trainer.total_steps or _STEPS) // 2))
            trainer.save_outside_fit()
            return _go_on(trainer), watch.result()

    def resumed(trainer: Trainer) -> _Course:
        _shorten(trainer)
        return _go_on(trainer)

    straight, unused = bench.with_trainer(straight_through, "resume")
    return {"resume": _compare(straight, bench.with_trainer(resumed, "resume")), "unused-parameters": unused}


def _shorten(trainer: Trainer) -> None:
    trainer.steps_per_epoch, trainer.log_every, trainer.validation.samples = _EPOCH_STEPS, 1, 0
    trainer.validation.limits = dict.fromkeys(trainer.validation.limits, 1)


def _run(trainer: Trainer, until: int) -> None:
    while (outcome := trainer.run(until)) and outcome.status == "interrupted":
        trainer.requests.pause = None


def _go_on(trainer: Trainer) -> _Course:
    step, attributes, trainer.metrics_log = trainer.progress.step, global_values(), _Lines(trainer)
    _run(trainer, _STEPS)
    return _Course(
        step, attributes, trainer.metrics_log.by_step, snapshot(trainer.parallel.model.state_dict())
    )


def _compare(straight: _Course, resumed: _Course) -> Result:
    if not straight.lines:
        return inapplicable(f"the run ends after step {straight.saved_at}, so no step follows a save")
    lost = [
        path
        for path in {**straight.attributes, **resumed.attributes}
        if straight.attributes.get(path) != resumed.attributes.get(path)
    ]
    differences = [
        f"{tags[0]} at step {step}"
        for step, line in straight.lines.items()
        if (tags := differing(line, resumed.lines.get(step, {})))
    ]
    differences += [f"the weights of {name}" for name in differing_tensors(straight.weights, resumed.weights)]
    if not differences:
        idle = f". Not saved, but without effect in these steps: {listed(lost)}" if lost else ""
        return ok(
            f"steps {straight.saved_at + 1} to {max(straight.lines)} are the same after a fresh start{idle}"
        )
    text = f"A fresh start from the checkpoint of step {straight.saved_at} gives other bits, first in {differences[0]}."
    if not lost:
        return found(
            f"{text} No global or class attribute shows why.",
            "Look for state in an `untracked` attribute, a closure, a file or a library, for a clock, and for a generator without a seed. "
            "On a GPU, trainer.deterministic=true names an operation that has no deterministic form.",
        )
    return found(
        f"{text} The checkpoint does not restore: {listed(lost)}.",
        "Keep it in an attribute of the model, the task, a policy or a dataset, where a checkpoint finds it.",
    )
