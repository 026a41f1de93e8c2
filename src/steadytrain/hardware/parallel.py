"""Lays the model over the processes: whole in each (DDP), or sharded (FSDP2)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from steadytrain.boundary.losses import has_our_step, run_loss
from steadytrain.contracts import Loss, Output, Task
from steadytrain.contracts.settings import Positive
from steadytrain.errors import UsageError
from steadytrain.hardware import cudnn, fsdp_guards
from steadytrain.hardware.determinism import tell_compiler_of_determinism
from steadytrain.hardware.devices import Precision, autocast_dtype
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.torch_private import discard_wrapper
from steadytrain.tensors import nodes_behind


class _TaskStep(nn.Module):
    """The task and the model as one module: DDP and FSDP hook into `forward`, and a task may call any method."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self._parts = task, model  # faster to read than a submodule
        self._gives_sums = has_our_step(task)

    def forward(self, batch: Any, samples: int, loss: Loss | None = None) -> tuple[Tensor, Output]:
        task, model = self._parts
        output: Any = (
            task.step(model, batch)
            if self._gives_sums and not loss
            else run_loss(loss, task, model, batch, samples)
        )
        return output.loss if output.objective is None else output.objective, output


class Parallel:
    """Runs the model in one process, or with DDP under torchrun.

    Its methods may run collectives, so all processes must call them in the same order.
    """

    shards_gradients = False

    def __init__(
        self,
        processes: Processes,
        find_unused_parameters: bool = True,
        timeout_minutes: Positive | None = None,
    ) -> None:
        self.processes, self.timeout_minutes = processes, timeout_minutes
        self.reduces_by_hand = False
        self.moved_by_forward: list[Tensor] = []
        self._uses_compiler = False
        self._find_unused = find_unused_parameters

    def distribute(self, model: nn.Module, task: Task, device: torch.device) -> None:
        """Moves the model and the task to the device, and wraps them for training.

        Call this before building the optimizer, since sharding replaces the parameters.
        """
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UsageError("The model has no parameters to train.")
        self.model, self.task, self.device = model.to(device), task, device
        self.on_host = device.type == "cpu"
        task.to(device)
        self._task_step = _TaskStep(model, task)
        self.module: Any = self._wrap(self._task_step)
        self._compiled: dict[Any, Any] = {}
        self._is_ddp = isinstance(self.module, DistributedDataParallel)
        self._wrappers = {self._trainable(): self.module} if self._is_ddp else {}

    def use_compiler(self, is_on: bool) -> None:
        """Sets whether training passes go through `torch.compile`."""
        self._uses_compiler = is_on

    def treat_as_buffers(self, parameters: list[Tensor]) -> None:
        """Names the parameters that the forward pass moves, such as a codebook. They are shared as buffers are."""
        self.moved_by_forward[:] = parameters  # in place, since the step holds this list

    def autocast(self, precision: Precision) -> Any:
        """Returns a reusable context that runs the model's forward passes in this precision."""
        if (dtype := autocast_dtype(precision, self.device)) is None:
            return nullcontext()
        cudnn.exempt_from_autocast(self.model, dtype, self.device)
        return torch.autocast(self.device.type, dtype)

    def forward(self) -> Any:
        """Returns the function that takes a batch to its objective and its `Output`.

        Ask again at each step, since this shares buffers and follows changes in which parameters are trainable.
        """
        if self._is_ddp:
            self.module = self._wrapper_for(self._trainable())
            self._share(self.moved_by_forward)
        elif self.reduces_by_hand:
            self._share_buffers()
        if self._uses_compiler and self.module not in self._compiled:
            self._compiled[self.module] = torch.compile(self.module)
            tell_compiler_of_determinism()
        return self._compiled[self.module] if self._uses_compiler else self.module

    def _wrap(self, module: _TaskStep) -> Any:
        if self.processes.count == 1:
            return module.forward
        return DistributedDataParallel(
            module, find_unused_parameters=self._find_unused, gradient_as_bucket_view=True
        )

    def _trainable(self) -> frozenset[int]:
        return frozenset(id(parameter) for parameter in self.model.parameters() if parameter.requires_grad)

    def _wrapper_for(self, trainable: frozenset[int]) -> Any:
        """Returns the DDP wrapper for these parameters. Each reduces those that were trainable when it was built."""
        if trainable and trainable not in self._wrappers:
            self._drop_wrappers([other for other in self._wrappers if other & trainable])
            # Looking for unused parameters also keeps the buckets fixed, and so the order of additions.
            self._wrappers[trainable] = DistributedDataParallel(
                self._task_step, find_unused_parameters=True, init_sync=False
            )
        return self._wrappers.get(trainable, self.module)

    def allow_any_update(self) -> None:
        """Prepares for a custom update, by dropping the first DDP wrapper.

        That wrapper reuses the gradients' memory, while an update may still hold the gradients of an earlier pass.
        """
        self._drop_wrappers(list(self._wrappers))

    def _drop_wrappers(self, keys: list[frozenset[int]]) -> None:
        for key in keys:
            self._compiled.pop(self._wrappers[key], None)
            if self.module is self._wrappers[key]:
                self.module = None  # until `forward` chooses another
            discard_wrapper(self._wrappers, key)

    def adapt_to(self, objective: Tensor) -> None:
        """Turns from DDP to `reduce_gradients` if the graph has a reentrant checkpoint, which DDP cannot follow.

        Such a checkpoint runs one backward pass inside another. Call this at start-up, before the backward pass.
        """
        if self._is_ddp and self.processes.any(_has_reentrant_checkpoint(objective)):
            self._drop_wrappers(list(self._wrappers))
            self.module, self._is_ddp, self.reduces_by_hand = self._task_step.forward, False, True

    def reduce_gradients(self) -> None:
        """Averages the gradients over the processes, as DDP would. A gradient that no process has stays None."""
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        users = self.processes.sum([float(parameter.grad is not None) for parameter in parameters])
        for parameter in compress(parameters, users):
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = grad / self.processes.count
            dist.all_reduce(parameter.grad)

    def accumulating(self) -> AbstractContextManager[Any]:
        """Returns a context in which backward passes accumulate gradients without reducing them across processes."""
        return self.module.no_sync() if self._is_ddp else nullcontext()

    def _share_buffers(self) -> None:
        self._share([*self.model.buffers(), *self.moved_by_forward])

    def _share(self, tensors: list[Tensor]) -> None:
        for tensor in tensors if self.processes.count > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Gives every process the same whole model for the block, in which the model then runs no collectives."""
        self._share_buffers()
        yield


def _has_reentrant_checkpoint(objective: Tensor) -> bool:
    """Looks for a checkpoint's node in the graph. Non-reentrant activation checkpointing leaves none."""
    return any("checkpoint" in node.name().lower() for node in nodes_behind(objective))


class FullySharded(Parallel):
    """Shards the model with FSDP2. Each member of a `ModuleList` is gathered by itself, and the rest together."""

    shards_gradients = True

    def __init__(self, processes: Processes, timeout_minutes: Positive | None = None) -> None:
        if processes.group is None:
            raise UsageError(
                "parallel=fsdp needs torchrun, as in: torchrun --nproc-per-node 2 src/train.py ..."
            )
        super().__init__(processes, timeout_minutes=timeout_minutes)

    def _wrap(self, module: _TaskStep) -> Any:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if self.device.type == "mps":
            raise UsageError("parallel=fsdp needs collectives, which MPS lacks. Use trainer.device=cpu.")
        cudnn.keep_weights_in_place(module)
        mesh = init_device_mesh(self.device.type, (self.processes.count,))
        self._blocks: list[Any] = [fully_shard(block, mesh=mesh) for block in _blocks(module)]
        root = fully_shard(module, mesh=mesh, reshard_after_forward=False)
        fsdp_guards.refuse_inner_backward(module, self._blocks)
        fsdp_guards.refuse_other_paths(module, self._blocks, self.processes)
        fsdp_guards.refuse_moved_parameters(module, self._blocks, self.processes)
        return root

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self.module.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.module.set_requires_gradient_sync(True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Gathered once: decoding calls the blocks a different number of times in each process.
        for unit in (self.module, *self._blocks):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            with super().evaluating():
                yield
        finally:
            for unit in (self.module, *self._blocks):
                unit.set_reshard_after_forward(unit is not self.module, recurse=False)
                unit.reshard()


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the modules to shard by themselves: the outermost members of a `ModuleList` that share no parameter."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    def find(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            # Weight dropout reads a recurrent layer's weights before its forward would gather them.
            listed = isinstance(parent, nn.ModuleList) and not isinstance(
                child, nn.RNNBase | nn.ModuleList | nn.ModuleDict
            )
            if listed and {uses[parameter] for parameter in child.parameters()} == {1}:
                yield child
            else:
                yield from find(child)

    return list(find(module))
