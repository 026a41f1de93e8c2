"""The contract for training methods. An `Update` decides which losses and optimizers a step's batches go to."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from steadytrain.contracts.common import State
from steadytrain.contracts.media import Values
from steadytrain.contracts.tasks import Mean, Output

MAIN = "main"  # the name of `optimizer`, beside those in `optimizers`

Loss = Callable[[Any, Any], Output | Mean | Tensor]  # takes the model and a batch, as `Task.step` does


class StepResult(NamedTuple):
    """The result of one forward and backward pass, over a step's batches and all processes."""

    loss: float  # the mean, as it is reported
    objective: float  # the mean that was differentiated
    grad_norm: float  # before clipping
    sums: dict[str, float]  # count, examples, loss, parts/*, and the task's metrics
    outputs: list[Output]  # this process's, one for each batch, with every value as a sum
    optimizers: Sequence[str]  # whose parameters got the gradients
    overflow: bool  # the fp16 scaler's ordinary overflow

    @property
    def is_finite(self) -> bool:
        """Whether both the loss and the gradient norm are finite."""
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def parts(self) -> dict[str, float]:
        """The mean of each named term of the objective."""
        return {
            name[6:]: value / (self.sums.get(f"count/{name}", self.sums["count"]) or 1)
            for name, value in self.sums.items()
            if name[:6] == "parts/"
        }


class Step(Protocol):
    """One step, as an `Update` sees it. It takes care of accumulation, precision and the other processes."""

    task: Any
    model: Any
    number: int  # the first is 1
    optimizers: Sequence[str]  # "main", then the names in `optimizers`

    def gradients(self, loss: Loss | None = None, of: str | Sequence[str] = MAIN) -> StepResult:
        """Sets `.grad` of these optimizers' parameters to the gradient of the mean loss; by default, the task's."""

    def apply(self, of: str | Sequence[str] = MAIN, closure: Callable[[], StepResult] | None = None) -> bool:
        """Clips, and steps these optimizers. Returns False if the update was dropped, as a non-finite one is."""

    def parameters(self, of: str | Sequence[str] = MAIN) -> list[Tensor]:
        """Returns the parameters of these optimizers that are not frozen."""


class Update:
    """A training method, called once a step. This base class trains every optimizer on the task's loss."""

    def __call__(self, step: Step) -> Values | None:
        """Takes the step. Any scalars and media that it returns are logged as update/NAME_step."""
        step.gradients(of=step.optimizers)
        step.apply(step.optimizers)
        return None

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass
