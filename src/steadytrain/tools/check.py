"""`steadytrain check`."""

import logging
import tempfile
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path

from steadytrain.app import live
from steadytrain.app.arguments import Arguments, key_of
from steadytrain.app.checking import check_config, interpolated_keys, resolve
from steadytrain.app.components import Config
from steadytrain.app.composing import compose_config, settle
from steadytrain.app.implied import fill_in
from steadytrain.app.invocation import Invocation
from steadytrain.app.paths import make_paths_absolute
from steadytrain.app.resolvers import register_resolvers
from steadytrain.app.script import ROOT, load_script
from steadytrain.boundary import modes
from steadytrain.checks.batch_mixing import check_batch_mixing
from steadytrain.checks.bench import Bench, Result, found
from steadytrain.checks.future_leak import check_future_leak
from steadytrain.checks.initial_loss import check_initial_loss
from steadytrain.checks.overfitting import check_overfit
from steadytrain.checks.overlap import check_overlap
from steadytrain.checks.probing import ready_to_probe
from steadytrain.checks.resuming import check_resume
from steadytrain.engine import Trainer
from steadytrain.errors import FOUND_FAULT, UsageError
from steadytrain.processes import under_torchrun
from steadytrain.redaction import redacted

_USAGE = """usage: steadytrain check [--config-dir FOLDER] [overrides]

Builds the run that `steadytrain train` would, and looks for: resume, batch-mixing, future-leak, split-overlap,
unused-parameters, cannot-overfit, initial-loss. It writes no run folder, and exits with 4 if it finds any."""
_FLAGS = ("--config-dir", "-cd", "--config-name")


def main(options: Namespace) -> int:
    if {"-h", "--help"} & set(options.words):
        print(_USAGE)
        return 0
    config, results = _compose(options.words), dict[str, Result]()
    ours = logging.getLogger(__name__.partition(".")[0])
    with tempfile.TemporaryDirectory(prefix="check-") as scratch:
        bench, level = Bench(config, load_script("train").train, Path(scratch)), ours.level
        results |= _shown(bench.with_trainer(partial(_look_at_first_batch, bench), "first"))
        ours.setLevel(logging.ERROR)  # the first trainer has said all that there is to say
        try:
            results |= _shown(check_resume(bench))
            results |= _shown({"cannot-overfit": check_overfit(bench)})
        finally:
            ours.setLevel(level)
    findings = {name: result for name, result in results.items() if result.verdict == "found"}
    for name, result in findings.items():
        print(redacted(f"\n{name}:\n{_paragraph(result.text)}\n{_paragraph(result.advice)}"))
    print(f"\n{len(findings) or 'No'} finding{'s' * (len(findings) != 1)}.")
    return FOUND_FAULT if findings else 0


def _look_at_first_batch(bench: Bench, trainer: Trainer) -> dict[str, Result]:
    batch = next(trainer.streams["train"])
    results = {"initial-loss": check_initial_loss(trainer, batch)}
    with ready_to_probe(trainer):
        with modes.evaluating(trainer.parallel.model):
            results["batch-mixing"] = check_batch_mixing(trainer, batch)
        results["future-leak"] = check_future_leak(trainer, batch)
    if bench.refusals and results["batch-mixing"].verdict != "found":
        text, _, advice = str(bench.refusals[0]).rpartition("\n")[0].partition(" Say ")
        results["initial-loss"] = found(text, f"Say {advice}")
    return results | {"split-overlap": check_overlap(trainer.data)}


def _shown(results: dict[str, Result]) -> dict[str, Result]:
    """The findings come last, together."""
    for name, result in results.items():
        if result.verdict != "found":
            print(redacted(f"{result.verdict:<16}{name}: {result.text}"), flush=True)
    return results


def _paragraph(text: str) -> str:
    lines = (
        textwrap.fill(one, 98, break_long_words=False, break_on_hyphens=False) for one in text.split("\n")
    )
    return textwrap.indent("\n".join(lines), "  ")


def _compose(words: list[str]) -> Config:
    if under_torchrun():
        raise UsageError("check runs in one process. Start it without torchrun.")
    arguments = Arguments.parse(
        [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    )
    if unknown := [flag for flag in arguments.flags[::2] if flag not in _FLAGS]:
        raise UsageError(
            f"check takes one run's overrides, --config-dir FOLDER and --config-name NAME, not '{unknown[0]}'."
        )
    if len(arguments.flags) % 2:
        raise UsageError(f"{arguments.flags[-1]} needs a value.")
    if refused := [key for key in ("replay", "saved_code") if arguments.value(key) not in (None, "false")]:
        raise UsageError(f"check builds a new run with today's code, so it does not take {refused[0]}.")
    overridden = tuple(map(key_of, arguments.overrides))
    invocation = Invocation(overridden=overridden, flags=tuple(arguments.flags), conf=ROOT / "conf")
    arguments.check_files(ROOT / "conf")
    saved_keys = arguments.start_from_saved_config() or ()
    register_resolvers(invocation)
    cfg = compose_config(arguments, ROOT / "conf")
    settle(cfg, arguments.overrides, invocation)
    config = resolve(cfg)
    if absent := live.descriptions(config):
        raise live.not_given(absent, "fit")
    make_paths_absolute(config)
    check_config(config, {*interpolated_keys(cfg), *saved_keys})
    fill_in(config, None, overridden)
    config["parallel"] = {"_target_": "steadytrain.engine.Parallel"}
    config["trainer"]["compile"] = False  # which would take longer than all else, and hide the modules
    config["policy"] = {name: one for name, one in (config.get("policy") or {}).items() if name != "progress"}
    return config
