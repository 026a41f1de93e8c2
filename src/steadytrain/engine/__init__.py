"""The training loop. It knows nothing of text, Hydra, or any particular model."""

from steadytrain.engine.config import TrainerConfig
from steadytrain.engine.groups import ParameterGroups
from steadytrain.engine.optimizers import ScheduledOptimizer
from steadytrain.engine.requests import Outcome
from steadytrain.engine.trainer import Trainer
from steadytrain.hardware.parallel import FullySharded, Parallel

__all__ = [
    "FullySharded",
    "Outcome",
    "Parallel",
    "ParameterGroups",
    "ScheduledOptimizer",
    "Trainer",
    "TrainerConfig",
]
