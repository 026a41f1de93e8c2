"""The start-up check: a rehearsal of training and of validation, which leaves no trace."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from steadytrain.contracts import Batch, Stateful
from steadytrain.contracts.metrics import Ranks, known_mode
from steadytrain.engine import tags
from steadytrain.engine.debugging import NOTICES
from steadytrain.engine.tags import is_left_to_watch, not_logged
from steadytrain.engine.trainer import Trainer
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import generators_preserved, seed_everything, seed_host
from steadytrain.state.holders import Array, Generator
from steadytrain.state.packing import copied
from steadytrain.state.slots import pruned_in
from steadytrain.state.snapshot import Change, Snapshot, is_within

log = logging.getLogger(__name__)

# Tags that policies add, which are known only once an epoch has ended.
_LATE_PREFIXES = ("policy/", "time/", "memory/")


def preflight(trainer: Trainer) -> None:
    """Runs a step and a batch of each validation set, refuses what would go wrong later, and undoes it all."""
    config, stream = trainer.config, trainer.stream
    if config.debug:
        log.warning("This is a debug run: %s", NOTICES[config.debug])
    if config.debug != "quick" and (config.validate_every or 0) > (trainer.total_steps or math.inf):
        log.warning(
            "trainer.validate_every is more than the run's %d steps, so it never comes.", trainer.total_steps
        )
    trainer.bindings.drive_all()
    trainer.frozen.look()
    _try_datasets(trainer)
    with _leaving_no_trace(trainer) as found:
        start = stream.position()
        trained = trainer.validator.train_scalars(_rehearse(trainer, next(stream), found), 1.0)
        trainer.state.state_dict()  # This refuses what a checkpoint could not hold.
        stream.load_state_dict(start)
        steps_are_cut = config.accumulate > 1 or trainer.processes.count > 1
        trainer.probe.check_training(stream, trainer.step.rehearsed_losses, steps_are_cut)
        logged = {*trained, *trainer.validator.rehearse()}
    trainer.probe.finish()
    _check_whole_metrics(trainer, logged)
    _check_watched(logged, trainer.watchers, trainer.checkpoints.metric, trainer.validator.is_on)
    _check_modes({"checkpoint": trainer.checkpoints} | trainer.watchers)


def _check_whole_metrics(trainer: Trainer, logged: set[str]) -> None:
    trained = trainer.step.whole_metrics.objects
    for name, metric in (trainer.evaluator.whole_metrics.objects | trained).items():
        if not any(f"{tag}/".partition("/")[2].startswith(f"{name}/") for tag in logged):
            raise UsageError(
                f"Output.metrics['{name}'] gets no update. Call its update(...) in the task's step."
            )
        # The metric may be a global, whose state a resume needs too.
        if name in trained and not trainer.attributes.knows(metric):
            metric.reset()
            trainer.attributes.include(f"metrics.{name}", metric)


def _try_datasets(trainer: Trainer) -> None:
    """Reads a sample of each dataset to find its caches, and refuses other changes if workers would lose them."""
    attributes, has_workers = trainer.attributes, getattr(trainer.data, "num_workers", 0)
    for key, dataset in attributes.roots.items():
        if not key.startswith("data."):
            continue
        read, found = partial(_read_a_sample, dataset), Snapshot({key: dataset})
        with generators_preserved():
            read(0)
            attributes.find_caches(found, read)
            if any(is_within(path, [key]) for path in attributes.caches):
                filled = Snapshot({key: dataset})
                read(0, index=1)  # what the next sample replaces is a memory of the last, and no cache
                attributes.caches -= {change.path for change in filled.changes() if change.name}
        changes = found.changes(attributes.caches)
        found.put_back()
        lost = [
            change
            for change in changes
            if change.holder.is_strict and not isinstance(change.holder, Generator)
        ]
        if lost and has_workers:
            raise attributes.refusal(
                lost[0], "each worker would change a copy of its own. Set data.num_workers=0"
            )


def _read_a_sample(dataset: Any, seed: int, index: int = 0) -> None:
    seed_host(seed)
    with suppress(Exception):  # training will report the error, and say where in the data it is
        dataset[index]


@contextmanager
def _leaving_no_trace(trainer: Trainer) -> Iterator[Snapshot]:
    step, frozen = trainer.step, trainer.frozen
    parts: dict[str, Stateful] = {
        "The stream": trainer.stream,
        "task": step.task,
        "update": step.update,
    }
    states = {name: copied(part.state_dict(), f"{name}.state_dict()") for name, part in parts.items()}
    found = Snapshot(trainer.attributes.roots, watches_weight=lambda weight: not frozen.holds(weight))
    with generators_preserved(trainer.parallel.device):
        try:
            yield found
        finally:
            step.model.zero_grad()
            frozen.put_back_changed()
            found.put_back()
            for name, part in parts.items():
                part.load_state_dict(states[name])


def _rehearse(trainer: Trainer, batch: Batch, found: Snapshot) -> dict[str, dict[str, float]]:
    """Runs a step that moves no optimizer, and returns its sums by optimizer."""
    step, parallel, own = trainer.step, trainer.parallel, _parameters_of_task(found)

    def rehearse(seed: int) -> None:
        seed_everything(seed)
        for weight in step.parameters(step.optimizers) if seed else ():
            weight.detach().mul_(1.01)  # so that a value computed from the weights is not taken for a cache
        step.rehearse([batch])

    for parameter in own.values():
        parameter.grad = None
    rehearse(0)
    tags.step_values(step)  # refuses what it could not log
    if untrained := [path for path, parameter in own.items() if parameter.grad is not None]:
        raise UsageError(
            f"{untrained[0]} is a parameter of the task, so it would not be trained. Move it into the "
            "model; or if it is meant to stay as it is, call requires_grad_(False) on it."
        )
    for name in step.optimizers:
        if name not in step.turns or not step.turns[name].rates:
            log.warning("The update's first step does not apply the optimizer '%s'.", name)
        elif name not in step.results and hasattr(step.task, f"{name}_loss"):
            raise UsageError(
                f"optimizers.{name} would train on the main loss, and never on the task's {name}_loss. "
                "Add update=alternating; or if that is meant, give the method another name."
            )
    parallel.treat_as_buffers(_moved_by_forward(trainer, found))
    step.running_state.follow(step.model, _running_statistics(step.model, found))
    sums = {name: result.sums for name, result in step.results.items()}
    trainer.attributes.find_caches(
        found, rehearse, parallel.processes.any, within=("model", "task", "update")
    )
    return sums


def _moved_by_forward(trainer: Trainer, found: Snapshot) -> list[Tensor]:
    """Returns the parameters that have moved in any process. A user's update may move those that it trains."""
    arrays = [change.holder.thing for change in found.changes() if isinstance(change.holder, Array)]
    moved, step = set(map(id, [*arrays, *trainer.frozen.put_back_changed()])), trainer.step
    parameters = [weight for weight in step.model.parameters() if step.is_plain or not weight.requires_grad]
    counts = trainer.processes.sum([float(id(weight) in moved) for weight in parameters] or [0.0])
    return list(compress(parameters, counts))


def _running_statistics(model: nn.Module, found: Snapshot) -> list[Change]:
    """Returns the arrays that have moved among the plain attributes of the model and the task."""
    pruned = (getattr(module, name) for module in model.modules() for name in pruned_in(module))
    weights = set(map(id, chain(model.parameters(), model.buffers(), pruned)))
    return [
        change
        for change in found.changes()
        if is_within(change.path, ("model", "task"))
        and isinstance(change.value, Tensor | np.ndarray)
        and not isinstance(change.holder, Generator)
        and weights.isdisjoint((id(change.holder.thing), id(change.value)))
    ]


def _parameters_of_task(found: Snapshot) -> dict[str, Tensor]:
    """Returns the task's trainable tensors by path, except those of its own optimizers or eval-mode modules."""
    held = {path: holder.thing for path, holder in found.holders.items() if path.startswith("task.")}
    optimizers = (thing for thing in held.values() if isinstance(thing, Optimizer))
    taken = {p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    resting = (thing for thing in held.values() if isinstance(thing, nn.Module) and not thing.training)
    taken |= {p for module in resting for p in module.parameters(recurse=False)}
    return {
        path: thing
        for path, thing in held.items()
        if isinstance(thing, Tensor) and thing.requires_grad and thing.is_leaf and thing not in taken
    }


def _check_watched(
    tags: Collection[str], watchers: Mapping[str, Any], ranked_by: str, validating: bool
) -> None:
    for key, watcher in watchers.items():
        metric = getattr(watcher, "watches", None)
        if metric and is_left_to_watch(metric, validating):
            raise UsageError(f"{key} reads {metric}, so it needs validation data and trainer.validate=true.")
        if metric and metric not in tags:
            raise not_logged(f"{key}.metric", metric, tags)
    if not (
        ranked_by in tags or ranked_by.startswith(_LATE_PREFIXES) or is_left_to_watch(ranked_by, validating)
    ):
        raise not_logged("checkpoint.metric", ranked_by, tags)


def _check_modes(parts: Mapping[str, Any]) -> None:
    for key, part in parts.items():
        if isinstance(part, Ranks) and not (part.mode or known_mode(part.metric)):
            name = part.metric.rpartition("/")[2].removesuffix("_step")
            raise UsageError(
                f"Is a lower or a higher {part.metric} better? Set {key}.mode=min or {key}.mode=max; or for a metric of "
                f"the task's, declare it in the task's class, as in metric_modes = {{'{name}': 'max'}}."
            )
