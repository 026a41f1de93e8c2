"""Freezes part of the model, for good or for the first epochs."""

import logging

from torch import Tensor, nn

from steadytrain.contracts import EpochStarted, Policy, RunStarted, StepStarted
from steadytrain.contracts.settings import Natural
from steadytrain.errors import UsageError
from steadytrain.state.modules import matching

log = logging.getLogger(__name__)


class Freeze(Policy):
    """Turns off the matched parameters' gradients, and puts the modules that have no others in eval mode."""

    def __init__(self, model: nn.Module, match: str | list[str], until_epoch: Natural | None = None) -> None:
        matched = matching(model, match, "match")
        if matched == set(model.parameters()):
            raise UsageError(f"'{match}' matches every parameter, which leaves nothing to train.")
        self._parameters = [weight for weight in matched if weight.is_floating_point() or weight.is_complex()]
        self._modules = _outermost(model, matched)
        self._match, self._until_epoch = match, until_epoch
        self._set(frozen=True)

    def run_started(self, event: RunStarted) -> None:
        self._follow(event.epoch)

    def epoch_started(self, event: EpochStarted) -> None:
        if event.epoch == self._until_epoch:
            log.info(
                "Thawing %s: %s parameters.",
                self._match,
                f"{sum(weight.numel() for weight in self._parameters):,}",
            )
        self._follow(event.epoch)

    def step_started(self, event: StepStarted) -> None:
        self._follow(event.epoch)

    def _follow(self, epoch: int) -> None:
        """Freezes or thaws by the epoch alone, at every step, since a rollback may go back past the thaw."""
        frozen = self._until_epoch is None or epoch < self._until_epoch
        if frozen or self._frozen:
            self._set(frozen)

    def _set(self, frozen: bool) -> None:
        self._frozen: bool = frozen
        for parameter in self._parameters:
            parameter.requires_grad = not frozen
        for module in self._modules:
            module.train(not frozen)


def _outermost(module: nn.Module, matched: set[Tensor]) -> list[nn.Module]:
    """Returns the largest modules whose parameters are all matched."""
    if (own := set(module.parameters())) and own <= matched:
        return [module]
    return [found for child in module.children() for found in _outermost(child, matched)]
