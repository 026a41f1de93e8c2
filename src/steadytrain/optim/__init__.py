"""Optimizers and learning-rate schedulers."""

from steadytrain.optim.muon import Muon
from steadytrain.optim.schedulers import Constant, Cosine, Linear, Noam, Plateau, Step, TorchScheduler
from steadytrain.optim.sgd import ASGD, NTASGD, SGD

__all__ = [
    "ASGD",
    "NTASGD",
    "SGD",
    "Constant",
    "Cosine",
    "Linear",
    "Muon",
    "Noam",
    "Plateau",
    "Step",
    "TorchScheduler",
]
