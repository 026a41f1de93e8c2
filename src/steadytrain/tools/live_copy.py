"""A copy of a run that stands still, while the run itself goes on saving, pruning and rolling back."""

import math
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from steadytrain.errors import UsageError
from steadytrain.files import is_same_file, writing
from steadytrain.loggers.media import media_file
from steadytrain.loggers.metrics import metrics_file
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import step_folders

_ATTEMPTS = 20


def copy_live_run(run: RunFolder, place: Path) -> RunFolder:
    """Copies the run as it was at its latest checkpoint. What the run only adds to is linked, not copied."""
    for _ in range(_ATTEMPTS):
        shutil.rmtree(place, ignore_errors=True)
        with writing(place):
            place.mkdir()
            if _try_copy(run, copy := RunFolder(place)):
                return copy
    raise UsageError(f"{run.path} changes faster than it can be copied. Pause the run, or wait for its end.")


def _try_copy(run: RunFolder, copy: RunFolder) -> bool:
    """Returns False if the run has rolled back meanwhile, or taken its latest checkpoint away."""
    with ExitStack() as files:
        metrics = files.enter_context(run.metrics.open("rb")) if run.metrics.exists() else None
        for source in run.data, run.frozen, run.code, run.configs, run.watch:
            (copy.path / source.name).symlink_to(source)
        for source in run.config, run.config_in_force, run.rescored:
            if source.exists():
                shutil.copyfile(source, copy.path / source.name)
        copy.update(**run.record())
        saved = step_folders(run.checkpoints)
        copied = [
            step for step, path in reversed(saved.items()) if _copy_state(path, copy.checkpoints / path.name)
        ]
        latest = max(saved, default=math.inf)
        if saved and latest not in copied:
            return False
        # Media first: a step's media are written after its numbers, and must not be there without them.
        for lines in media_file(run.media), metrics_file(run.metrics):
            lines.copy_to(copy.path / lines.path.name, lambda line: line["step"] <= latest)
        return metrics is None or is_same_file(metrics.fileno(), run.metrics)  # a rollback writes it anew


def _copy_state(source: Path, target: Path) -> bool:
    """Returns False if it was pruned or replaced before all its files were open. After that, they stay readable."""
    with ExitStack() as stack:
        try:
            folder = os.open(source, os.O_RDONLY)
            stack.callback(os.close, folder)
            files = {
                path: stack.enter_context(path.open("rb")) for path in source.rglob("*") if path.is_file()
            }
        except FileNotFoundError:
            return False
        if not is_same_file(folder, source):
            return False
        for path, file in files.items():
            (copy := target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as written:
                shutil.copyfileobj(file, written)
    return True
