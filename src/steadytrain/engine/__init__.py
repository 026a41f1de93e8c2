"""The training loop. It knows nothing of text, Hydra, or any particular model."""

from steadytrain.engine.parallel import FullySharded, Parallel
from steadytrain.engine.requests import Outcome
from steadytrain.engine.trainer import Trainer

__all__ = ["FullySharded", "Outcome", "Parallel", "Trainer"]
