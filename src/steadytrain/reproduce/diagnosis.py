"""Puts a rerun's first difference into words, with its likely causes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch

from steadytrain.errors import UsageError
from steadytrain.launch.bookkeeping import present_start
from steadytrain.launch.sources import installed_packages
from steadytrain.reproduce.comparing import Difference
from steadytrain.reproduce.history import History
from steadytrain.reproduce.rerun import Order, Result
from steadytrain.runs.code import KeptCode

_SHOWN = 5


def told(difference: Difference) -> list[str]:
    """Returns indented lines that say what differs, and the last equal step if unlogged ones lie in between."""
    step, what, last_same, _ = difference
    lines = what[:_SHOWN] + ([f"and {len(what) - _SHOWN} more"] if len(what) > _SHOWN else [])
    if last_same is not None and last_same < step - 1:
        lines.append(f"all was the same at step {last_same}, and nothing is logged in between")
    return [f"  {line}" for line in lines]


def version_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Returns a line for each package whose version differs. Python, torch and numpy matter most, and come first."""
    names = sorted({*before, *after}, key=lambda name: (name not in ("python", "torch", "numpy"), name))
    return [
        f"{name}: {before.get(name, 'none')} -> {after.get(name, 'none')}"
        for name in names
        if before.get(name) != after.get(name)
    ]


def report_of(result: Result, history: History, order: Order, saved_code_flag: str) -> str:
    """Returns the message for a rerun that differs: at which step, in what, and the likely causes."""
    assert result.difference
    changes = list(changes_since(result, history, order, saved_code_flag))
    causes = changes or list(_other_causes(result, history, order))
    lines = [f"The rerun first differs at step {result.difference.step}:", *told(result.difference)]
    lines += ["Likely cause:" if len(causes) == 1 else "Likely causes:", *(f"  {cause}" for cause in causes)]
    return "\n".join(lines)


def changes_since(result: Result, history: History, order: Order, saved_code_flag: str = "") -> Iterator[str]:
    """Yields a line for each way in which the rerun's code, data, versions or hardware were not the run's."""
    start, here = history.stretches[result.stretch].start, present_start(None, 1, torch.device("cpu"))
    if result.changed_code:
        way_out = f" To rerun the code that was kept, add {saved_code_flag}." if saved_code_flag else ""
        # The user's own files come first, since an upgrade changes hundreds of the package's.
        files = sorted(
            result.changed_code, key=lambda name: name.startswith(f"{__name__.partition('.')[0]}/")
        )
        more = f" and {len(files) - _SHOWN} more" if len(files) > _SHOWN else ""
        yield f"code: {', '.join(files[:_SHOWN])}{more} changed.{'' if order.saved_code else way_out}"
    if result.changed_data:
        yield f"data: {result.changed_data} changed."
    then, now = start.versions, here.versions
    with suppress(UsageError):
        kept, installed = KeptCode.read(history.folder, start.code).packages, installed_packages()
        then, now = kept | then, {name: installed[name] for name in installed.keys() & kept.keys()} | now
    if changes := version_changes(then, now):
        yield f"versions: {'; '.join(changes[:_SHOWN])}" + (" and more." if len(changes) > _SHOWN else ".")
    if (threads := order.settings.get("trainer.threads", start.threads)) != start.threads:
        yield f"threads: the run had {start.threads}, and the rerun {threads}."
    if result.device != start.device:
        yield f"device: the run was on {start.device}, and the rerun on {result.device}."
    if start.instructions not in (None, here.instructions):
        yield f"processor: the run's had {start.instructions}, and this one has {here.instructions}."


def _other_causes(result: Result, history: History, order: Order) -> Iterator[str]:
    """Yields what else could explain a difference, for when no change of conditions is known."""
    assert result.difference
    step, last_same = result.difference.step, result.difference.last_same
    stretch, since = history.stretches[result.stretch], max(last_same or 0, order.start)
    # State that is not saved shows after any restore, the run's or the rerun's.
    restored = [resume.step for resume in history.starts[1:]] + [order.start]
    if steps := [at for at in restored if 0 < at < step and at >= since]:
        yield f"state that no checkpoint holds, since step {max(steps)} was restored from one. Run steadytrain check."
    if not (history.folder.code / f"{stretch.start.code}.json").exists():
        yield "code: the run's folder holds none, so a change cannot be told."
    if stretch.start.threads > (os.cpu_count() or 1):
        yield f"threads: the run had {stretch.start.threads}, which is more than this machine has cores."
    if any(str(checksum).endswith(" samples") for checksum in (history.record.data_checksums or {}).values()):
        yield "data: only a part of it is compared, so a change in it may go untold. Give the dataset a checksum."
    if operations := history.record.nondeterministic:
        yield f"kernels: torch has no deterministic form of {', '.join(operations)}."
    elif result.device != "cpu" and not stretch.config["trainer"]["deterministic"]:
        yield "a GPU's kernels, since trainer.deterministic is false."
    if stretch.config.get("init_from") and not order.start and last_same is None:
        yield "the weights that init_from names may have been replaced."
    yield "the record was edited, or the code reads a clock or a generator that has no seed."
