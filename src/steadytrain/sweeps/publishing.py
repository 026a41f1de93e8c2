"""Writes a sweep's ranking into its folder: leaderboard.csv, and what TensorBoard's HParams page reads."""

import io
import re

from steadytrain.files.io import replacing, write_text
from steadytrain.files.tables import write_rows
from steadytrain.loggers import events
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.sweeps.folder import SweepFolder


def publish(board: Leaderboard, sweep: SweepFolder) -> None:
    """Writes both, in place of what was there."""
    text = io.StringIO()
    write_rows(text, board.table())
    write_text(sweep.path / "leaderboard.csv", text.getvalue())
    _write_hparams(board, sweep)


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def _write_hparams(board: Leaderboard, sweep: SweepFolder) -> None:
    """Writes the event files from which TensorBoard's HParams page shows each job's swept values."""
    from tensorboard.plugins.hparams import summary_v2 as hparams

    jobs = board.jobs
    keys = board.swept or list(jobs[0].settings) or ["job"]
    numeric = {key for key in keys if all(_is_number(job.settings.get(key, "")) for job in jobs)}
    values = [
        {key: (float if key in numeric else str)(job.settings.get(key, "")) for key in keys} for job in jobs
    ]
    # The page hides the runs whose values lie outside a column's domain.
    domains = {key: sorted({settings[key] for settings in values}) for key in keys}
    columns = [hparams.HParam(key, hparams.Discrete(domain)) for key, domain in domains.items()]
    # The page shows a tag's last value, and best/value may be from before a job changed its settings.
    tag, role = (board.metric, "last") if any(job.changed_at for job in jobs) else ("best/value", "best")
    metrics = [hparams.Metric(tag, display_name=f"{role} {board.metric}"), hparams.Metric("train/loss")]
    summaries = {sweep.path: hparams.hparams_config_pb(columns, metrics)}
    for job, settings in zip(jobs, values, strict=True):
        if job.folder.tensorboard.is_dir():
            summaries[job.folder.tensorboard] = hparams.hparams_pb(settings, trial_id=job.folder.path.name)
    for folder, summary in summaries.items():
        with replacing(folder / "events.out.tfevents.0.hparams") as temporary:
            # Step -1 keeps this record from being purged, since a run's own event file purges from step 0 on.
            temporary.write_bytes(events.header(0.0) + events.record(wall_time=0.0, step=-1, summary=summary))
