"""`steadytrain export`, which writes a checkpoint's weights or its whole model for use elsewhere.

For a file of weights it builds nothing, so that needs none of the run's code.
"""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from steadytrain.boundary.outputs import is_from_transformers
from steadytrain.cli import standalone
from steadytrain.cli.destination import Destination
from steadytrain.cli.options import add_checkpoint, add_run
from steadytrain.contracts import State
from steadytrain.errors import UsageError, import_extra, import_optional
from steadytrain.launch.saved_run import SavedRun, checkpoint_at
from steadytrain.runs import RunFolder
from steadytrain.runs.best import read_weights
from steadytrain.runs.catalog import Checkpoint
from steadytrain.state.copying import identity

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add_run(parser)
    add_checkpoint(parser)
    parser.add_argument("file", type=Path, help="or a folder, for --format hf")
    parser.add_argument("--format", choices=("hf",), help="default: by the file's ending")
    parser.add_argument("--merge", action="store_true", help="add a LoRA adapter into the weights")


def main(options: Namespace) -> None:
    """Exports the chosen checkpoint in the format that `--format` or the file's ending names."""
    path, folder = options.file.absolute(), RunFolder.existing(options.run, options.trust)
    if options.merge and options.format != "hf":
        raise UsageError("--merge needs --format hf.")
    if options.format != "hf" and path.suffix not in (".pt", ".pth", ".safetensors", *standalone.ENDINGS):
        raise UsageError(
            f"{options.file} must end in .onnx, .pt2, .pt or .safetensors. For a folder, add --format hf."
        )
    output = Destination(options.file, [folder])
    checkpoint = checkpoint_at(folder, options.checkpoint, options.trust)
    if options.format == "hf":
        what = _write_folder(output, checkpoint, options)
    elif path.suffix in standalone.ENDINGS:
        run = SavedRun(options.run, "cpu", trust=options.trust, checkpoint=options.checkpoint)
        run.load(checkpoint, options.weights)
        what, content = "model", standalone.exported(run, path.suffix)
        with output.open() as file:
            file.write(content)
    else:
        what, weights = "weights", read_weights(checkpoint, options.weights)
        with output.open() as file:
            if path.suffix == ".safetensors":
                file.write(_as_safetensors(weights))
            else:
                torch.save(weights, file)
    log.info("Wrote the %s of step %d to %s", what, checkpoint.step, options.file)
    if what == "weights" and (folder.data / "table.json").exists():
        log.info(
            "They take encoded rows, and a regression's give standardised targets, as init_from expects. "
            "For a model from the table's cells to its answers, export to .onnx or .pt2."
        )


def _as_safetensors(weights: State) -> bytes:
    """Serialises weights as safetensors' `save_model` does: a tied weight once, with its other names as metadata."""
    if others := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise UsageError(
            f"A .safetensors file holds only tensors, and {others[0]} is not one. Export to .pt."
        )
    first = {identity(tensor): name for name, tensor in reversed(weights.items())}
    tied = {
        name: first[identity(tensor)]
        for name, tensor in weights.items()
        if tensor.numel() and first[identity(tensor)] != name
    }
    apart = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
        if name not in tied
    }
    return import_extra("safetensors.torch", "export", "A .safetensors file").save(apart, tied or None)


def _write_folder(output: Destination, checkpoint: Checkpoint, options: Namespace) -> str:
    """Writes a folder that transformers can load, and returns words for what it holds."""
    write_pretrained = import_optional("huggingface.export", "--format hf").write_pretrained
    # transformers would load an adapter that an earlier export had left beside a whole model.
    if options.file.exists() and not (options.file.is_dir() and not any(options.file.iterdir())):
        raise UsageError(f"{options.file} is not empty. Export to a new folder.")
    run = SavedRun(options.run, "cpu", trust=options.trust, checkpoint=options.checkpoint)
    if not is_from_transformers(run.model):
        raise UsageError(f"--format hf needs a model of transformers', not {type(run.model).__name__}.")
    run.load(checkpoint, options.weights)
    with output.new_folder() as folder:
        facts = run.data.facts() | {"target_scaling": getattr(run.task, "target_scaling", None)}
        return write_pretrained(run.model, run.pretrained.get("pretrained"), facts, folder, options.merge)
