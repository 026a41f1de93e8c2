"""The fingerprint of the weights and buffers with which a caller's model comes to `fit`.

A script without a seed draws other weights at each start, and so does a notebook's cell that is run again. Both must
still resume. So the seed is compared, trainable weights only if torch's generator stands where it did, and any other
tensor only once a run is seen to have left it alone.
"""

import weakref

import torch
from torch import nn

from steadytrain.state.digests import Digester, digest
from steadytrain.state.fingerprint import OF_FIRST_VALUES, Fingerprint

_USED: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # modules that an earlier run has trained
_CHOSEN_SEEDS = range(2**32)  # a seed that torch picks for itself has 64 random bits


class FirstValues:
    """Digests a model's initial tensors. Make it before `fit` has drawn a random number or touched the model."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = nn.Module() if model is None else model
        self._frozen = [weight for weight in self._model.parameters() if not weight.requires_grad]
        self.constants, self.seeded = self._constants(), Fingerprint()
        if model is not None and _USED.isdisjoint(model.modules()) and _has_drawn_since_seeding():
            name, seed = f"{OF_FIRST_VALUES}the model's weights", torch.initial_seed()
            trainable = [weight for weight in model.parameters() if weight.requires_grad]
            self.seeded = {
                f"{name} (another torch.manual_seed)": repr(seed) if seed in _CHOSEN_SEEDS else "#random",
                f"{name} @{digest(torch.get_rng_state())}": f"#{digest(trainable)}",
            }

    def note_used(self) -> None:
        """Notes that the model's weights are no longer initial. Call it only once the run has accepted the model."""
        _USED.update(self._model.modules())

    def _constants(self) -> Fingerprint:
        tensors = {f"model.{name}": buffer for name, buffer in self._model.named_buffers()}
        digester, frozen = Digester(), {"the frozen weights": self._frozen} if self._frozen else {}
        return {OF_FIRST_VALUES + name: f"#{digester(value)}" for name, value in (frozen | tensors).items()}

    def unmoved(self) -> Fingerprint:
        """Returns the entries of the buffers and frozen weights that still have their initial values."""
        return {name: entry for name, entry in self._constants().items() if self.constants.get(name) == entry}


def _has_drawn_since_seeding() -> bool:
    """Returns whether torch has drawn since seeding. If not, the seed came after the model, and did not make it."""
    return not torch.Generator().manual_seed(torch.initial_seed()).get_state().equal(torch.get_rng_state())
