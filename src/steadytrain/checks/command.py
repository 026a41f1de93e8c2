"""`steadytrain check` builds a run in a scratch folder, and looks for common bugs in it."""

import logging
import tempfile
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path

from steadytrain.checks.batch_mixing import check_batch_mixing
from steadytrain.checks.bench import Bench, Result, found
from steadytrain.checks.future_leak import check_future_leak
from steadytrain.checks.initial_loss import check_initial_loss
from steadytrain.checks.overfitting import check_overfit
from steadytrain.checks.overlap import check_overlap
from steadytrain.checks.probing import ready_to_probe
from steadytrain.checks.resuming import check_resume
from steadytrain.config.arguments import Arguments
from steadytrain.config.components import Config
from steadytrain.engine import Trainer
from steadytrain.errors import FOUND_FAULT, UsageError
from steadytrain.files.redaction import redacted
from steadytrain.launch.console import logging_only
from steadytrain.launch.context import scratch_config
from steadytrain.launch.script import load_script
from steadytrain.state import modes

_USAGE = """usage: steadytrain check [--config-dir FOLDER] [overrides]

Builds the run that `steadytrain train` would, and looks for: resume, batch-mixing, future-leak, split-overlap,
unused-parameters, cannot-overfit, initial-loss. It writes no run folder, and exits with 4 if it finds any."""
_FLAGS = ("--config-dir", "-cd", "--config-name")


def main(options: Namespace) -> int:
    """Runs all checks on the run that the overrides describe, prints the results, and returns the exit code."""
    if {"-h", "--help"} & set(options.words):
        print(_USAGE)
        return 0
    config, results = _compose(options.words), dict[str, Result]()
    with tempfile.TemporaryDirectory(prefix="check-") as scratch:
        bench = Bench(config, load_script().build, Path(scratch))
        results |= _shown(bench.with_trainer(partial(_look_at_first_batch, bench), "first"))
        with logging_only(logging.ERROR):  # The first trainer has said all that there is to say.
            results |= _shown(check_resume(bench))
            results |= _shown({"cannot-overfit": check_overfit(bench)})
    findings = {name: result for name, result in results.items() if result.verdict == "found"}
    for name, result in findings.items():
        print(redacted(f"\n{name}:\n{_paragraph(result.text)}\n{_paragraph(result.advice)}"))
    print(f"\n{len(findings) or 'No'} finding{'s' * (len(findings) != 1)}.")
    return FOUND_FAULT if findings else 0


def _look_at_first_batch(bench: Bench, trainer: Trainer) -> dict[str, Result]:
    """Runs the checks that take no step. The initial loss comes first, since probing alters the weights."""
    batch = next(trainer.stream)
    results = {"initial-loss": check_initial_loss(trainer, batch)}
    with ready_to_probe(trainer):
        with modes.evaluating(trainer.model):
            results["batch-mixing"] = check_batch_mixing(trainer, batch)
        results["future-leak"] = check_future_leak(trainer, batch)
    if bench.refusals and results["batch-mixing"].verdict != "found":
        text, _, advice = str(bench.refusals[0]).rpartition("\n")[0].partition(" Say ")
        results["initial-loss"] = found(text, f"Say {advice}")
    return results | {"split-overlap": check_overlap(trainer.data)}


def _shown(results: dict[str, Result]) -> dict[str, Result]:
    """Prints the results that are not findings, and returns them all. The findings are printed last, together."""
    for name, result in results.items():
        if result.verdict != "found":
            print(redacted(f"{result.verdict:<16}{name}: {result.text}"), flush=True)
    return results


def _paragraph(text: str) -> str:
    lines = (
        textwrap.fill(line, 98, break_long_words=False, break_on_hyphens=False) for line in text.split("\n")
    )
    return textwrap.indent("\n".join(lines), "  ")


def _compose(words: list[str]) -> Config:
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
    config = scratch_config("check", arguments)
    config["policy"] = {
        name: node for name, node in (config.get("policy") or {}).items() if name != "progress"
    }
    return config
