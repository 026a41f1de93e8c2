"""A sweep's keys, for TensorBoard's HParams page."""

import re
from collections.abc import Sequence

from steadytrain.files import replacing
from steadytrain.loggers import events
from steadytrain.sweeps.folder import SweepFolder, SweepJob


def _is_number(text: str) -> bool:
    return re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) is not None


def write_hparams(sweep: SweepFolder, jobs: Sequence[SweepJob], swept: Sequence[str], metric: str) -> None:
    from tensorboard.plugins.hparams import summary_v2 as hparams

    keys = swept or list(jobs[0].settings) or ["job"]
    numeric = {key for key in keys if all(_is_number(job.settings.get(key, "")) for job in jobs)}
    values = [
        {key: (float if key in numeric else str)(job.settings.get(key, "")) for key in keys} for job in jobs
    ]
    # The page hides the runs whose values lie outside a column's domain.
    domains = {key: sorted({each[key] for each in values}) for key in keys}
    columns = [hparams.HParam(key, hparams.Discrete(domain)) for key, domain in domains.items()]
    metrics = [hparams.Metric("best/value", display_name=f"best {metric}"), hparams.Metric("train/loss")]
    summaries = {sweep.path: hparams.hparams_config_pb(columns, metrics)}
    for job, settings in zip(jobs, values, strict=True):
        if job.folder.tensorboard.is_dir():
            summaries[job.folder.tensorboard] = hparams.hparams_pb(settings, trial_id=job.folder.path.name)
    for folder, summary in summaries.items():
        with replacing(folder / "events.out.tfevents.0.hparams") as temporary:
            # Before step 0, from which a run's own file purges.
            temporary.write_bytes(events.header(0.0) + events.record(wall_time=0.0, step=-1, summary=summary))
