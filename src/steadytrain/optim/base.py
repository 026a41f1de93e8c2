"""A base class for optimizers that start quickly and step cheaply."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from steadytrain.hardware.torch_private import may_have_step_hooks, set_grad_enabled


class EagerOptimizer(Optimizer):
    """An optimizer without torch's wrappers for its compiler. Subclasses write `_update`."""

    # torch hides these from its compiler, and imports it to do so: as slow as importing torch.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)
    zero_grad = inspect.unwrap(Optimizer.zero_grad)

    @abstractmethod
    def _update(self) -> None: ...

    def _plain_step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        recording = torch.is_grad_enabled()
        set_grad_enabled(False)  # `no_grad` would add five calls
        try:
            self._update()
        finally:
            set_grad_enabled(recording)
        return loss

    _hooked_step = Optimizer.profile_hook_step(_plain_step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes a step. torch's wrapper for hooks runs only if there are any: it costs more than a small update."""
        if may_have_step_hooks(self):
            return self._hooked_step(closure)
        return self._plain_step(closure)

    # This mark keeps `Optimizer.__init__` from wrapping `step` after all.
    step.hooked = True  # type: ignore[attr-defined]
