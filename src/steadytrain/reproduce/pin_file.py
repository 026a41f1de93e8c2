"""A pin's JSON file: its format, and whether its overrides may be run."""

import base64
import os
import subprocess
import zlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from steadytrain.cli.destination import Destination
from steadytrain.config.arguments import Arguments
from steadytrain.config.trust import untrusted_settings
from steadytrain.errors import UsageError
from steadytrain.files.io import read_json, to_json
from steadytrain.reproduce.locate.summaries import Summary, pooled
from steadytrain.reproduce.locate.tracing import Trace
from steadytrain.runs.ownership import is_own_text, note_own_text

_FORMAT = 1
_STEPS_BY_PARAMETER = 2  # Later steps hold only sums over all parameters. Momentum first shows in the second.
_PROJECTIONS = 2
_MOST_BYTES = 2**26  # of the traces, once they are unpacked


@dataclass
class Steps:
    """An experiment's first steps in one precision."""

    weights: dict[str, Summary]
    random: int
    epsilon: float
    traces: list[Trace]

    def shortened(self) -> "Steps":
        """Returns a copy without what would make the file large."""
        steps = msgspec.convert(_with_few_projections(msgspec.to_builtins(self)), Steps)
        buffers = [trace.buffers for trace in steps.traces]
        for before, trace in zip(
            buffers[_STEPS_BY_PARAMETER - 1 :], steps.traces[_STEPS_BY_PARAMETER:], strict=False
        ):
            # A large constant one would drown the others.
            trace.buffers = {
                "": pooled(now for name, now in trace.buffers.items() if now != before.get(name))
            }
            for traced in trace.passes:
                parts = traced.weights, traced.gradients, traced.updates
                traced.weights, traced.gradients, traced.updates = (
                    {"": pooled(part.values())} for part in parts
                )
        return steps


def _with_few_projections(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item[:_PROJECTIONS] if key == "projections" else _with_few_projections(item)
            for key, item in value.items()
        }
    return list(map(_with_few_projections, value)) if isinstance(value, list | tuple) else value


@dataclass
class _Versioned:
    """What a pin of any format has."""

    pin_format: int


@dataclass
class Pin(_Versioned):
    """The contents of the file."""

    overrides: list[str]
    steps: int
    machine: dict[str, Any]
    losses: list[str]  # for those who read the file
    traces: str  # a list of `Steps`, as they ran and in float64: MessagePack, compressed, in base64


def write_pin(output: Destination, overrides: list[str], machine: dict[str, Any], taken: list[Steps]) -> None:
    """Writes a pin, and notes its overrides as the user's own."""
    traces, packed = taken[0].traces, zlib.compress(msgspec.msgpack.encode(taken), 9)
    losses = [f"{traced.loss:.6g}" for trace in traces for traced in trace.passes[:1]]
    pin = Pin(_FORMAT, overrides, len(traces), machine, losses, base64.b64encode(packed).decode())
    with output.open() as file:
        file.write((to_json(vars(pin), indent=1) + "\n").encode())
    note_own_text(to_json(overrides))


def read_pin(path: Path) -> Pin:
    """Reads a pin, and refuses any other file."""
    try:
        contents = read_json(path)
        if msgspec.convert(contents, _Versioned).pin_format > _FORMAT:
            raise UsageError(f"{path} is a pin of a newer steadytrain. Upgrade to open it.")
        return msgspec.convert(contents, Pin)
    except FileNotFoundError as error:
        raise UsageError(f"There is no {path}. To write a pin: steadytrain pin {path} [overrides]") from error
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a pin, or is damaged ({error}). It was left as it is.") from error


def steps_in(pin: Pin, path: Path) -> list[Steps]:
    """Returns a pin's steps as they ran, and then in float64 if that could be had."""
    with suppress(ValueError, zlib.error, msgspec.DecodeError):
        packed = zlib.decompressobj().decompress(base64.b64decode(pin.traces), _MOST_BYTES)
        if (taken := msgspec.msgpack.decode(packed, type=list[Steps])) and len(taken[0].traces) == pin.steps:
            return taken
    raise UsageError(f"{path} is damaged. Restore it, or renew it: steadytrain pin {path}")


def check_trusted(pin: Pin, path: Path, trust: bool) -> None:
    """Refuses a stranger's pin whose overrides name code, or a config file outside conf/."""
    if trust or is_own_text(to_json(pin.overrides)):
        return
    arguments = Arguments.parse(pin.overrides)
    named = next(chain(arguments.flags, filter(_names_code, arguments.overrides)), None)
    if named and not _is_committed(path):
        raise UsageError(
            f"{path} names code that is not a model, dataset, task, optimizer, scheduler or policy class: {named}\n"
            "It was not made here, and is not committed to this repository. If you trust whoever made it, add --trust."
        )


def _names_code(word: str) -> bool:
    try:
        override = OverridesParser.create().parse_override(word)
    except HydraException:
        return True
    keys, node = override.key_or_group.split("."), override.value()
    is_choice = len(keys) == 1 and keys[0] != "init_from"
    if keys[0].startswith(("hydra", "defaults")) or (is_choice and (".." in word or "/" in word)):
        return True
    for key in reversed(keys):
        node = {key: node}
    return any(untrusted_settings(node, Path(os.devnull)))


def _is_committed(path: Path) -> bool:
    """Returns whether the repository of the working folder tracks the file, as it does the code that would run."""
    with suppress(OSError):
        return not subprocess.run(
            ["git", "ls-files", "--error-unmatch", path.absolute()], capture_output=True
        ).returncode
    return False
