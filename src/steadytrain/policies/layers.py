"""Logs the size of each layer's weights, gradient, update and output.

Gradients and outputs are measured at every step, since any step may turn out to be a spike. The measurements stay on
the device, and the host reads them only for a step that is logged.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from steadytrain.contracts import GradientsReady, Policy, RunStarted, StepFinished, StepStarted
from steadytrain.hardware.processes import connect
from steadytrain.state.modules import matching
from steadytrain.tensors import is_dense, is_sharded, local_part, tensors_in

_Key = TypeVar("_Key")


class Layers(Policy):
    """Logs layers/STATISTIC/NAME_step for each module that has parameters of its own, one of which matches.

    A step's values depend on no earlier step, so there is no state to save.
    """

    is_stateless = True
    untracked = ("_names", "_parameters", "_compiled", "_before", "_norms", "_outputs", "_sizes")

    def __init__(self, model: nn.Module, match: str | list[str] = "*") -> None:
        matched, modules = matching(model, match, "match"), dict(model.named_modules())
        self._names: dict[nn.Module, str] = {}
        self._parameters: dict[str, list[nn.Parameter]] = {}
        for name, module in modules.items():
            if matched.intersection(own := list(module.parameters(recurse=False))):
                # A pretrained model often has a part that is itself called "model".
                self._names[module] = name = name or ("model_" if "model" in modules else "model")
                self._parameters[name] = [weight for weight in own if _has_norm(weight)]
        self._compiled = False

    def run_started(self, event: RunStarted) -> None:
        self._compiled = event.compiled

    def step_started(self, event: StepStarted) -> None:
        self._norms: dict[str, dict[Tensor, Tensor]] = {"weight": {}, "gradient": {}, "update": {}}
        self._outputs: dict[str, list[Tensor]] = defaultdict(list)  # each call's norm, lowest and highest
        self._sizes: dict[str, list[int]] = defaultdict(list)
        self._before: dict[Tensor, Tensor] = {}
        for weight in filter(is_dense, self._weights()) if event.logged else ():
            self._norms["weight"][weight] = _norm(weight)
            if weight.requires_grad:
                self._before[weight] = local_part(weight.detach()).clone()

    def _weights(self) -> list[nn.Parameter]:
        """Returns each parameter once, though tied layers share it."""
        return list(dict.fromkeys(weight for own in self._parameters.values() for weight in own))

    def around_forward(self) -> AbstractContextManager[Any]:
        # Hooks on the modules themselves would switch off fast paths, and so change the run's bits.
        return nullcontext() if self._compiled else register_module_forward_hook(self._note_output)

    def _note_output(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or (name := self._names.get(module)) is None:
            return
        # The first is the output proper. An LSTM's state, or attention's weights, come after it.
        for tensor in tensors_in(output):
            if is_dense(tensor) and tensor.is_floating_point() and tensor.numel():
                tensor = torch.func.debug_unwrap(tensor).detach()  # Under `vmap`, that is the whole batch.
                self._outputs[name] += [_norm(tensor), *tensor.aminmax()]
                self._sizes[name].append(tensor.numel())
                return

    _note_output.only_watches = True  # type: ignore[attr-defined]  # so that our kernels stay in use

    def gradients_ready(self, event: GradientsReady) -> None:
        moved = set(event.parameters)
        for weight in self._weights():
            if weight in moved and weight.grad is not None:
                self._norms["gradient"][weight] = _norm(weight.grad)

    def step_finished(self, event: StepFinished) -> None:
        for weight, before in self._before.items():
            if weight.requires_grad:  # A later policy may have frozen it as the step started.
                self._norms["update"][weight] = _norm(local_part(weight.detach()) - before)
        self._before = {}

    def step_values(self) -> dict[str, float]:
        """Returns the statistics of the whole batch and the whole tensors, layer by layer in forward order."""
        processes = connect()
        norms = {}
        for statistic, by_weight in self._norms.items():
            # A weight that is not sharded is the same in every process, so it is counted in only one.
            counted = {
                weight: norm for weight, norm in by_weight.items() if processes.is_main or is_sharded(weight)
            }
            for name, own in self._parameters.items():
                if found := [counted[weight] for weight in own if weight in counted]:
                    norms[statistic, name] = found
        everyone = processes.gather((_read(norms), _read(self._outputs), self._sizes))
        all_norms, outputs, sizes = map(_pooled, zip(*everyone, strict=True))
        # Layers that were called take each other's places, in the order of their calls. The others keep theirs.
        called, values = iter(outputs), {}
        for name in [next(called) if name in outputs else name for name in self._parameters]:
            weight, gradient, update = (all_norms.get((statistic, name)) for statistic in self._norms)
            if weight:
                size = sum(parameter.numel() for parameter in self._parameters[name])
                values[f"layers/weight/{name}"] = math.hypot(*weight) / math.sqrt(size or 1)
            if gradient:
                values[f"layers/gradient/{name}"] = math.hypot(*gradient)
            if update and weight and any(weight):  # Weights that start at zero have no relative update yet.
                values[f"layers/update/{name}"] = math.hypot(*update) / math.hypot(*weight)
            if output := outputs.get(name):
                ends = [*output[1::3], *output[2::3]]
                values[f"layers/activation/{name}"] = math.hypot(*output[::3]) / math.sqrt(sum(sizes[name]))
                values[f"layers/peak/{name}"] = (
                    math.nan if any(map(math.isnan, ends)) else max(map(abs, ends))
                )
        return values


def _has_norm(weight: Tensor) -> bool:
    return weight.is_floating_point() or weight.is_complex()


def _norm(tensor: Tensor) -> Tensor:
    """Returns the norm of this process's part. It is summed in float32 at least, since fp16 would overflow."""
    tensor = local_part(tensor.detach())
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.linalg.vector_norm(tensor.float() if tensor.element_size() < 4 else tensor)


def _read(numbers: Mapping[_Key, Sequence[Tensor]]) -> dict[_Key, list[float]]:
    """Brings lists of numbers from the device to the host, which waits only once."""
    flat = [number for some in numbers.values() for number in some]
    values = iter(torch.stack(flat).tolist() if flat else ())
    return {key: [next(values) for _ in some] for key, some in numbers.items()}


def _pooled(of_processes: Sequence[Mapping[Any, list[float]]]) -> dict[Any, list[float]]:
    pooled: dict[Any, list[float]] = {}
    for lists in of_processes:
        for key, numbers in lists.items():
            pooled.setdefault(key, []).extend(numbers)
    return pooled
