"""All use of torch's private names, so that a new release of torch can break only this file."""

import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import get_worker_info

# Arithmetic on lists of tensors, each in one call

add_each: Any = torch._foreach_add
add_each_: Any = torch._foreach_add_
mul_each_: Any = torch._foreach_mul_
lerp_each: Any = torch._foreach_lerp
lerp_each_: Any = torch._foreach_lerp_
norm_of_each: Any = torch._foreach_norm

_ONE = torch.ones(())


def fused_adam_step(
    weights: list[Any],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    group: dict[str, Any],
    decoupled: bool,
) -> None:
    """Takes one step of Adam, or with `decoupled` of AdamW. torch's public form would import its compiler."""
    # On a CPU, a Python number would be made a tensor once for each step count.
    add_each_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        *(weights, [weight.grad for weight in weights], means, squares, [], steps),
        lr=float(group["lr"]),
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group.get("maximize", False),
    )


# Makes a tensor of a subclass that carries out all operations itself.
tensor_without_values: Any = Tensor._make_wrapper_subclass


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns a linear layer's output by oneDNN, which the caller has found to be available."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def onednn_linear_adding(weight: Tensor, rows: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function for `added + inputs @ weight.T` on so many rows. The weight is laid out once for all calls."""
    packed, linear = torch.ops.mkldnn._reorder_linear_weight(weight, rows), torch.ops.mkldnn._linear_pointwise
    return lambda inputs, added: linear.binary(inputs, added, packed, None, "add")


# Autograd

set_grad_enabled = torch._C._set_grad_enabled
_run_on_host: Any = torch.autograd.Variable._execution_engine.run_backward
_run_anywhere = torch.autograd.graph._engine_run_backward  # which also serves a device's threads


def backward(objective: Tensor, weights: Tensor) -> None:
    """Does `objective.backward(weights)` without its checks, which import sympy and so slow the start."""
    (_run_on_host if weights.is_cpu else _run_anywhere)(
        (objective,), (weights,), False, False, (), True, True
    )


def is_in_backward() -> bool:
    """Returns whether a backward pass is running in this thread."""
    return torch._C._current_graph_task_id() != -1


def intercepting_operations(run: Callable[..., Any]) -> Any:
    """Returns a context in which `run(operation, aliases, arguments, keywords)` stands in for each of torch's kernels.

    `aliases` says that the operation writes to an argument, or returns a view of one.
    """

    class Mode(TorchDispatchMode):
        """Sees each operation below autograd, those of a backward pass too."""

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(func, func.is_view or func._schema.is_mutable, args, kwargs or {})

    return Mode()


def write_count(tensor: Tensor) -> int:
    """Returns a number that grows with each change of the tensor in place."""
    return tensor._version


def use_deterministic_algorithms(mode: bool, warn_only: bool) -> None:
    """Does as torch's function of this name, but tells the compiler only if it is loaded: importing it is slow."""
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
    else:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


# Modules

BATCH_NORMS = nn.modules.batchnorm._BatchNorm
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_global_module_hooks = [getattr(nn.modules.module, f"_global{kind}") for kind in _MODULE_HOOKS]


def buffers_of(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Returns the module's own buffers by name. Writing to the result replaces them."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Returns whether the buffer is in the module's `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before and after the module's `forward`, in order."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns all forward and backward hooks of the module, and those of its own parameters."""
    tables = [getattr(module, kind) for kind in _MODULE_HOOKS]
    for parameter in module.parameters(recurse=False):
        if not is_lazy(parameter):
            tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return [hook for table in tables if table for hook in table.values()]


def may_be_hooked(module: nn.Module) -> bool:
    """Returns whether calling the module runs a hook, which a fast path around it would skip.

    A global hook with the attribute `only_watches` does not count: it must not change how the run computes.
    """
    shared = [hook for hooks in _global_module_hooks for hook in hooks.values()]
    return not all(hasattr(hook, "only_watches") for hook in shared) or any(
        getattr(module, kind) for kind in _MODULE_HOOKS
    )


# Optimizers and schedulers


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer's `step` runs a hook. A wrapper that skips `Optimizer.__init__` is taken to."""
    return bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
    )


def is_profiling() -> bool:
    """Returns whether torch's profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def members_of(scheduler: Any) -> Sequence[Any]:
    """Returns the schedulers within a `SequentialLR` or a `ChainedScheduler`, and none for any other."""
    return getattr(scheduler, "_schedulers", ())


# Processes


def collectives_entered(group: Any) -> int:
    """Returns how many collective operations this process has begun in the group."""
    return group._get_sequence_number_for_group()


def discard_wrapper(wrappers: dict[Any, DistributedDataParallel], key: Any) -> None:
    """Drops a DDP wrapper and takes its hooks off the parameters, which otherwise go only with its last reference."""
    wrappers.pop(key)._remove_autograd_hooks()


def stop_workers(batches: Any) -> None:
    """Ends the workers of a `DataLoader`'s iterator, if it has any. Otherwise they end only with its last reference."""
    if stop := getattr(batches, "_shutdown_workers", None):
        stop()


@contextmanager
def acting_as_worker(dataset: Any, part: tuple[int, int] | None, seed: int) -> Iterator[None]:
    """Has `get_worker_info` answer as in a worker. `part` is its number and the count of workers; None is no worker."""
    names = get_worker_info.__globals__
    real = names.get("_worker_info")
    names["_worker_info"] = part and SimpleNamespace(
        id=part[0], num_workers=part[1], seed=seed + part[0], dataset=dataset
    )
    try:
        yield
    finally:
        names["_worker_info"] = real
