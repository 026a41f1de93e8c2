"""An epoch's line: gathered from training, validation and the policies, and then logged."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from steadytrain.boundary.media import apart
from steadytrain.contracts import MAIN, EpochFinished, Scalars
from steadytrain.engine import startup, tags
from steadytrain.engine.evaluation import Evaluation

if TYPE_CHECKING:
    from steadytrain.engine.trainer import Trainer


def report_epoch(trainer: "Trainer", evaluation: Evaluation) -> None:
    """Emits `epoch_finished`, and leaves the line in `progress.metrics`."""
    progress, metric = trainer.progress, trainer.checkpoints.metric
    trained = train_scalars(trainer, {MAIN: progress.sums, **progress.other_sums}, trainer.timing.train)
    line, media = apart(progress.scalars | trained | evaluation.metrics)
    if progress.skipped_steps:
        line["train/skipped_steps"] = float(progress.skipped_steps)
    line |= _best_scalars(trainer, line)
    event = EpochFinished(
        step=progress.step,
        epoch=progress.epoch,
        train_losses=tuple(progress.losses),
        metrics=dict(line),
        timing=trainer.timing.scalars(progress.epoch_steps),
        lr=progress.lr,
        arrays=evaluation.arrays,
        recorder_bytes=trainer.recorder.ring.bytes,
    )
    replies: dict[str, Any] = {}
    trainer.dispatch.emit("epoch_finished", event, replies)
    tags.refuse_taken(replies, line.keys() - progress.scalars.keys())
    added, added_media = apart(replies)
    # Time and memory differ between processes, and any tag may decide what is best.
    line = trainer.parallel.processes.gather(line | added)[0]
    if metric not in {*line, *trainer.step_tags} and not startup.is_left_to_watcher(metric, trainer.validate):
        raise startup.not_logged("checkpoint.metric", metric, line)
    progress.metrics, progress.metrics_step = line | _best_scalars(trainer, line), progress.step
    values = {**evaluation.media, **media, **added_media, **progress.metrics}
    trainer.metrics_log.write("epoch", progress.step, progress.epoch, values)


def train_scalars(trainer: "Trainer", sums: Mapping[str, Scalars], seconds: float) -> dict[str, float]:
    whole = trainer.step.whole_metrics.compute("train")
    driven = {f"policy/{name}": value for name, value in trainer.bindings.values.items()}
    return tags.epoch_scalars(sums, seconds, trainer.parallel.task.counts_tokens) | whole | driven


def _best_scalars(trainer: "Trainer", line: Scalars) -> dict[str, float]:
    progress, checkpoints = trainer.progress, trainer.checkpoints
    best = checkpoints.criterion.best_with(progress.best, line, progress.step)
    if best is None or checkpoints.metric not in {*line, *trainer.step_tags}:
        return {}
    return {"best/value": best["value"], "best/steps_since": float(progress.step - best["step"])}
