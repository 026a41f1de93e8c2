"""`steadytrain pin` writes the trace of an experiment's first steps to a small file, and `verify` holds code to it."""

import logging
import platform
import shlex
import tempfile
import zlib
from argparse import ArgumentParser, Namespace
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steadytrain.cli.destination import Destination
from steadytrain.cli.options import add_data_path, ranged
from steadytrain.config.arguments import Arguments, key_of, quoted
from steadytrain.config.components import Config
from steadytrain.engine.lifecycle import finish_policies, start_policies
from steadytrain.engine.preflight import preflight
from steadytrain.errors import UsageError, describe_error
from steadytrain.hardware.devices import processor_name
from steadytrain.hardware.processes import Processes
from steadytrain.launch.console import logging_only
from steadytrain.launch.context import ScratchRun, scratch_config
from steadytrain.launch.script import load_script
from steadytrain.reproduce.locate.float64 import Float64Run
from steadytrain.reproduce.locate.parting import (
    Answer,
    Finding,
    Tolerance,
    compare,
    compare_first_weights,
    drift_between,
    find_shift,
    shift_before,
)
from steadytrain.reproduce.locate.server import WITHOUT_DISPLAYS
from steadytrain.reproduce.locate.summaries import summarise
from steadytrain.reproduce.locate.tracing import Tracer, epsilon_of, random_state, weights_of
from steadytrain.reproduce.pin_file import Steps, check_trusted, read_pin, steps_in, write_pin
from steadytrain.runs.folder import INVOCATION_KEYS

log = logging.getLogger(__name__)

_USUAL_STEPS = 20
_MOST_STEPS = 100  # Over more, even float64's rounding may grow to the size of a change.
_VALIDATION_BATCHES = 2
_IN_FLOAT64 = "That was found in float64, whose values are not those that a run logs."
_MAY_BE_FORWARD = "A pin holds the modules only for its first step, so the cause may lie in the forward pass."


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "file", type=Path, help="the JSON file to write; without overrides, a pin there is renewed"
    )
    parser.add_argument("overrides", nargs="*", help="as for train")
    steps = ranged(int, lambda steps: 1 <= steps <= _MOST_STEPS, f"from 1 to {_MOST_STEPS}")
    parser.add_argument("--steps", type=steps, metavar="N", help="how many steps to hold; default: 20")
    parser.add_argument("--config-dir", "-cd", metavar="FOLDER", help="a further folder of configs")
    add_data_path(parser)
    parser.add_argument("--trust", action="store_true", help="renew a stranger's pin that names any code")


def main(options: Namespace) -> None:
    """Takes the first steps of the experiment that the overrides describe, and writes the pin."""
    path, steps = options.file, options.steps
    overrides = [f"--config-dir={options.config_dir}"] * bool(options.config_dir) + options.overrides
    if path.suffix != ".json":
        raise UsageError(
            f"pin takes a .json file first, as in: steadytrain pin smoke.json experiment=smoke. Not {path}."
        )
    old = read_pin(path) if path.exists() else None  # This refuses to write over any other file.
    if old and not overrides:
        check_trusted(old, path, options.trust)
        overrides, steps = old.overrides, steps or old.steps
    output, (config, words) = Destination(path, []), _compose(overrides, options.data_path)
    native, machine = _take_steps(config, steps or _USUAL_STEPS, ScratchRun)
    steps = len(native.traces)
    if finding := _first(native, _take_steps(config, steps, ScratchRun)[0], Tolerance.exact()):
        raise UsageError(
            "Two runs of this experiment differ, so it cannot be pinned. Does it draw from a generator without a "
            f"seed, or keep state in a global?\n{str(finding).splitlines()[0]}"
        )
    if not (in_float64 := _in_float64(config, steps)):
        log.warning("So this pin passes only where the bits are the same, and may fail on another machine.")
    write_pin(output, words, machine, [native, in_float64] if in_float64 else [native])
    if dropped := [word for word in old.overrides if word not in words] if old else ():
        log.warning(
            "The new overrides replace all the old ones, so the pin no longer has: %s", shlex.join(dropped)
        )
    log.info("Pinned %d steps in %s. To hold the code to them: steadytrain verify %s", steps, path, path)


def verify_pin(options: Namespace) -> Answer:
    """Takes a pin's steps with today's code and config, and compares them."""
    if options.saved_code or options.steps:
        raise UsageError("--saved-code and --steps are for a run. A pin has no code, and is verified whole.")
    pin = read_pin(path := options.run)
    native, *precise = steps_in(pin, path)
    check_trusted(pin, path, options.trust)
    config, _ = _compose(pin.overrides, options.data_path)
    config["trainer"] |= {key: value for key in ("threads", "device") if (value := getattr(options, key))}
    now, machine = _take_steps(config, pin.steps, ScratchRun)
    if not (difference := _first(native, now, Tolerance.exact())):
        return Answer(f"Verified: the {pin.steps} steps of {path} give the same bits.")

    others = [
        f"  {key}: {pin.machine.get(key)} -> {value}"
        for key, value in machine.items()
        if pin.machine.get(key) != value
    ]
    coarse = Tolerance.by_size(max(native.epsilon, now.epsilon))
    renewal = f"If that is meant, renew the pin: steadytrain pin {path}"
    change = _large_change(native, now, coarse, is_elsewhere=bool(others))
    in_float64 = _in_float64(config, pin.steps) if precise and not change else None
    if in_float64:
        for trace in (*precise[0].traces, *in_float64.traces) if others else ():
            trace.in_16_bits.pop("update", None)  # Muon, for one, uses them only where they are fast.
        change = _first(precise[0], in_float64, Tolerance.of_float64())
    if change := change or (None if in_float64 else _first(native, now, coarse)):
        is_vague = change.step > 1 and change.stage == "loss" and not change.where
        notes = [_IN_FLOAT64] * bool(in_float64) + [_MAY_BE_FORWARD] * is_vague
        return Answer("\n".join([str(change), *notes, renewal]), change)

    rounding = difference._replace(kind="rounding", is_unproven=not in_float64)
    elsewhere = ["The pin was made elsewhere:", *others] if others else []
    if not in_float64:
        return Answer("\n".join([str(rounding), *elsewhere, renewal]), rounding)
    if not others:
        told = f"Its {pin.steps} steps show nothing but rounding. For the new bits, renew it: steadytrain pin {path}"
        return Answer(f"{rounding}\n{told}", rounding, is_only_rounding=True)
    told = f"Verified within rounding: the {pin.steps} steps of {path} show no change."
    return Answer("\n".join([told, *elsewhere]), rounding, is_only_rounding=True, expects_rounding=True)


def _large_change(old: Steps, new: Steps, coarse: Tolerance, is_elsewhere: bool) -> Finding | None:
    """Returns a difference that is too large for rounding. Only the first step can show one, from equal weights."""
    change = _first(replace(old, traces=old.traces[:1]), new, coarse)
    if not change or not is_elsewhere or change.stage in ("init", "batch"):
        return change
    # Processors differ widely in 16 bits, which an optimizer such as Muon may use too.
    return None if change.stage == "update" or coarse.quiet > 1e-6 else change


def _first(old: Steps, new: Steps, tolerance: Tolerance) -> Finding | None:
    """Returns the first difference that counts. With no common state, it allows for how far the weights have drifted."""
    if finding := compare_first_weights(old.weights, new.weights, replace(tolerance)):
        return finding
    shift = shift_before(0) if old.random != new.random else None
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
    arguments = Arguments.parse(overrides)
    if refused := [
        *(flag for flag in arguments.flags if not flag.startswith("--config-dir=")),
        *(word for word in arguments.overrides if key_of(word) in INVOCATION_KEYS),
    ]:
        raise UsageError(
            f"A pin takes the overrides of a new run, and has no folder. Leave out {refused[0]}."
        )
    arguments.overrides += [f"data.path={quoted(data_path)}"] if data_path else []
    config = scratch_config("pin", arguments)
    config["policy"] = (config.get("policy") or {}) | WITHOUT_DISPLAYS
    # One thread by default, so that the number of cores does not matter.
    config["trainer"]["threads"] = config["trainer"]["threads"] or 1
    return config, arguments.words


def _take_steps(config: Config, steps: int, kind: type[ScratchRun]) -> tuple[Steps, dict[str, Any]]:
    """Returns the traces of a new run's first steps with a short validation if none is due, and the machine's facts."""
    with (
        logging_only(logging.ERROR),  # What a run says as it starts would come three times.
        tempfile.TemporaryDirectory(prefix="pin-") as scratch,
        kind(config, Path(scratch), Processes()).built(load_script().build) as trainer,
    ):
        tracer, device = Tracer(trainer), trainer.parallel.device
        preflight(trainer)
        start_policies(trainer)
        taken = Steps(weights_of(trainer.model), random_state(device), epsilon_of(trainer), [])
        while len(taken.traces) < steps and not (taken.traces and taken.traces[-1].is_last):
            has_validated = any(trace.validation for trace in taken.traces)
            taken.traces.append(tracer.next_step(not taken.traces, validation_too=not has_validated))
        if trainer.validator.is_on and not any(trace.validation for trace in taken.traces):
            with closing(trainer.data.stream("valid", trainer.seed, trainer.processes.shard)) as stream:
                tracer.validate(islice(stream.one_pass(), _VALIDATION_BATCHES))
        finish_policies(trainer, "paused")
        return taken.shortened(), _machine(device)


def _in_float64(config: Config, steps: int) -> Steps | None:
    try:
        return _take_steps(config, steps, Float64Run)[0]
    except Exception as error:
        log.warning("The steps cannot be taken in float64: %s", describe_error(error))
        return None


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
