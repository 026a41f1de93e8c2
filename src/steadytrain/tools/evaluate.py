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
    metrics = run.evaluate(options.split, checkpoint.step if options.save_arrays else None)
    print(to_json({"step": checkpoint.step, "epoch": checkpoint.epoch, **metrics}))
