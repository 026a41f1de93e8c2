"""The options that several commands share, and types for numbers with a range."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any


def ranged(kind: type, holds: Callable[[Any], bool], description: str) -> Callable[[str], Any]:
    """Returns an argparse type that refuses a value for which `holds` is false."""

    def parse(text: str) -> Any:
        if not holds(value := kind(text)):
            raise ArgumentTypeError(f"must be {description}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type when the text is no number
    return parse


at_least_one = ranged(int, lambda value: value >= 1, "at least 1")
non_negative = ranged(float, lambda value: value >= 0, "at least 0")


def add_trust(parser: ArgumentParser) -> None:
    """Adds --trust, which every command that opens a run needs."""
    parser.add_argument(
        "--trust", action="store_true", help="let a stranger's run name any code, and link anywhere"
    )


def add_run(parser: ArgumentParser, described: str = "the run's folder") -> None:
    """Adds the run's folder, --trust and --saved-code. `cli.main` acts on the last before the command starts."""
    parser.add_argument("run", type=Path, help=described)
    add_trust(parser)
    parser.add_argument(
        "--saved-code", action="store_true", dest="with_saved_code", help="use the code that the run has kept"
    )


def add_runs(parser: ArgumentParser) -> None:
    """Adds any number of folders, for `gathering.gather`, and --trust."""
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN_OR_SWEEP", help="or a folder that holds some"
    )
    add_trust(parser)


def add_checkpoint(parser: ArgumentParser) -> None:
    """Adds --checkpoint and --weights, which choose the weights to load."""
    parser.add_argument(
        "--checkpoint", metavar="best|last|STEP", help="default: best; a step that has no checkpoint is rerun"
    )
    parser.add_argument(
        "--weights",
        choices=("scored", "raw"),
        default="scored",
        help="scored: as validated, with averages if there are any",
    )


def add_device(parser: ArgumentParser, default: str | None = "auto") -> None:
    """Adds --device and --threads. A default of None stands for the run's own device."""
    parser.add_argument("--device", default=default, help=f"default: {default or 'that of the run'}")
    parser.add_argument("--threads", type=at_least_one, help="default: as many as the run used")


def add_data_path(parser: ArgumentParser) -> None:
    """Adds --data-path, for data that has moved."""
    parser.add_argument(
        "--data-path", help="where the data is now, if it has moved and the run holds no copy"
    )
