"""The start-up check: one train and one validation batch, which leave no trace."""

import logging
import math
from typing import TYPE_CHECKING

from steadytrain.engine import startup, tags
from steadytrain.engine.epoch_line import train_scalars

if TYPE_CHECKING:
    from steadytrain.engine.trainer import Trainer

log = logging.getLogger(__name__)


def check_first_step(trainer: "Trainer") -> None:
    parallel, step, stream, frozen = trainer.parallel, trainer.step, trainer.streams["train"], trainer.frozen
    if (trainer.validate_every or 0) > (trainer.total_steps or math.inf):
        log.warning(
            "trainer.validate_every is more than the run's %d steps, so it never comes.", trainer.total_steps
        )
    trainer.apply_value_policies()
    frozen.look()
    with startup.leaving_no_trace(step, stream, frozen, parallel.device) as found:
        sums = startup.probe(step, next(stream))
        parallel.moved_by_forward[:] = startup.moved_by_forward(found, frozen, step, parallel.processes)
        trainer.registry.state_dict()  # refuses what a checkpoint could not hold
        trainer.unsaved.warn()
        validated = trainer.validation.tags()
    trainer.step_tags = set(map(tags.on_step_axis, validated)) if trainer.validate_every else set()
    logged = {*train_scalars(trainer, sums, 1.0), *validated, *trainer.step_tags}
    watchers = trainer.all_optimizers.by_key("optimizer") | trainer.all_optimizers.by_key("scheduler")
    watchers |= startup.by_key(trainer.policies)
    startup.check_watched(logged, watchers, trainer.checkpoints.metric, trainer.validate)
    startup.check_modes({"checkpoint": trainer.checkpoints} | watchers)
