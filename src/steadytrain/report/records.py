"""`steadytrain.results`, which gives runs as flat dicts, for pandas."""

from pathlib import Path
from typing import Any

from steadytrain.cli.gathering import gather
from steadytrain.ranking.comparable import with_outdated_unscored
from steadytrain.ranking.results import Result
from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.settings import EARLIER, in_words


def results(*folders: Path | str, trust: bool = False) -> list[dict[str, Any]]:
    """Returns a dict for each run in these runs, sweeps or folders of them. By default it looks in outputs/.

    Each has the run's `path`, `status` and `step`, its settings by dotted key, and its scores by tag. Those are of the
    step `best_step`. `pandas.DataFrame` takes the list.
    """
    gathered = gather(folders or ["outputs"], trust)
    jobs = (job for jobs in gathered.sweeps.values() for job in with_outdated_unscored(jobs))
    return [_flat(result) for result in (*gathered.runs, *jobs)]


def _flat(result: Result) -> dict[str, Any]:
    own = {"path": str(result.folder.path), "status": result.status, "step": result.record.step}
    own |= {"best_step": result.scored_step, EARLIER: in_words(result.changes) or None}
    # A sweep's overrides add the names of the config groups that it chose, which no config has.
    settings = {
        key: value for key, value in (result.settings | result.values).items() if key not in INVOCATION_KEYS
    }
    return own | {key: value for key, value in settings.items() if key not in own} | result.scores
