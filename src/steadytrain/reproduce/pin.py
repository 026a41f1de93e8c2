"""`steadytrain pin` writes the trace of an experiment's first steps to a small file, and `verify` holds code to it."""

import base64
import logging
import os
import platform
import subprocess
import tempfile
import zlib
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from steadytrain.cli.destination import Destination
from steadytrain.cli.options import add_data_path, ranged
from steadytrain.config.arguments import Arguments, key_of, quoted
from steadytrain.config.components import Config
from steadytrain.config.defaults import fill_in
from steadytrain.config.invocation import Invocation
from steadytrain.config.loading import load_config
from steadytrain.config.trust import code_settings, untrusted_settings
from steadytrain.engine.lifecycle import finish_policies, start_policies
from steadytrain.engine.preflight import preflight
from steadytrain.errors import UsageError, describe_error
from steadytrain.files.io import read_json, to_json
from steadytrain.hardware.devices import processor_name
from steadytrain.hardware.processes import Processes, under_torchrun
from steadytrain.launch.context import ScratchRun
from steadytrain.launch.script import ROOT, load_script
from steadytrain.reproduce.locate.float64 import Float64Run
from steadytrain.reproduce.locate.parting import (
    Answer,
    Finding,
    Tolerance,
    compare,
    compare_first_weights,
    drift_between,
    find_shift,
)
from steadytrain.reproduce.locate.server import WITHOUT_DISPLAYS
from steadytrain.reproduce.locate.summaries import Summary, pooled, summarise
from steadytrain.reproduce.locate.tracing import Trace, Tracer, epsilon_of, random_state, weights_of
from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.ownership import is_own_text, note_own_text

log = logging.getLogger(__name__)

_FORMAT = 1
_MOST_STEPS = 100  # Over more, even float64's rounding may grow to the size of a change.
_STEPS_BY_PARAMETER = 2  # Later steps hold only sums over all parameters. Momentum first shows in the second.
_PROJECTIONS = 2
_VALIDATION_BATCHES = 2
_MOST_BYTES = 2**26  # of the traces, once they are unpacked


@dataclass
class _Steps:
    """An experiment's first steps in one precision."""

    weights: dict[str, Summary]
    random: int
    epsilon: float
    traces: list[Trace]


@dataclass
class _Pin:
    """The contents of the file."""

    steadytrain_pin: int  # the format
    overrides: list[str]
    steps: int
    machine: dict[str, Any]
    losses: list[str]  # for those who read the file
    traces: str  # a list of `_Steps`, as they ran and in float64: MessagePack, compressed, in base64


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "file", type=Path, help="the JSON file to write; without overrides, a pin there is renewed"
    )
    parser.add_argument("overrides", nargs="*", help="as for train")
    steps = ranged(int, lambda steps: 1 <= steps <= _MOST_STEPS, f"from 1 to {_MOST_STEPS}")
    parser.add_argument("--steps", type=steps, metavar="N", help="how many steps to hold; default: 20")
    add_data_path(parser)
    parser.add_argument("--trust", action="store_true", help="renew a stranger's pin that names any code")


def main(options: Namespace) -> None:
    """Takes the first steps of the experiment that the overrides describe, and writes the pin."""
    path, overrides, steps = options.file, options.overrides, options.steps
    if path.suffix != ".json":
        raise UsageError(
            f"pin takes a .json file first, as in: steadytrain pin smoke.json experiment=smoke. Not {path}."
        )
    old = _read(path) if path.exists() else None  # This refuses to write over any other file.
    is_renewed = old is not None and not overrides
    if old and is_renewed:
        overrides, steps = old.overrides, steps or old.steps
        _check_trust(path, overrides, None, options.trust)
    output, (config, words) = Destination(path, []), _compose(overrides, options.data_path)
    if is_renewed:
        _check_trust(path, words, config, options.trust)
    config["trainer"]["threads"] = (
        config["trainer"]["threads"] or 1
    )  # so that the number of cores does not matter
    native, machine = _take_steps(config, steps or 20, ScratchRun)
    again, _ = _take_steps(config, len(native.traces), ScratchRun)
    if finding := _first(native, again, Tolerance.exact()):
        raise UsageError(
            f"Two runs of this experiment differ, so it cannot be pinned. Does it draw from a generator without a seed, "
            f"or keep state in a global?\n{str(finding).splitlines()[0]}"
        )
    packed = msgspec.msgpack.encode([native, *filter(None, [_in_float64(config, len(native.traces))])])
    losses = [f"{traced.loss:.6g}" for trace in native.traces for traced in trace.passes[:1]]
    pin = _Pin(
        _FORMAT,
        words,
        len(native.traces),
        machine,
        losses,
        base64.b64encode(zlib.compress(packed, 9)).decode(),
    )
    with output.open() as file:
        file.write((to_json(vars(pin), indent=1) + "\n").encode())
    note_own_text(to_json(words))
    log.info("Pinned %d steps in %s. To hold the code to them: steadytrain verify %s", pin.steps, path, path)


def verify_pin(options: Namespace) -> Answer:
    """Takes a pin's steps with today's code and config, and compares them."""
    if options.saved_code or options.steps:
        raise UsageError(
            "--saved-code and --steps are for a run. A pin has no code, and is always verified whole."
        )
    pin = _read(options.run)
    native, *precise = _unpacked(pin, options.run)
    _check_trust(options.run, pin.overrides, None, options.trust)
    config, _ = _compose(pin.overrides, options.data_path)
    _check_trust(options.run, pin.overrides, config, options.trust)
    trainer = config["trainer"]
    trainer |= {
        "threads": options.threads or trainer["threads"] or 1,
        "device": options.device or trainer["device"],
    }
    now, machine = _take_steps(config, pin.steps, ScratchRun)
    if not (difference := _first(native, now, Tolerance.exact())):
        return Answer(f"Verified: the {pin.steps} steps of {options.run} give the same bits.")

    # Only the first step starts from the same weights, so later ones are judged in float64 where that can be had.
    coarse, notes = Tolerance.by_size(max(native.epsilon, now.epsilon)), []
    change = _first(replace(native, traces=native.traces[:1]), now, coarse)
    if not change and precise and (in_float64 := _in_float64(config, pin.steps)):
        change = _first(precise[0], in_float64, Tolerance.of_float64())
    elif not change:
        change = _first(native, now, coarse)
        notes.append(
            "Without float64, rounding is told by its size alone, and a small change may pass for it."
        )
    if change and change.step > 1 and change.stage == "loss" and not change.where:
        notes.append(
            "A pin holds the modules only for its first step, so the cause may lie in the forward pass."
        )
    if change and change.step == difference.step and change.stage == difference.stage and not change.where:
        change = change._replace(where=difference.where)
    finding = change or difference._replace(kind="rounding")
    others = [
        f"{key}: {pin.machine.get(key)} -> {value}"
        for key, value in machine.items()
        if pin.machine.get(key) != value
    ]
    if others and not change:
        told = f"Verified within rounding: the {pin.steps} steps of {options.run} show no change. It was made elsewhere, so the bits differ:"
        return Answer("\n".join([told, *(f"  {line}" for line in others), *notes]), finding, True, True)
    notes.append(f"If that is meant, renew the pin: steadytrain pin {options.run}")
    return Answer("\n".join([str(finding), *notes]), finding, is_sure=True)


def _first(old: _Steps, new: _Steps, tolerance: Tolerance) -> Finding | None:
    """Returns the first difference that counts. The sides share no state, so it allows for how far they have drifted."""
    if finding := compare_first_weights(old.weights, new.weights, replace(tolerance)):
        return finding
    shift = None
    if old.random != new.random:
        what = "The weights are the same, but the random numbers shift, since building the run draws more or fewer."
        shift = Finding(0, "init", None, 0.0, what=what)
    for ours, theirs in zip(old.traces, new.traces, strict=False):
        drift = drift_between(ours, theirs, tolerance) if tolerance.least else 0.0
        if finding := compare(ours, theirs, replace(tolerance, passed=drift), shift):
            return finding
        shift = shift or find_shift(ours, theirs)
    if (last := len(new.traces)) < len(old.traces):
        return Finding(last + 1, "update", None, 1.0, what=f"The run now ends after step {last}.")
    return None


def _compose(overrides: list[str], data_path: str | None = None) -> tuple[Config, list[str]]:
    """Returns the config, and the overrides with a reference in place of each secret."""
    if under_torchrun():
        raise UsageError("A pin is made and verified in one process. Start it without torchrun.")
    arguments = Arguments.parse(overrides)
    if refused := [
        *arguments.flags,
        *(word for word in arguments.overrides if key_of(word) in INVOCATION_KEYS),
    ]:
        raise UsageError(
            f"A pin takes the overrides of a new run, and has no folder. Leave out {refused[0]}."
        )
    arguments.overrides += [f"data.path={quoted(data_path)}"] if data_path else []
    invocation = Invocation(ROOT / "conf", ("steadytrain", "pin"))
    config, _ = load_config(arguments, invocation)
    fill_in(config, None, invocation.overridden)
    config["policy"] = (config.get("policy") or {}) | WITHOUT_DISPLAYS
    config["parallel"] = {"_target_": "steadytrain.engine.Parallel"}
    return config, arguments.words


def _take_steps(config: Config, steps: int, kind: type[ScratchRun]) -> tuple[_Steps, dict[str, Any]]:
    """Returns the traces of a new run's first steps with a short validation if none is due, and the machine's facts."""
    ours = logging.getLogger(__name__.partition(".")[0])
    level = ours.level
    ours.setLevel(logging.ERROR)  # What a run says as it starts would come three times.
    try:
        with (
            tempfile.TemporaryDirectory(prefix="pin-") as scratch,
            kind(config, Path(scratch), Processes()).built(load_script().build) as trainer,
        ):
            tracer, device = Tracer(trainer), trainer.parallel.device
            preflight(trainer)
            start_policies(trainer)
            taken = _Steps(weights_of(trainer.model), random_state(device), epsilon_of(trainer), [])
            while len(taken.traces) < steps and not (taken.traces and taken.traces[-1].is_last):
                has_validated = any(trace.validation for trace in taken.traces)
                taken.traces.append(tracer.next_step(not taken.traces, validation_too=not has_validated))
            if trainer.validator.is_on and not any(trace.validation for trace in taken.traces):
                with closing(trainer.data.stream("valid", trainer.seed, trainer.processes.shard)) as stream:
                    tracer.validate(islice(stream.one_pass(), _VALIDATION_BATCHES))
            finish_policies(trainer, "paused")
            return _shortened(taken), _machine(device)
    finally:
        ours.setLevel(level)


def _in_float64(config: Config, steps: int) -> _Steps | None:
    try:
        return _take_steps(config, steps, Float64Run)[0]
    except Exception as error:
        log.warning("The steps cannot be taken in float64: %s", describe_error(error))
        return None


def _shortened(taken: _Steps) -> _Steps:
    """Leaves out what would make the file large."""
    for trace in taken.traces[_STEPS_BY_PARAMETER:]:
        for traced in trace.passes:
            traced.weights, traced.gradients, traced.updates = (
                {"": pooled(named.values())} for named in (traced.weights, traced.gradients, traced.updates)
            )
        trace.buffers = {}

    def shorter(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item[:_PROJECTIONS] if key == "projections" else shorter(item)
                for key, item in value.items()
            }
        return list(map(shorter, value)) if isinstance(value, list | tuple) else value

    return msgspec.convert(shorter(msgspec.to_builtins(taken)), _Steps)


def _machine(device: torch.device) -> dict[str, Any]:
    """Returns what decides the bits besides the code. A few operations stand for the libraries' choice of kernels."""
    values = torch.randn(4, 16, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    results = (
        values,
        values @ values.exp(),
        torch.conv2d(values, values[:, :, :3, :3]),
        values.softmax(-1).sum(0),
    )
    return {
        "processor": processor_name(),
        "arithmetic": f"{zlib.crc32(repr([summarise(result).checksum for result in results]).encode()):08x}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def _read(path: Path) -> _Pin:
    try:
        contents = read_json(path)
        if contents["steadytrain_pin"] > _FORMAT:
            raise UsageError(f"{path} is a pin of a newer steadytrain. Upgrade to open it.")
        return msgspec.convert(contents, _Pin)
    except FileNotFoundError as error:
        raise UsageError(f"There is no {path}. To write a pin: steadytrain pin {path} [overrides]") from error
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a pin, or is damaged. It was left as it is.") from error


def _unpacked(pin: _Pin, path: Path) -> list[_Steps]:
    with suppress(ValueError, zlib.error, msgspec.DecodeError):
        packed = zlib.decompressobj().decompress(base64.b64decode(pin.traces), _MOST_BYTES)
        if (taken := msgspec.msgpack.decode(packed, type=list[_Steps])) and len(taken[0].traces) == pin.steps:
            return taken
    raise UsageError(f"{path} is damaged. Restore it, or renew it: steadytrain pin {path}")


def _check_trust(path: Path, overrides: list[str], config: Config | None, trust: bool) -> None:
    """Refuses a stranger's pin whose overrides name code. Before composing, only interpolations can be seen."""
    named = [word for word in overrides if "${" in word or key_of(word).startswith("hydra")]
    if config:  # conf/ is the user's own, so only what the overrides have put there counts.
        settings = untrusted_settings(config, Path(os.devnull))
        named = [setting for setting in settings if setting not in _of_conf(overrides)]
    if named and not (trust or is_own_text(to_json(overrides)) or _is_committed(path)):
        raise UsageError(
            f"{path} names code that is not a model, dataset, task, optimizer, scheduler or policy class: {named[0]}\n"
            "It was not made here, and is not committed to this repository. If you trust whoever made it, add --trust."
        )


def _of_conf(overrides: list[str]) -> set[str]:
    """Returns the settings that name code in the files of conf/ that the overrides choose."""
    choices = [
        word
        for word in overrides
        if (ROOT / "conf" / key_of(word).partition("@")[0]).is_dir() and "{" not in word
    ]
    with suppress(UsageError):
        return set(code_settings(_compose(choices)[0]))
    return set()


def _is_committed(path: Path) -> bool:
    """Returns whether the repository of the working folder tracks the file, as it does the code that would run."""
    with suppress(OSError):
        return not subprocess.run(
            ["git", "ls-files", "--error-unmatch", "--", path], capture_output=True
        ).returncode
    return False
