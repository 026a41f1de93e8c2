"""The training loop. It knows nothing of text, Hydra, or any particular model."""

from steadytrain.engine.groups import ParameterGroups
from steadytrain.engine.optimizers import ScheduledOptimizer
from steadytrain.engine.parallel import FullySharded, Parallel
from steadytrain.engine.requests import Outcome
from steadytrain.engine.trainer import Trainer

__all__ = ["FullySharded", "Outcome", "Parallel", "ParameterGroups", "ScheduledOptimizer", "Trainer"]
