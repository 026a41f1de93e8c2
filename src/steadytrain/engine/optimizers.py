"""An optimizer with all that belongs to it: its scheduler, its clipping, and the settings that policies drive."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from steadytrain.contracts import Scheduler, State
from steadytrain.errors import UsageError, suggest
from steadytrain.tensors import is_sharded, placed_like


class ScheduledOptimizer:
    """An optimizer, its scheduler, and the norm at which its gradients are clipped."""

    def __init__(self, optimizer: Optimizer, scheduler: Scheduler, clip_norm: float | None) -> None:
        self.optimizer, self.scheduler, self.clip_norm = optimizer, scheduler, clip_norm
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # As configured: schedulers have not yet written to the groups.
        self._configured = [
            {
                key: group.get("initial_lr", value) if key == "lr" else value
                for key, value in group.items()
                if key != "params"
            }
            for group in optimizer.param_groups
        ]
        self._driven: list[str] = []
        self._driven_lr: float | None = None
        self.lr_before_resume: float | None = None  # set if a resume has changed the rate

    def scale_rates(self, scale: float) -> list[Any] | None:
        """Puts the rates of one update in force, and returns the scheduler's for `restore_rates`."""
        if self._driven_lr is None and scale == 1:
            return None
        scheduled = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            if self._driven_lr is not None:
                group["lr"] = self._driven_lr * (group["lr"] / self._configured[0]["lr"])
            group["lr"] = group["lr"] * scale
        return scheduled

    def restore_rates(self, scheduled: list[Any] | None) -> None:
        """Many schedulers compound on the numbers that they wrote last."""
        if scheduled:
            for group, lr in zip(self.optimizer.param_groups, scheduled, strict=True):
                group["lr"] = lr

    def drive(self, path: str) -> tuple[float, Callable[[float], None]]:
        """Hands a setting, such as "lr" or "betas.0", to a policy: its configured value, and a way to write it."""
        settings: dict[str, float] = {}
        for group in reversed(self._configured):
            for key, value in group.items():
                items = enumerate(value) if isinstance(value, tuple | list) else [("", value)]
                settings |= {f"{key}.{index}".rstrip("."): item for index, item in items if is_number(item)}
        if path not in settings:
            raise UsageError(
                f"there is no such setting. {suggest(f'optimizer.{path}', (f'optimizer.{key}' for key in settings))}"
            )
        key, _, index = path.partition(".")
        self._driven.append(key)

        def write(value: float) -> None:
            if key == "lr":
                self._driven_lr = value
                return
            for group in self.optimizer.param_groups:
                if key in group and index:
                    group[key] = (*group[key][: int(index)], value, *group[key][int(index) + 1 :])
                elif key in group:
                    group[key] = value

        return settings[path], write

    def state_dict(self) -> State:
        return {
            "optimizer": self.optimizer.state_dict(),
            "hyperparameters": {"configured": self._configured, "driven": self._driven},
            "scheduler": self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        for parameter, slots in self.optimizer.state.items():
            for name, value in slots.items():
                if is_sharded(parameter) and isinstance(value, Tensor) and value.shape == parameter.shape:
                    slots[name] = placed_like(value, parameter)
        self._reapply_changed_settings(**state["hyperparameters"])
        self.scheduler.load_state_dict(state["scheduler"])

    def _reapply_changed_settings(self, configured: list[State], driven: list[str]) -> None:
        """The optimizer has just loaded its old settings, and a resume may have changed them."""
        if (before := configured[0]["lr"]) != self._configured[0]["lr"]:
            self.lr_before_resume = before
        for group, now, then in zip(self.optimizer.param_groups, self._configured, configured, strict=True):
            for key, value in now.items():
                if key != "lr" and (value != then.get(key) or key in driven):
                    group[key] = value


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
