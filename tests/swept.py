"""Ways to start a sweep, and to read its folder."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

from helpers import TRAIN


def jobs(sweep, override=None):
    """All that have begun, or those with this override, by seed."""
    found = sorted(path.parent for path in Path(sweep).glob("*/run.json"))
    if override is None:
        return found
    overrides = {
        job: json.loads(Path(sweep, ".jobs", f"{job.name}.json").read_text())["overrides"] for job in found
    }
    return sorted((job for job in found if override in overrides[job]), key=overrides.get)


def leaderboard(sweep):
    with Path(sweep, "leaderboard.csv").open() as file:
        return list(csv.DictReader(file))


def start(*overrides, **environment):
    environment = {**os.environ, **environment}
    return subprocess.Popen(
        [sys.executable, TRAIN, *overrides, "run_dir=sweep"], env=environment, start_new_session=True
    )
