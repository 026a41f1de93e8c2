"""`steadytrain inspect` reruns a run with further policies or metrics, and adds what they log to it."""

import logging
import math
import os
import re
import shutil
import signal
import sys
import tempfile
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from steadytrain.cli.options import add_data_path, add_trust
from steadytrain.config.arguments import Arguments, key_of
from steadytrain.config.components import entries
from steadytrain.config.defaults import built_by
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import load_config
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes, under_torchrun
from steadytrain.launch.script import ROOT, load_script
from steadytrain.loggers.inspected import Inspected
from steadytrain.loggers.metrics import rewrite_events
from steadytrain.reproduce.any_step import may_use_kept_code
from steadytrain.reproduce.comparing import values_of
from steadytrain.reproduce.diagnosis import changes_since, told
from steadytrain.reproduce.history import History
from steadytrain.reproduce.rerun import Order, Result, latest_start, rerun
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode

log = logging.getLogger(__name__)

_MAY_ADD = re.compile(r"policy([.@].+)?|metrics\..+|trainer\.log_(every|samples)")
_TAGS_SHOWN = 6


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument(
        "overrides", nargs="*", help="such as +policy=layers, +metrics.NAME=... or trainer.log_every=1"
    )
    parser.add_argument(
        "--steps", type=_range, default=(0, math.inf), metavar="A:B", help="only these steps, both included"
    )
    parser.add_argument("--saved-code", action="store_true", help="use the code that the run has kept")
    add_trust(parser)
    add_data_path(parser)


def _range(text: str) -> tuple[int, float]:
    if found := re.fullmatch(r"(\d*):(\d*)", text):
        first, last = int(found[1] or 0), int(found[2]) if found[2] else math.inf
        if max(first, 1) <= last:
            return first, last
    raise ArgumentTypeError(f"must be a first and a last step, as in 100:200, 100: or :200, not {text}")


def main(options: Namespace) -> int:
    """Reruns the steps, and adds the new values to the run. After an interruption it adds those that were checked."""
    history = _open(options)
    folder, (first, last) = history.folder, options.steps
    if first > (end := min(last, history.last_step)):
        raise UsageError(f"{options.run} has reached only step {history.last_step}.")
    data_path = (
        {"data.path": str(Path(options.data_path).expanduser().absolute())} if options.data_path else {}
    )
    additions = _additions(history, options, data_path)
    signal.signal(signal.SIGTERM, _terminate)
    start = latest_start(folder, first - 1)
    policies = entries(additions, "policy").items()
    if start and (
        unsure := [
            name
            for name, node in policies
            if not getattr(built_by(f"policy.{name}", node), "is_stateless", False)
        ]
    ):
        log.info(
            "policy.%s may remember earlier steps, so it is shown the run from its start. "
            "If it does not, give its class `is_stateless = True`.",
            unsure[0],
        )
        start = 0
    with tempfile.TemporaryDirectory(prefix="inspect-") as scratch:
        order = Order(
            str(folder.path), scratch, start, end, trust=options.trust, saved_code=options.saved_code
        )
        order = replace(order, settings=data_path, additions=additions)
        try:
            _rerun(history, order)
            ending = None
        except KeyboardInterrupt as interruption:
            ending = signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT
        reached = _add(history, Inspected(RunFolder(scratch)), first, last)
    if not ending:
        return 0
    rest = f"{max(reached + 1, first)}:{'' if last == math.inf else last}"
    log.info("Interrupted. For the rest, repeat the command with --steps %s", rest)
    return 128 + ending


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a rerun as Ctrl-C does."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _open(options: Namespace) -> History:
    if under_torchrun():
        raise UsageError("Start inspect without torchrun. It starts as many processes as the run had.")
    folder = RunFolder.existing(options.run, options.trust)
    if folder.lock.is_held():
        raise UsageError(f"{options.run} is training. Inspect it once it has ended or paused.")
    if not os.access(folder.path, os.W_OK):
        raise UsageError(
            f"{options.run} cannot be written to, so nothing could be added to it. Inspect a copy."
        )
    folder.warn_of_losses()
    history = History(folder)
    if options.saved_code and not _can_inspect_with_kept_code(history, trust=True):
        raise UsageError("This run has kept no code that can inspect. Try it without --saved-code.")
    return history


def _can_inspect_with_kept_code(history: History, trust: bool) -> bool:
    package = __name__.partition(".")[0]
    return may_use_kept_code(history, trust) and all(
        f"{package}/__init__.py" not in files or f"{package}/reproduce/hindsight.py" in files
        for files in (
            KeptCode.read(history.folder, stretch.start.code).files for stretch in history.stretches
        )
    )


def _additions(history: History, options: Namespace, settings: dict[str, str]) -> dict[str, Any]:
    """Returns the nodes of the config that the overrides add or change, by top-level key."""
    arguments = Arguments.parse(options.overrides)
    wrong = [
        *arguments.flags,
        *(word for word in arguments.overrides if not _MAY_ADD.fullmatch(key_of(word))),
    ]
    if wrong or not arguments.overrides:
        raise UsageError(
            "inspect takes what is to be logged as well: +policy=NAME, a policy's settings, +metrics.NAME=... or "
            "trainer.log_every=N."
            + (f" Not {wrong[0]}: to train on with another setting, use branch=RUN@STEP." if wrong else "")
        )
    # They are read as a resume would read them.
    words = [
        f"resume={history.folder.path}",
        f"trust={options.trust}",
        *(f"{key}={value}" for key, value in settings.items()),
    ]
    config, _ = load_config(
        Arguments.parse([*words, *options.overrides]), Invocation(ROOT / "conf", ("steadytrain", "inspect"))
    )
    named = {group: set[str]() for group in ("policy", "metrics", "trainer")}
    for word in arguments.overrides:
        group, name, *_ = f"{key_of(word)}.".rpartition("@")[2].split(".")
        named[group].add(name)
    additions = {
        group: {name: config[group].get(name) for name in names if name} for group, names in named.items()
    }
    every = additions["trainer"].get("log_every")
    for logged in {stretch.config["trainer"]["log_every"] for stretch in history.stretches} if every else ():
        if logged % every:
            raise UsageError(
                f"The run has logged every {logged} steps, so trainer.log_every must divide {logged}."
            )
    return {group: nodes for group, nodes in additions.items() if nodes}


def _rerun(history: History, order: Order) -> None:
    log.info("Rerunning from step %d to %d.", order.start, order.end)
    with redirect_stdout(sys.stderr):
        result = rerun(order, load_script().build, Processes())
    if not result.difference:
        return
    if order.saved_code or not (result.changed_code and _can_inspect_with_kept_code(history, order.trust)):
        raise _refusal(result, history, order)
    log.info(
        "The rerun differs at step %d, and the code has changed, so the kept code is tried.",
        result.difference.step,
    )
    shutil.rmtree(order.scratch)
    os.mkdir(order.scratch)
    _rerun(history, replace(order, saved_code=True))


def _refusal(result: Result, history: History, order: Order) -> UsageError:
    assert result.difference
    lines = [
        f"Nothing was added, since the rerun differs from the run at step {result.difference.step}:",
        *told(result.difference),
    ]
    lines.append(
        "An addition may only observe: not change a weight, draw from the global generators, stop the run, "
        "or take away a tag that the run has logged."
    )
    if changes := list(changes_since(result, history, order)):
        lines += ["The cause may also be:", *(f"  {change}" for change in changes)]
    return UsageError("\n".join(lines))


def _add(history: History, new: Inspected, first: int, last: float) -> int:
    """Adds the lines of the wanted steps to the run, says what they hold, and returns the last one's step."""
    folder = history.folder

    def is_wanted(line: dict[str, Any]) -> bool:
        return first <= line["step"] <= last

    tags, reached = dict[str, None](), 0
    for line in filter(is_wanted, chain(new.scalars, new.media)):
        tags, reached = tags | dict.fromkeys(values_of(line)), max(reached, line["step"])
    if not tags:
        print(
            "Nothing was added: in the steps that were checked, the rerun logged nothing that the run had not."
        )
        return reached
    if not folder.lock.acquire() or folder.record().origins != history.record.origins:
        raise UsageError(f"Nothing was added, since {folder.path} has been resumed meanwhile.")
    try:
        Inspected(folder).take_in(new, is_wanted)
        rewrite_events(folder).close()
    finally:
        folder.lock.release()
    shown = ", ".join(list(tags)[:_TAGS_SHOWN])
    more = f" and {len(tags) - _TAGS_SHOWN} more" if len(tags) > _TAGS_SHOWN else ""
    print(f"The run's own numbers came out the same. Added, up to step {reached}: {shown}{more}.")
    return reached
