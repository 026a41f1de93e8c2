"""Reruns part of a run, a stretch at a time, each with the config, threads and processes that it had."""

import copy
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from steadytrain.config import live
from steadytrain.config.components import Config
from steadytrain.config.loading import load_config
from steadytrain.config.trust import check_trusted
from steadytrain.engine import Trainer
from steadytrain.errors import DamagedError, UsageError
from steadytrain.files.io import read_json, write_json
from steadytrain.hardware.processes import Processes
from steadytrain.launch.context import Builder, ScratchRun
from steadytrain.launch.sources import changed_files, present_sources
from steadytrain.reproduce.additions import Additions
from steadytrain.reproduce.comparing import Difference, Rerun
from steadytrain.reproduce.history import History, Stretch
from steadytrain.runs import RunFolder, migrate
from steadytrain.runs.code import KeptCode, check_usable, code_in_use
from steadytrain.runs.folder import step_folders, step_name
from steadytrain.runs.record import Start
from steadytrain.runs.storage import verify

_STANDARD_ERROR = 2
_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


@dataclass(frozen=True)
class Order:
    """Says which steps to rerun, and how. It goes as JSON to workers, which may run an older release's code."""

    run: str
    scratch: str
    start: int  # a step at which the run has a checkpoint, or 0
    end: int
    saves: list[int] = field(default_factory=list)  # the steps that a branch needs saved; empty for verify
    trust: bool = False
    saved_code: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, in the place of the run's
    stretch: int = 0  # the one in hand, by its place in the history
    # For `inspect`: nodes to merge into the config. It is sent only if there are any, since an older worker has none.
    additions: dict[str, Any] = field(default_factory=dict)


@dataclass
class Result:
    """What a rerun found, summed over the stretches up to the first that differs."""

    difference: Difference | None = None
    stretch: int = 0  # the last that was rerun
    values: int = 0  # how many were the same
    checkpoints: int = 0  # how many had their weights compared
    changed_code: list[str] = field(default_factory=list)
    changed_data: str | None = None
    device: str = ""
    is_renamed: bool = False


def latest_start(folder: RunFolder, at_most: int) -> int:
    """Returns the step of the latest undamaged checkpoint up to `at_most`, or 0."""
    for step, path in reversed(step_folders(folder.checkpoints).items()):
        try:
            if step <= at_most and verify(path):
                return step
        except DamagedError:
            continue
    return 0


def rerun(
    order: Order,
    build: Builder,
    processes: Processes,
    nodes: Mapping[str, Config] | None = None,
) -> Result:
    """Reruns what the order names, up to the first difference. `nodes` carry the objects of a caller of `fit`.

    A stretch that needs other code, or another number of processes, is rerun by worker.py.
    """
    history, total = History(RunFolder(order.run)), Result()
    first, last = (history.stretches.index(history.at(step)) for step in (order.start, order.end))
    for place in range(first, last + 1):
        start, own = history.stretches[place].start, replace(order, stretch=place)
        kept = KeptCode.read(history.folder, start.code) if order.saved_code else None
        if kept:
            check_usable(kept, order.trust, _trust_flag(order))
        if start.processes == processes.count and (not kept or kept.path == code_in_use()):
            result = rerun_stretch(own, build, processes, nodes)
        else:
            result = processes.on_main(lambda: _in_other_processes(own, start))  # noqa: B023
        if result.difference and result.difference.last_same is None and place > first:
            result.difference = result.difference._replace(last_same=start.step)
        total = replace(
            result,
            values=total.values + result.values,
            checkpoints=total.checkpoints + result.checkpoints,
            is_renamed=total.is_renamed or result.is_renamed,
            changed_code=sorted({*result.changed_code, *(() if result.difference else total.changed_code)}),
        )
        if result.difference:
            break
    return total


def _trust_flag(order: Order) -> str:
    return "trust=true" if order.saves else "--trust"


def rerun_stretch(
    order: Order, build: Builder, processes: Processes, nodes: Mapping[str, Config] | None = None
) -> Result:
    """Builds a trainer in the scratch folder, and reruns one stretch in these processes, which must all call this."""
    history = History(RunFolder(order.run))
    checkpoint = _checkpoint_to_start_from(order, history)
    run = scratch_run(order, history, processes, checkpoint is not None, nodes)

    def changed_code() -> list[str]:
        with suppress(UsageError):  # it has no code
            kept = KeptCode.read(history.folder, history.stretches[order.stretch].start.code)
            return changed_files(kept, present_sources(kept, build))
        return []

    with run.built(build) as trainer:
        is_edited = not order.saves and processes.any(bool(changed_code()))
        result = _run(
            Rerun(trainer, history.folder, history.has_ended, is_edited), trainer, order, history, checkpoint
        )
    result.changed_code, result.changed_data = changed_code(), run.changed_data
    return processes.gather(result)[0]


def scratch_run(
    order: Order,
    history: History,
    processes: Processes,
    has_state: bool,
    nodes: Mapping[str, Config] | None = None,
    kind: type[ScratchRun] = ScratchRun,
) -> ScratchRun:
    """Returns what builds the order's stretch as the run had it. `has_state` says that a checkpoint will be loaded."""
    folder, stretch = history.folder, history.stretches[order.stretch]
    check_trusted(stretch.config, folder.config, folder.path, order.trust, _trust_flag(order))
    run = kind(
        _config_of(stretch, history, order, nodes or {}),
        Path(order.scratch),
        processes,
        past=folder,
        has_state=has_state,
        revision=stretch.revision,
        # `fit` leaves denormal numbers as its caller has them.
        owns_process=nodes is None and not stretch.is_by_fit,
        allows_changed_data=not order.saves,
    )
    if not has_state and (origin := run.config.get("init_from")) and not os.path.exists(origin):
        raise UsageError(
            f"This run began with the weights of {origin}, which are gone. "
            "It can be rerun only from one of its checkpoints: give a later step, or to verify, --steps."
        )
    return run


def _checkpoint_to_start_from(order: Order, history: History) -> Path | None:
    stretch = history.stretches[order.stretch]
    if stretch is not history.at(order.start):  # the stretch before has saved it
        return RunFolder(order.scratch).checkpoints / step_name(stretch.step)
    path = history.folder.checkpoints / step_name(order.start)
    return path if order.start or (order.saves and path.exists()) else None


def _config_of(stretch: Stretch, history: History, order: Order, nodes: Mapping[str, Config]) -> Config:
    """Returns the stretch's config, with what its start found out written in, and the order's own settings."""
    saved: Config = copy.deepcopy(stretch.config) | {"logger": {}, "trust": order.trust}
    first, described = history.starts[0], live.descriptions(saved)
    if absent := described.keys() - nodes.keys():
        raise UsageError(
            f"This run was trained on live objects ({', '.join(sorted(absent))}), which its folder does not hold. "
            "Only steadytrain.fit can rerun it, given them again with branch=RUN@STEP."
        )
    saved["trainer"]["threads"] = stretch.start.threads
    saved["init_from"] = first.initial_weights or saved.get("init_from")
    if first.pretrained and first.pretrained["revision"]:
        saved["model"]["revision"] = first.pretrained["revision"]
    for key, value in order.settings.items():
        *parents, name = key.split(".")
        if name not in (node := reduce(getitem, parents, saved)):
            raise UsageError(f"This run has no {key} to set.")
        node[name] = value
    for group, added in order.additions.items():
        saved[group] = (saved.get(group) or {}) | added
    return load_config(saved, nodes={key: nodes[key] for key in described})[0]


def _run(rerun: Rerun, trainer: Trainer, order: Order, history: History, checkpoint: Path | None) -> Result:
    """Runs the order's part of the stretch, and saves the steps that a branch or the next stretch needs."""
    stretch, later = history.stretches[order.stretch], history.stretches[order.stretch + 1 :]
    is_resumed_here = stretch.index > 0 and stretch.step >= order.start
    rerun.start(checkpoint, stretch.start if is_resumed_here else None)
    if any(
        migrate.hides_its_best(start.knows_best, start.changes)
        for start in history.starts[: stretch.index + 1]
    ):
        rerun.record.ignored += ("best/",)
    additions = Additions(trainer, rerun.record) if order.additions and trainer.processes.is_main else None
    try:
        following = later[0] if later and later[0].step <= order.end else None
        stops = {step: True for step in order.saves if step >= trainer.progress.step}
        if following:
            stops = {step: True for step in stops if step < following.step}
            stops[following.step] = following.validated
        for step, validated in sorted(stops.items()):
            rerun.run_to(step, validated)
            if rerun.holds():
                rerun.save()
        if not (following or order.saves or order.end < history.last_step):
            rerun.run_to(order.end, validated=False)
            rerun.finish(history.record)
        elif not following and (order.start < order.end or not checkpoint):
            rerun.run_to(order.end)
            rerun.run_to_next_evidence(later[0].step if later else history.last_step)
    finally:
        rerun.close()
    if additions:
        additions.close()
    record = rerun.record
    return Result(
        record.difference,
        order.stretch,
        record.compared,
        rerun.checkpoints_compared,
        device=trainer.parallel.device.type,
        is_renamed=rerun.is_renamed,
    )


@contextmanager
def started(
    module: str, start: Start, argument: Path, stdin: Any = None, **variables: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a module of this package with as many processes and threads as a start had, and ends it afterwards.

    `variables` are added to its environment, unless the user has set them.
    """
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]
    launcher = ["-m", *torchrun, str(start.processes)] if start.processes > 1 else []
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OF_TORCHRUN)}
    environment |= {
        "PYTHONPATH": os.pathsep.join(
            folder or os.getcwd() for folder in sys.path if folder != str(code_in_use())
        ),
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": str(start.threads),
    }
    words = [sys.executable, *launcher, "-m", f"{__package__}.{module}", str(argument)]
    # What the user's code prints must not get among a command's results.
    with subprocess.Popen(words, env=variables | environment, stdin=stdin, stdout=_STANDARD_ERROR) as child:
        try:
            yield child
        finally:
            child.terminate()


def _in_other_processes(order: Order, start: Start) -> Result:
    """Has worker.py rerun the stretch, with as many processes and threads as it had, and returns the result."""
    order_file = Path(order.scratch, ".order.json")
    code = start.code if order.saved_code else None
    fields = {name: value for name, value in asdict(order).items() if value or name != "additions"}
    write_json(order_file, {"order": fields, "code": code, "sender": os.getpid()})
    with started("worker", start, order_file) as child:
        child.wait()
    answer = read_json(order_file)
    order_file.unlink()
    if "result" not in answer:
        raise UsageError(answer.get("error") or "The rerun has failed, with the error above.")
    result = Result(**answer["result"])
    return replace(result, difference=result.difference and Difference(*result.difference))
