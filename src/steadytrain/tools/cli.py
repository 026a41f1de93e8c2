"""The `steadytrain` command. Results go to standard output, logs to standard error."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import steadytrain
from steadytrain.app.saved_code import check_usable, code_in_use, switch_to
from steadytrain.app.script import COMMAND, load_script
from steadytrain.runs import RunFolder
from steadytrain.runs.code import KeptCode


def _ranged(kind: type, holds: Callable[[Any], bool], description: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not holds(value := kind(text)):
            raise argparse.ArgumentTypeError(f"must be {description}, not {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


_count = _ranged(int, lambda value: value >= 1, "at least 1")
_non_negative = _ranged(float, lambda value: value >= 0, "at least 0")
_finite = _ranged(float, lambda value: 0 <= value < 1e9, "at least 0 and below 1e9")
_fraction = _ranged(float, lambda value: 0 <= value < 1, "at least 0 and below 1")
_share = _ranged(float, lambda value: 0 < value <= 1, "above 0 and at most 1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="steadytrain", description=steadytrain.__doc__)
    parser.add_argument("--version", action="version", version=steadytrain.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("train", help="train: steadytrain train [-m] [overrides]")
    commands.add_parser("check", help="look for common bugs: steadytrain check [overrides]")
    tools = {}
    for name, summary in {
        "evaluate": "print a checkpoint's metrics as JSON",
        "watch": "evaluate checkpoints as they appear, beside a live run",
        "generate": "sample from a language model, or translate",
        "predict": "write a CSV row for each row of a table, or each image in a folder",
        "export": "write a whole model as .onnx or .pt2, weights as .pt or .safetensors, or a folder for transformers",
        "report": "write one page of charts for any runs and sweeps, and print a summary",
        "verify": "rerun a run, and compare every logged value and the weights",
        "diff": "show how two runs differ, and the first step at which their metrics part",
        "runs": "list the runs under a folder, newest first",
    }.items():
        tools[name] = commands.add_parser(name, help=summary, description=summary)
        if name not in ("runs", "report"):
            tools[name].add_argument("run", type=Path, help="the run's folder")

    def option(names: str, *flags: str, **settings: Any) -> None:
        for name in names.split():
            tools[name].add_argument(*flags, **settings)

    option("evaluate generate predict export", "--checkpoint", metavar="best|last|STEP", help="default: best")
    option(
        "evaluate generate predict export",
        "--weights",
        choices=("scored", "raw"),
        default="scored",
        help="scored: as validated, with averages if there are any",
    )
    option("evaluate", "--split", metavar="valid|test|valid_NAME", default="valid")
    option(
        "evaluate", "--pointer", action="store_true", help="also score a language model with a cache pointer"
    )
    option(
        "evaluate",
        "--pointer-window",
        type=_count,
        metavar="TOKENS",
        help="how many recent tokens vote; default: 2000",
    )
    option(
        "evaluate",
        "--pointer-theta",
        type=_finite,
        metavar="X",
        help="how sharply likeness counts; default: the best on validation",
    )
    option(
        "evaluate",
        "--pointer-lambda",
        type=_fraction,
        metavar="X",
        help="the vote's share; default: the best on validation",
    )
    option("watch", "--split", choices=("valid", "test"), default="valid")
    option("evaluate watch", "--save-arrays", action="store_true", help="write arrays/SPLIT/step_N.npz")
    option("evaluate watch generate predict", "--device", default="auto")
    option("verify", "--device", help="default: the run's trainer.device")
    option(
        "evaluate watch generate predict verify",
        "--threads",
        type=_count,
        help="default: as many as the run used",
    )
    option(
        "evaluate watch generate predict export verify",
        "--saved-code",
        action="store_true",
        help="use the code that the run has kept",
    )
    option(
        " ".join(tools.keys() - {"runs"}),
        "--trust",
        action="store_true",
        help="let a stranger's run name any code, and link anywhere",
    )
    option(
        "evaluate watch verify",
        "--data-path",
        help="where the data is now, if it has moved and the run holds no copy",
    )
    option("watch", "--all", action="store_true", help="every checkpoint, not only the latest")
    option("watch", "--every", type=_count, default=1, metavar="N", help="only steps that N divides")
    option(
        "watch", "--wait", type=_non_negative, default=60.0, metavar="SECONDS", help="for the run to start"
    )
    option(
        "verify", "--steps", type=_count, metavar="N", help="only the last N, from the checkpoint before them"
    )
    option("report", "runs", type=Path, nargs="+", metavar="RUN_OR_SWEEP")
    option(
        "report",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html, in the folder if only one is given",
    )
    option("diff", "other", type=Path, help="the other run's folder")
    option("runs", "folder", type=Path, nargs="?", default=Path("outputs"), help="default: outputs")
    option("runs", "--json", action="store_true", help="a list of objects, for programs")
    option("predict", "input", type=Path, help="a table, or a folder of images")
    option("predict", "--output", type=Path, metavar="FILE", help="default: standard output")
    option("predict", "--encoding", help="of the table; default: the run's data.encoding")
    option("predict", "--decimal", choices=("point", "comma"), help="where the table's cells leave it open")
    option("predict", "--date-format", metavar="FORMAT", help="as for strptime; default: as the cells show")
    option(
        "predict",
        "--missing",
        action="append",
        metavar="TEXT",
        help="a further spelling of a missing value; repeat it for more",
    )
    option("predict", "--sheet", help="of a workbook; default: the only one that has the model's columns")
    option(
        "predict",
        "--columns",
        action="append",
        metavar="NAME",
        help="once for each column of a file without a header",
    )
    option("predict", "--allow-empty", action="store_true", help="predict though a column has no values")
    option("export", "file", type=Path, help="or a folder, for --format hf")
    option("export", "--format", choices=("hf",), help="default: by the file's ending")
    option("export", "--merge", action="store_true", help="add a LoRA adapter into the weights")
    source = tools["generate"].add_mutually_exclusive_group()
    source.add_argument("--prompt", help="the text to continue, or one sentence to translate")
    source.add_argument(
        "--input", metavar="FILE", help="lines to translate, or a prompt; - for standard input"
    )
    option("generate", "--encoding", default="utf-8", help="of the input")
    option("generate", "--length", type=_count, help="tokens to sample; default: 200")
    option("generate", "--temperature", type=_non_negative, help="0 is greedy; default: 1")
    option("generate", "--top-k", type=_count)
    option("generate", "--top-p", type=_share)
    option("generate", "--seed", type=int, help="default: 0")
    option("generate", "--beam", type=_count, help="default: the run's task.beam")
    option("generate", "--length-penalty", type=_non_negative)
    return parser


def _start_again_with_saved_code(options: argparse.Namespace) -> None:
    kept = KeptCode.latest(RunFolder.existing(options.run, options.trust))
    check_usable(kept, options.trust, "--trust")
    switch_to(kept)
    importlib.import_module(__name__).main()


def main() -> None:
    if sys.argv[1:2] == ["train"]:
        sys.argv[:2] = [COMMAND]
        load_script("__main__")
        return None
    is_check = sys.argv[1:2] == ["check"]  # whose words are a run's, in Hydra's grammar
    options = argparse.Namespace(command="check", words=sys.argv[2:]) if is_check else _parser().parse_args()
    # Imported only now, so that --help does not wait for torch.
    from steadytrain.app.console import (
        import_from_working_folder,
        log_to_console,
        report_error,
        wants_full_error,
    )

    log_to_console()
    import_from_working_folder()
    try:
        # `verify` chooses a version for each stretch of the run.
        if getattr(options, "saved_code", False) and options.command != "verify" and not code_in_use():
            return _start_again_with_saved_code(options)
        if code := importlib.import_module(f"steadytrain.tools.{options.command}").main(options):
            sys.exit(code)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as when `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        sys.exit(report_error(error, wants_full_error()))
