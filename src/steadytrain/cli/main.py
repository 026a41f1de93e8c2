"""The `steadytrain` command. Results go to standard output, and logs to standard error.

To add a command, write a module with `add_arguments(parser)` and `main(options)`, and give it a row in `COMMANDS`.
`main` may return an exit code. A module without `add_arguments` gets the words as they are, in `options.words`.
"""

import argparse
import os
import runpy
import sys

import steadytrain
from steadytrain.errors import deleted_folder, import_optional
from steadytrain.launch.console import (
    import_from_working_folder,
    log_to_console,
    report_error,
    wants_full_error,
)
from steadytrain.launch.script import COMMAND, load_script
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode, check_usable, code_in_use, switch_to

# Each command's module, and its line in --help. Only the chosen one is imported, so --help does not wait for torch.
COMMANDS = {
    "evaluate": ("cli.evaluate", "print the metrics of a checkpoint, or of each job of a sweep, as JSON"),
    "watch": ("cli.watch", "evaluate checkpoints as they appear, beside a live run"),
    "predict": ("cli.predict", "write a CSV row for each row of a table, or each image in a folder"),
    "export": (
        "cli.export",
        "write a whole model as .onnx or .pt2, weights as .pt or .safetensors, or a folder for transformers",
    ),
    "runs": ("cli.runs", "list the runs under a folder, newest first"),
    "generate": ("data.text.generate", "sample from a language model, translate, or answer prompts"),
    "check": ("checks.command", "look for common bugs: steadytrain check [overrides]"),
    "report": ("report.command", "write one page of charts for any runs and sweeps, and print a summary"),
    "table": (
        "report.table_command",
        "print a table of settings and scores, as text, Markdown, CSV or LaTeX",
    ),
    "plot": ("report.plot", "draw a tag's curves as a figure for a paper"),
    "verify": ("reproduce.verify", "rerun a run or a pin, and say where any number has changed"),
    "pin": (
        "reproduce.pin",
        "write a small file that holds code to its numbers: steadytrain pin FILE [overrides]",
    ),
    "inspect": ("reproduce.hindsight", "rerun a run with further policies or metrics, and add what they log"),
    "diff": ("reproduce.diff", "show how two runs differ, and the first step at which their metrics part"),
}


def main() -> None:
    """Runs the command that `sys.argv` names, and turns its errors into a message and an exit code."""
    name, *words = sys.argv[1:] or [""]
    if name == "train":
        sys.argv[:2] = [COMMAND]
        load_script("__main__")
        return
    if name not in COMMANDS:
        _overview().parse_args()  # This prints the help, the version or an error, and exits.
    log_to_console()
    import_from_working_folder()
    try:
        if code := _run(name, words):
            sys.exit(code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as when `head` has read enough
        # Python flushes standard output when it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        sys.exit(report_error(error, wants_full_error()))


def _overview() -> argparse.ArgumentParser:
    """Returns the parser for `steadytrain --help`, without the commands whose folders a fork has deleted."""
    parser = argparse.ArgumentParser(prog="steadytrain", description=steadytrain.__doc__)
    parser.add_argument("--version", action="version", version=steadytrain.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train: steadytrain train [-m] [overrides]")
    for name, (module, summary) in COMMANDS.items():
        if not deleted_folder(module):
            commands.add_parser(name, help=summary)
    return parser


def _run(name: str, words: list[str]) -> int | None:
    """Imports a command's module, parses its options and runs it, with the run's kept code for --saved-code."""
    module, summary = COMMANDS[name]
    command = import_optional(module, f"steadytrain {name}")
    if not hasattr(command, "add_arguments"):
        return command.main(argparse.Namespace(words=words))
    parser = argparse.ArgumentParser(prog=f"steadytrain {name}", description=summary)
    command.add_arguments(parser)
    options = parser.parse_intermixed_args(words)
    if getattr(options, "with_saved_code", False) and not code_in_use():
        folder = RunFolder.existing(options.run, options.trust)
        kept = KeptCode.of_checkpoint(folder, getattr(options, "checkpoint", None))
        check_usable(kept, options.trust, "--trust")
        switch_to(kept)
        # The kept code may be of another release, but each has a `__main__`, which reads the same command line.
        runpy.run_module(steadytrain.__name__)
        return None
    return command.main(options)
