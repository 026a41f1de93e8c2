"""A base class for optimizers that start quickly and step cheaply."""

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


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
        torch._C._set_grad_enabled(False)  # `no_grad` would add five calls
        try:
            self._update()
        finally:
            torch._C._set_grad_enabled(recording)
        return loss

    _hooked_step = Optimizer.profile_hook_step(_plain_step)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """torch's wrapper for hooks costs more than a small model's update, so it runs only if there are any."""
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
            return self._hooked_step(closure)
        return self._plain_step(closure)

    step.hooked = True  # type: ignore[attr-defined]
