"""`steadytrain export`. For a file it builds nothing, so it needs none of the run's code."""

import logging
import tempfile
from argparse import Namespace
from pathlib import Path

import torch

from steadytrain.app.weights import choose_checkpoint, read_weights
from steadytrain.boundary.outputs import is_from_transformers
from steadytrain.contracts import State
from steadytrain.errors import UsageError, import_extra
from steadytrain.files import replacing, writing
from steadytrain.runs import RunFolder
from steadytrain.runs.catalog import Checkpoint
from steadytrain.runs.snapshots import identity

log = logging.getLogger(__name__)


def main(options: Namespace) -> None:
    path, folder = options.file.absolute(), RunFolder.existing(options.run, options.trust)
    if options.merge and options.format != "hf":
        raise UsageError("--merge needs --format hf.")
    if options.format != "hf" and path.suffix not in (".pt", ".pth", ".safetensors"):
        raise UsageError(f"{options.file} must end in .pt or .safetensors. For a folder, add --format hf.")
    if any(path.resolve().is_relative_to(one.resolve()) for one in (folder.checkpoints, folder.frozen)):
        raise UsageError(f"{options.file} is among the run's checkpoints. Export to another place.")
    checkpoint, what = choose_checkpoint(folder, options.checkpoint), "weights"
    if options.format == "hf":
        what = _write_folder(path, checkpoint, options)
    elif path.suffix == ".safetensors":
        _write_safetensors(path, read_weights(checkpoint, options.weights))
    else:
        with replacing(path) as temporary, temporary.open("wb") as file:
            torch.save(read_weights(checkpoint, options.weights), file)
    log.info("Wrote the %s of step %d to %s", what, checkpoint.step, options.file)


def _write_safetensors(path: Path, weights: State) -> None:
    """As `save_model` does: a tied weight is stored once, and its other names point to it in the metadata."""
    if others := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
        raise UsageError(
            f"A .safetensors file holds only tensors, and {others[0]} is not one. Export to .pt."
        )
    first = {identity(tensor): name for name, tensor in reversed(weights.items())}
    tied = {
        name: first[identity(one)]
        for name, one in weights.items()
        if one.numel() and first[identity(one)] != name
    }
    apart = {
        name: one.clone(memory_format=torch.contiguous_format)
        for name, one in weights.items()
        if name not in tied
    }
    library = import_extra("safetensors.torch", "export", "A .safetensors file")
    with replacing(path) as temporary:
        temporary.write_bytes(library.save(apart, tied or None))


def _write_folder(path: Path, checkpoint: Checkpoint, options: Namespace) -> str:
    from steadytrain.huggingface.export import write_pretrained
    from steadytrain.tools.saved_run import SavedRun

    # transformers would load an adapter that an earlier export had left beside a whole model.
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{options.file} is not empty. Export to a new folder.")
    run = SavedRun(options.run, "cpu", trust=options.trust)
    if not is_from_transformers(run.model):
        raise UsageError(f"--format hf needs a model of transformers', not {type(run.model).__name__}.")
    run.load(checkpoint, options.weights)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            what = write_pretrained(
                run.model, run.pretrained.get("pretrained"), run.data.facts(), partial, options.merge
            )
            partial.replace(path)
    return what
