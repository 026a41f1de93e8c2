"""`resume`: a few steps, a save and a fresh start must give the same bits as going on."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import steadytrain
from steadytrain.boundary.media import apart
from steadytrain.checks.bench import Bench, Result, found, inapplicable, listed, ok
from steadytrain.checks.unused import GradientWatch
from steadytrain.contracts import State
from steadytrain.engine import Trainer
from steadytrain.launch.sources import imported_sources
from steadytrain.loggers.metrics import differing
from steadytrain.state.copying import host_copy
from steadytrain.state.digests import digest
from steadytrain.tensors import differing_tensors

# Epochs are cut to two steps, so that one ends before the save and two after it.
_EPOCH_STEPS, _SAVE_AT, _STEPS = 2, 3, 6


class _Course(NamedTuple):
    """What a trainer held at the save, and what came after it."""

    saved_at: int
    attributes: dict[str, Any]
    lines: dict[int, dict[str, Any]]
    weights: State


def check_resume(bench: Bench) -> dict[str, Result]:
    """Returns the results of `resume` and of `unused-parameters`, which watches the same steps."""

    def straight_through(trainer: Trainer) -> tuple[_Course, Result]:
        with GradientWatch(trainer) as watch:
            trainer.run_through_pauses(min(_SAVE_AT, (trainer.total_steps or _STEPS) // 2))
            trainer.checkpointer.save_now()
            return _go_on(trainer), watch.result()

    short = bench.trainer_with(
        max_steps=bench.total_steps, steps_per_epoch=_EPOCH_STEPS, log_every=1, log_samples=0, debug="quick"
    )
    straight, unused = bench.with_trainer(straight_through, "resume", trainer=short)
    return {
        "resume": _compare(straight, bench.with_trainer(_go_on, "resume", trainer=short)),
        "unused-parameters": unused,
    }


def _go_on(trainer: Trainer) -> _Course:
    step, attributes, lines = trainer.progress.step, global_values(), dict[int, dict[str, Any]]()
    trainer.metrics_log.listen(
        lambda axis, at, epoch, values: lines.setdefault(at, {}).update(apart(values)[0])
    )
    trainer.run_through_pauses(_STEPS)
    return _Course(step, attributes, lines, host_copy(trainer.model.state_dict()))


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


def global_values() -> dict[str, str]:
    """Returns a digest of each global and class attribute in the user's modules, by dotted path."""
    names = {str(source.module) for source in imported_sources().values()} & sys.modules.keys()
    modules = [sys.modules[name] for name in names if name.partition(".")[0] != steadytrain.__name__]
    return {path: digest(value) for module in modules for path, value in _values_in(module, module.__name__)}


def _values_in(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(owner).items()):
        if isinstance(value, type) and isinstance(owner, ModuleType) and value.__module__ == path:
            yield from _values_in(value, f"{path}.{name}")
        elif not (name.startswith("__") or callable(value)):
            yield f"{path}.{name}", value
