"""`steadytrain watch`, which scores a run's checkpoints from another process while it trains."""

import logging
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from steadytrain.cli.options import add_data_path, add_device, add_run, at_least_one, non_negative
from steadytrain.config.saved import read_config
from steadytrain.errors import DamagedError, UsageError
from steadytrain.files.io import to_json, writing
from steadytrain.launch.saved_run import SavedRun
from steadytrain.loggers import events
from steadytrain.runs import Checkpoints, RunFolder, checksums, new_checkpoints
from steadytrain.runs.catalog import read_score, score_path
from steadytrain.runs.record import FINISHED
from steadytrain.runs.watching import POLL_SECONDS

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser)
    add_device(parser)
    add_data_path(parser)
    parser.add_argument("--split", choices=("valid", "test"), default="valid")
    parser.add_argument("--save-arrays", action="store_true", help="write arrays/SPLIT/step_N.npz")
    parser.add_argument("--all", action="store_true", help="every checkpoint, not only the latest")
    parser.add_argument(
        "--every", type=at_least_one, default=1, metavar="N", help="only steps that N divides"
    )
    parser.add_argument(
        "--wait", type=non_negative, default=60.0, metavar="SECONDS", help="for the run to start"
    )


def main(options: Namespace) -> None:
    """Scores each new checkpoint until the run ends. Scores go to standard output, watch/ and TensorBoard."""
    folder, split = RunFolder(options.run), options.split
    folder.check_links(options.trust)
    _wait_for_start(folder, options.wait)
    # The watcher registers before the slow build, so that the run keeps the checkpoints that appear meanwhile.
    with new_checkpoints(
        folder.path, latest_only=not options.all, every=options.every, name=split, trust=options.trust
    ) as checkpoints:
        run = SavedRun(folder.path, options.device, options.threads, options.trust, options.data_path)
        run.check_split(split)
        curve = _Curve(folder, split)
        for checkpoint in checkpoints:
            try:
                run.load(checkpoint)
            except (DamagedError, FileNotFoundError) as error:
                log.warning(
                    "Step %d is passed over: %s",
                    checkpoint.step,
                    error if checkpoint.path.exists() else "it is gone.",
                )
                continue
            metrics = run.evaluate(split, checkpoint.step if options.save_arrays else None)
            position = {"step": checkpoint.step, "epoch": checkpoint.epoch}
            score = {**position, "checksum": checkpoint.checksum, "time": time.time(), "metrics": metrics}
            # The score's `checksum` field is the checkpoint's, so the file's own checksum goes in a file beside it.
            checksums.write(score_path(folder, split, checkpoint.step), to_json(score, indent=2))
            curve.add(score)
            print(to_json(position | metrics), flush=True)
    _tidy(folder)


def _wait_for_start(folder: RunFolder, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    if not folder.record().exists:
        log.info("Waiting for a run to start in %s", folder.path)
    while not folder.record().exists:
        if time.monotonic() > deadline and not folder.lock.is_held():
            raise UsageError(f"No run started in {folder.path} within {seconds:g} seconds (--wait).")
        time.sleep(POLL_SECONDS)


class _Curve:
    """The watcher's TensorBoard run, by step. It starts as a copy of the score files, so a kill costs no point."""

    def __init__(self, folder: RunFolder, split: str) -> None:
        self._scores, self._events = folder.watch / split, folder.tensorboard / f"watch_{split}"
        self._rebuild()

    def _rebuild(self) -> None:
        self._path, self._last = events.start_anew(self._events, ()), -1
        for path in sorted(self._scores.glob(f"step_{'[0-9]' * 9}.json")):
            if score := read_score(path):
                self.add(score)

    def add(self, score: dict[str, Any]) -> None:
        if score["step"] <= self._last:  # the run has been rewound
            self._rebuild()
            return
        self._last = score["step"]
        scalars = {tag: float(value) for tag, value in score["metrics"].items()}
        with writing(self._path), self._path.open("ab") as file:
            file.write(events.scalars_record(score["time"], score["step"], scalars))


def _tidy(folder: RunFolder) -> None:
    """Prunes the checkpoints that were kept for this watcher and records the best, as a finished run cannot."""
    if folder.record().status in FINISHED and folder.lock.acquire(patience=0):
        try:
            settings = read_config(folder.standing_config)["checkpoint"]
            checkpoints = Checkpoints(
                folder=folder, **{key: value for key, value in settings.items() if key != "_target_"}
            )
            checkpoints.prune()
            if checkpoints.metric not in folder.record().metrics:
                folder.update(best=checkpoints.best_record())
        finally:
            folder.lock.release()
