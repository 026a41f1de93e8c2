"""Refuses the models that FSDP would get wrong in silence. Each guard hooks the root and the sharded blocks."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.tensors import is_sharded, tensors_in


def refuse_inner_backward(module: nn.Module, blocks: list[nn.Module]) -> None:
    """Adds hooks that raise if a backward pass goes through a block during the forward pass.

    FSDP takes any backward pass through a block for the step's, and frees the gathered weights.
    """
    in_forward: list[bool] = []

    def check(grad: Tensor) -> None:
        if in_forward:
            raise UsageError(
                "A loss that takes gradients itself, as a gradient penalty does, cannot go through the members "
                "of a ModuleList under parallel=fsdp. Use parallel=auto."
            )

    def watch(block: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                tensor.register_hook(check)

    module.register_forward_pre_hook(lambda *_: in_forward.append(True))
    module.register_forward_hook(lambda *_: in_forward.clear())
    for block in blocks:
        block.register_forward_hook(watch)


def refuse_other_paths(module: nn.Module, blocks: list[nn.Module], processes: Processes) -> None:
    """Adds hooks that raise if the processes call different blocks. They would mix up their shards, or hang."""
    paths: list[list[int]] = []  # the blocks called so far in the current training pass, if there is one
    is_first = True

    def compare(path: list[int]) -> None:
        if any(other != path for other in processes.gather(path)):
            raise UsageError(
                "The processes have called different members of a ModuleList, as in a mixture of experts, which "
                "parallel=fsdp cannot follow. Call each member in every pass, or use parallel=auto."
            )

    @torch.compiler.disable
    def enter(index: int, *_: Any) -> None:
        for path in paths:
            path.append(index)
            # The first pass compares before each block, so nothing can hang. Later ones can afford only the end.
            if is_first:
                compare(path)

    @torch.compiler.disable
    def finish(*_: Any) -> None:
        nonlocal is_first
        compare([*paths.pop(), -1])
        is_first = False

    if blocks and processes.count > 1:
        module.register_forward_pre_hook(torch.compiler.disable(lambda *_: paths.append([])))
        module.register_forward_hook(finish)
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(enter, index), prepend=True)


def refuse_moved_parameters(module: nn.Module, blocks: list[nn.Module], processes: Processes) -> None:
    """Adds hooks that raise if the first forward pass changes a parameter: only a gathered copy would change."""
    before: dict[nn.Module, dict[Tensor, Tensor]] = {}
    moved: list[str] = []

    @torch.compiler.disable
    def note(unit: nn.Module, *_: Any) -> None:
        before[unit] = {
            weight: weight.detach().clone() for weight in unit.parameters() if not is_sharded(weight)
        }

    @torch.compiler.disable
    def compare(unit: nn.Module, *_: Any) -> None:
        changed = {weight for weight, was in before.pop(unit).items() if not torch.equal(weight, was)}
        moved.extend(name for name, weight in module.named_parameters() if weight in changed)

    @torch.compiler.disable
    def finish(*_: Any) -> None:
        for hook in hooks:
            hook.remove()
        if names := [name for theirs in processes.gather(moved) for name in theirs]:
            raise UsageError(
                f"The model's forward moves the parameter {names[0]}, and parallel=fsdp would lose that change. "
                "Make it a buffer, or use parallel=auto."
            )

    hooks = [module.register_forward_hook(finish)]
    for unit in (module, *blocks):  # between FSDP's own hooks, which gather and let go
        hooks += [unit.register_forward_pre_hook(note), unit.register_forward_hook(compare, prepend=True)]
