"""`steadytrain evaluate`, which scores one checkpoint of a run on a split."""

from argparse import ArgumentParser, Namespace

from steadytrain.cli.options import add_checkpoint, add_data_path, add_device, add_run, at_least_one, ranged
from steadytrain.errors import import_optional
from steadytrain.files.io import to_json
from steadytrain.launch.saved_run import SavedRun
from steadytrain.runs.best import choose_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser)
    add_checkpoint(parser)
    add_device(parser)
    add_data_path(parser)
    parser.add_argument("--split", metavar="valid|test|valid_NAME", default="valid")
    parser.add_argument("--save-arrays", action="store_true", help="write arrays/SPLIT/step_N.npz")
    parser.add_argument(
        "--pointer", action="store_true", help="also score a language model with a cache pointer"
    )
    parser.add_argument(
        "--pointer-window",
        type=at_least_one,
        metavar="TOKENS",
        help="how many recent tokens vote; default: 2000",
    )
    parser.add_argument(
        "--pointer-theta",
        type=ranged(float, lambda value: 0 <= value < 1e9, "at least 0 and below 1e9"),
        metavar="X",
        help="how sharply likeness counts; default: the best on validation",
    )
    parser.add_argument(
        "--pointer-lambda",
        type=ranged(float, lambda value: 0 <= value < 1, "at least 0 and below 1"),
        metavar="X",
        help="the vote's share; default: the best on validation",
    )


def main(options: Namespace) -> None:
    """Scores the chosen checkpoint, and prints its step, epoch and metrics as JSON."""
    run = SavedRun(options.run, options.device, options.threads, options.trust, options.data_path)
    run.check_split(options.split)
    checkpoint = choose_checkpoint(run.folder, options.checkpoint)
    run.load(checkpoint, options.weights)
    with_pointer = _with_pointer(run, options)  # first, since it may refuse the run
    metrics = run.evaluate(options.split, checkpoint.step if options.save_arrays else None)
    print(to_json({"step": checkpoint.step, "epoch": checkpoint.epoch, **metrics, **with_pointer}))


def _with_pointer(run: SavedRun, options: Namespace) -> dict[str, float]:
    settings = options.pointer_window, options.pointer_theta, options.pointer_lambda
    if not options.pointer and settings == (None, None, None):
        return {}
    return import_optional("data.text.pointer", "--pointer").score(run, options.split, *settings)
