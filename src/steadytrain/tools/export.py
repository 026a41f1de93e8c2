"""`steadytrain export`. It builds nothing, so it needs none of the run's code."""

import logging
from argparse import Namespace

import torch

from steadytrain.app.weights import choose_checkpoint, read_weights
from steadytrain.errors import UsageError, import_extra
from steadytrain.files import replacing
from steadytrain.runs import RunFolder

log = logging.getLogger(__name__)


def main(options: Namespace) -> None:
    path, folder = options.file.absolute(), RunFolder.existing(options.run, options.trust)
    if path.suffix not in (".pt", ".pth", ".safetensors"):
        raise UsageError(f"{options.file} must end in .pt or .safetensors.")
    if path.resolve().is_relative_to(folder.checkpoints.resolve()):
        raise UsageError(f"{options.file} is among the run's checkpoints. Export to another place.")
    checkpoint = choose_checkpoint(folder, options.checkpoint)
    weights = read_weights(checkpoint, options.weights)
    others = [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]
    if others and path.suffix == ".safetensors":
        raise UsageError(
            f"A .safetensors file holds only tensors, and {others[0]} is not one. Export to .pt."
        )
    with replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix == ".safetensors":
            # The format has no shared tensors, so tied weights are stored under each name.
            apart = {
                name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()
            }
            file.write(import_extra("safetensors.torch", "export", "A .safetensors file").save(apart))
        else:
            torch.save(weights, file)
    log.info("Wrote the weights of step %d to %s", checkpoint.step, options.file)
