"""All that we use of torch's private parts. Where a torch lacks one, a slower public way takes its place."""

import gc
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import getmodule
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.adam import adam
from torch.optim.optimizer import Optimizer
from torch.utils.data import get_worker_info


def _find(owner: Any, path: str) -> Any:
    """None if it is absent."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


# Arithmetic on lists of tensors


def _one_by_one(method: Callable[..., Tensor], tensors: Any, other: Any, *rest: Any, **options: Any) -> Any:
    others = other if isinstance(other, Sequence) else [other] * len(tensors)
    return [method(one, each, *rest, **options) for one, each in zip(tensors, others, strict=True)]


def _for_each(name: str) -> Any:
    return _find(torch, f"_foreach_{name}") or partial(_one_by_one, getattr(Tensor, name))


add_each, add_each_, mul_each_ = map(_for_each, ("add", "add_", "mul_"))
lerp_each, lerp_each_ = map(_for_each, ("lerp", "lerp_"))
norm_of_each = _find(torch, "_foreach_norm") or (lambda tensors: list(map(torch.linalg.vector_norm, tensors)))

_fused_adam, _fused_adamw = _find(torch, "_fused_adam_"), _find(torch, "_fused_adamw_")
_ONE = torch.ones(())


def fused_adam_step(
    weights: list[Any],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    group: dict[str, Any],
    decoupled: bool,
) -> None:
    """With a parameter group's settings. torch's public form imports its compiler."""
    lists: Any = weights, [weight.grad for weight in weights], means, squares, [], steps
    settings = {
        "lr": float(group["lr"]),
        "beta1": float(group["betas"][0]),
        "beta2": float(group["betas"][1]),
        "weight_decay": group["weight_decay"],
        "eps": group["eps"],
        "amsgrad": False,
        "maximize": group.get("maximize", False),
    }
    if kernel := _fused_adamw if decoupled else _fused_adam:
        # On a CPU, a Python number would be made a tensor once for each.
        add_each_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
        kernel(*lists, **settings)
    else:
        settings |= {"fused": True, "decoupled_weight_decay": decoupled}
        adam(*lists, **settings)


_onednn_linear = _find(torch.ops, "mkldnn._linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _onednn_linear:
        return _onednn_linear(inputs, weight, bias, "none", [], "")
    return nn.functional.linear(inputs, weight, bias)


_onednn_pack = _find(torch.ops, "mkldnn._reorder_linear_weight")


def onednn_linear_adding(weight: Tensor, rows: int) -> Callable[[Tensor, Tensor], Tensor]:
    """`added + inputs @ weight.T`, for many calls on so many rows. oneDNN would lay the weight out anew for each."""
    if not (_onednn_pack and _onednn_linear):
        return lambda inputs, added: torch.addmm(added, inputs, weight.t())
    packed = _onednn_pack(weight, rows)
    return lambda inputs, added: _onednn_linear.binary(inputs, added, packed, None, "add")


# Autograd

set_grad_enabled = _find(torch, "_C._set_grad_enabled") or torch.set_grad_enabled
_run_on_host = _find(torch.autograd, "Variable._execution_engine.run_backward")
_run_anywhere = _find(torch.autograd, "graph._engine_run_backward")  # which also serves a device's threads


def backward(objective: Tensor, weights: Tensor) -> None:
    """`objective.backward(weights)`, without its checks, which import sympy: half as slow as torch itself."""
    if run := _run_on_host if weights.is_cpu else _run_anywhere:
        run((objective,), (weights,), False, False, (), True, True)
    else:
        objective.backward(weights)


_counts_writes = _find(Tensor, "_version") is not None


def write_count(tensor: Tensor) -> int | None:
    """It grows with each change in place. None if torch does not tell."""
    return tensor._version if _counts_writes else None


_set_deterministic = _find(torch, "_C._set_deterministic_algorithms")


def use_deterministic_algorithms(mode: bool, warn_only: bool) -> None:
    """torch's public form also tells its compiler, and imports it to do so: as slow as importing torch."""
    is_needed = not _set_deterministic or "torch._inductor.config" in sys.modules
    (torch.use_deterministic_algorithms if is_needed else _set_deterministic)(mode, warn_only=warn_only)


# Modules

BATCH_NORMS = _find(nn.modules.batchnorm, "_BatchNorm") or (
    nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
)
_SAMPLE = nn.Module()
_shows_buffers = None not in (_find(_SAMPLE, "_buffers"), _find(_SAMPLE, "_non_persistent_buffers_set"))


class _NamedBuffers(MutableMapping[str, Tensor | None]):
    """A module's own buffers, through its public methods. They do not list one that is None."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Tensor | None:
        return getattr(self._module, name)

    def __setitem__(self, name: str, value: Tensor | None) -> None:
        setattr(self._module, name, value)

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __iter__(self) -> Iterator[str]:
        return iter(dict(self._module.named_buffers(recurse=False, remove_duplicate=False)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def buffers_of(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Its own, by name. Writing to this replaces them."""
    return module._buffers if _shows_buffers else _NamedBuffers(module)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return (
        buffer not in module._non_persistent_buffers_set if _shows_buffers else buffer in module.state_dict()
    )


_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_global_module_hooks = [_find(nn.modules.module, f"_global{kind}") for kind in _MODULE_HOOKS]


def may_be_hooked(module: nn.Module) -> bool:
    """True if torch does not tell."""
    if None in _global_module_hooks:
        return True
    return any(_global_module_hooks) or any(getattr(module, kind, True) for kind in _MODULE_HOOKS)


# Optimizers and schedulers

_global_step_hooks = [
    _find(getmodule(Optimizer), f"_global_optimizer_{when}_hooks") for when in ("pre", "post")
]


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    """True if torch does not tell."""
    return bool(
        None in _global_step_hooks
        or any(_global_step_hooks)
        or getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
    )


def is_profiling() -> bool:
    """True if torch does not tell."""
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", True)


def members_of(scheduler: Any) -> Sequence[Any]:
    """Those of a `SequentialLR` or a `ChainedScheduler`."""
    if (members := _find(scheduler, "_schedulers")) is not None:
        return members
    lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
    return [one for each in lists for one in each if isinstance(one, torch.optim.lr_scheduler.LRScheduler)]


# Processes


def collectives_entered(group: Any) -> int | None:
    count = _find(group, "_get_sequence_number_for_group")
    return count() if count else None


def discard_wrapper(wrappers: dict[Any, DistributedDataParallel], key: Any) -> None:
    """Takes it out, and its hooks off the parameters. Publicly they go only with its last reference."""
    if _find(wrappers[key], "_remove_autograd_hooks"):
        wrappers.pop(key)._remove_autograd_hooks()
    else:
        del wrappers[key]
        gc.collect()


def stop_workers(batches: Any) -> None:
    """Those of a `DataLoader`'s iterator. Publicly they stop only with its last reference."""
    if stop := _find(batches, "_shutdown_workers"):
        stop()


@contextmanager
def acting_as_worker(dataset: Any, part: tuple[int, int] | None, seed: int) -> Iterator[None]:
    """Has `get_worker_info` name this one of so many workers. If that fails, no stream is seen to cut itself by worker."""
    names = get_worker_info.__globals__
    real = names.get("_worker_info")
    names["_worker_info"] = part and SimpleNamespace(
        id=part[0], num_workers=part[1], seed=seed + part[0], dataset=dataset
    )
    try:
        yield
    finally:
        names["_worker_info"] = real
