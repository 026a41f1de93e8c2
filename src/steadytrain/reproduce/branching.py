"""Makes a branch's folder, which is its parent's as it was at the step. From there on, a branch is a resume."""

import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from steadytrain.config import live
from steadytrain.config.components import Config
from steadytrain.config.saved import describe, differences, is_move, unresumable, write_config
from steadytrain.config.trust import check_trusted
from steadytrain.errors import UsageError
from steadytrain.files.io import sync, writing
from steadytrain.launch.bookkeeping import now
from steadytrain.launch.context import BuildContext, Builder
from steadytrain.loggers.metrics import read_metrics
from steadytrain.reproduce.diagnosis import report_of
from steadytrain.reproduce.history import History, split_point
from steadytrain.reproduce.parent_changes import write_plan
from steadytrain.reproduce.rerun import Order, latest_start, rerun
from steadytrain.runs import RunFolder, checksums
from steadytrain.runs.best import Criterion
from steadytrain.runs.catalog import list_checkpoints
from steadytrain.runs.folder import step_folders
from steadytrain.runs.record import Branch
from steadytrain.runs.storage import read_state

log = logging.getLogger(__name__)


def make_branch(job: BuildContext, saved: Config, build: Builder, overridden: Collection[str]) -> None:
    """Fills the job's folder with the parent's past, unless that is done already. Every process must call this.

    `saved` is the job's config as it would be saved. The files are gathered in .partial-branch/, which is renamed
    to .branch/ once it is whole, and then moved into place. So the same command can go on after a kill.
    """
    parent, which = split_point(job.config["branch"])
    if not which.isdigit():
        raise UsageError("branch works only on the command line or in fit, and not from a config file.")
    step, folder, on_main = int(which), job.folder, job.processes.on_main
    partial, ready = RunFolder(folder.path / ".partial-branch"), folder.path / ".branch"
    if not on_main(lambda: ready.exists() or _is_made(folder, parent, step)):
        history = History(RunFolder(parent))
        on_main(history.folder.warn_of_losses)
        moves = _check(job, saved, history, step)
        on_main(lambda: shutil.rmtree(partial.path, ignore_errors=True))
        try:
            on_main(lambda: write_plan(partial, history, step, overridden))
            _reach(job, history, step, moves, partial, build)
            on_main(lambda: _inherit(history, step, partial, ready))
            if not job.config.get("trust"):
                on_main(lambda: folder.owner.inherit(history.folder.owner))
        finally:
            if job.processes.is_main:
                shutil.rmtree(partial.path, ignore_errors=True)
    on_main(lambda: _move_in(ready))


def _is_made(folder: RunFolder, parent: str, step: int) -> bool:
    """Returns whether the folder already holds this branch, and raises if it cannot take a new one."""
    branch = folder.record().branch
    if branch and (branch.parent, branch.step) == (parent, step):
        return True
    if folder.config.exists() or folder.record().exists or folder.holds_results():
        raise UsageError(
            f"{folder.path} holds another run, and a branch is a new one. Choose another run_dir."
        )
    if folder.path.resolve().is_relative_to(parent):
        raise UsageError(f"{folder.path} is inside the parent, which a branch leaves untouched.")
    return False


def _check(job: BuildContext, saved: Config, history: History, step: int) -> Config:
    """Refuses a bad branch before the rerun, which may be long. Returns the new place of any moved data, by key."""
    config = history.at(step).config
    moves = {key: change["to"] for key, change in differences(config, saved).items() if is_move(key, change)}
    if fixed := {key: change for key, change in unresumable(config, saved).items() if key not in moves}:
        raise UsageError(
            f"A branch cannot change {describe(fixed)}.\n"
            "To start a new run from one of the parent's checkpoints, use init_from=RUN@STEP."
        )
    if (until := job.config.get("until")) is not None and until < step:
        raise UsageError(f"until={until} comes before the branch's first step, {step}.")
    for stretch in history.stretches:
        parent = history.folder
        check_trusted(stretch.config, parent.config, parent.path, bool(job.config.get("trust")), "trust=true")
    return moves


def _reach(
    job: BuildContext, history: History, step: int, moves: Config, scratch: RunFolder, build: Builder
) -> None:
    """Leaves the step's checkpoint in `scratch`, and that of the best up to there if the parent has pruned it."""
    parent, best = history.folder, _best_step(history, step)
    saves = [step] if best is None or best in step_folders(parent.checkpoints) else sorted({best, step})
    start = job.processes.on_main(lambda: latest_start(parent, saves[0]))
    if start < step:
        why = f", for the best weights so far, of step {best}" if start < latest_start(parent, step) else ""
        log.info("Rerunning %s from step %d to %d%s.", parent.path, start, step, why)
    order = Order(
        str(parent.path),
        str(scratch.path),
        start,
        step,
        saves,
        bool(job.config.get("trust")),
        bool(job.config.get("saved_code")),
        moves,
    )
    result = rerun(order, build, job.processes, None if job.owns_process else live.nodes_in(job.config))
    if result.difference:
        told = report_of(result, history, order, "saved_code=true")
        if not start and live.content_of(job.config["model"]) is not None:
            told += "\nA rerun from step 0 needs the model as it was before training: build it anew, after the same seed."
        raise UsageError(f"Step {step} of {parent.path} cannot be had again.\n{told}")


def _best_step(history: History, step: int) -> int | None:
    """Returns the step of the parent's best score up to `step`, from its log, or None if it keeps no best."""
    stretch = history.at(step)
    if not stretch.config["checkpoint"]["keep_best"]:
        return None
    criterion, best = Criterion.of(stretch.config), stretch.start.best
    since = stretch.step - (not stretch.validated) if stretch.start.knows_best else -1
    for line in read_metrics(history.folder.metrics):
        if since < line["step"] <= step:
            best = criterion.best_with(best, line, line["step"])
    return best["step"] if best else None


def _inherit(history: History, step: int, branch: RunFolder, ready: Path) -> None:
    """Copies the parent's files up to the step into `branch`, writes its record, and renames it to `ready`."""
    parent, stretch = history.folder, history.at(step)
    starts = history.starts[: stretch.index + 1]
    earlier = [
        checkpoint
        for checkpoint in list_checkpoints(parent)
        if checkpoint.step < step and not checkpoint.cut_short
    ]
    ledger = read_state(step_folders(branch.checkpoints)[step], lazily=True)["shared"]["ledger"]
    last_incident = max([step, *(last for _, last in ledger["rollbacks"])])
    # The lines after the step are cut off when the branch starts, as on any resume.
    paths = [parent.metrics, parent.media, *parent.tensorboard.glob("*.scalars"), parent.data, parent.frozen]
    paths += [
        parent.inspected,
        parent.incident_list,
        *(parent.config_before(index) for index in range(1, len(starts))),
    ]
    paths += [
        parent.code / f"{start.code}{end}"
        for start in starts
        if start.code is not None
        for end in ("", ".json")
    ]
    paths += [path for at, path in step_folders(parent.incidents).items() if at <= last_incident]
    paths += [parent.rescored] if any(start.withdrawn for start in starts) else []
    ranked = Criterion.of(stretch.config).rank(earlier)[: stretch.config["checkpoint"]["keep_best"]]
    paths += [
        checkpoint.path for checkpoint in ranked if checkpoint.step not in step_folders(branch.checkpoints)
    ]
    with writing(branch.path):
        # The lists last, since a live parent adds a line's checksum before the line.
        for path in dict.fromkeys(filter(Path.exists, [*paths, *map(checksums.list_of, paths)])):
            _copy(path, branch.path / path.relative_to(parent.path))
        write_config(stretch.config, branch)
        branch.update(
            status="paused",
            reason=None,
            provenance=starts[0],
            resumes=starts[1:],
            origins=[],
            branch=Branch(str(parent.path), step, now(), inherited_resumes=stretch.index),
        )
        branch.path.rename(ready)


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        for child in source.iterdir():
            _copy(child, target / child.name)
    elif not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        if target.suffix != ".py":
            sync(target)


def _move_in(ready: Path) -> None:
    """Moves the gathered files up into the run's folder, config.yaml last. A repeat finishes what a kill cut off."""
    if ready.exists():
        with writing(ready.parent):
            for path in sorted(ready.iterdir(), key=lambda path: path.name == "config.yaml"):
                if path.is_dir() and (ready.parent / path.name).exists():  # of a policy, or the user's
                    shutil.copytree(path, ready.parent / path.name, dirs_exist_ok=True)
                else:
                    path.rename(ready.parent / path.name)
            shutil.rmtree(ready)
