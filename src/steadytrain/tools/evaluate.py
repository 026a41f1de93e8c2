"""`steadytrain evaluate`."""

from argparse import Namespace

from steadytrain.app.weights import choose_checkpoint
from steadytrain.files import to_json
from steadytrain.tools.saved_run import SavedRun


def main(options: Namespace) -> None:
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
    from steadytrain.tools.pointer import score  # a fork without text has deleted it

    return score(run, options.split, *settings)
