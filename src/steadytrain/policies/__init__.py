"""Policies observe a run and ask the engine to act."""

from steadytrain.policies.arrays import Arrays
from steadytrain.policies.ema import EMA
from steadytrain.policies.memory import Memory
from steadytrain.policies.profiler import Profiler
from steadytrain.policies.progress import Progress
from steadytrain.policies.spike import Spike
from steadytrain.policies.stopping import EarlyStop, LossStop, TimeLimit
from steadytrain.policies.values import Constant, Exponential, Function, Plateau, Schedule, Switch

__all__ = [
    "EMA",
    "Arrays",
    "Constant",
    "EarlyStop",
    "Exponential",
    "Function",
    "LossStop",
    "Memory",
    "Plateau",
    "Profiler",
    "Progress",
    "Schedule",
    "Spike",
    "Switch",
    "TimeLimit",
]
