"""Policies observe a run and ask the engine to act."""

from steadytrain.policies.array_files import Arrays
from steadytrain.policies.ema import EMA
from steadytrain.policies.freeze import Freeze
from steadytrain.policies.layers import Layers
from steadytrain.policies.memory import Memory
from steadytrain.policies.profiler import Profiler
from steadytrain.policies.progress_bar import Progress
from steadytrain.policies.schedules import Constant, Exponential, Function, Plateau, Schedule, Switch
from steadytrain.policies.spike import Spike
from steadytrain.policies.stopping import EarlyStop, LossStop, TimeLimit

__all__ = [
    "EMA",
    "Arrays",
    "Constant",
    "EarlyStop",
    "Exponential",
    "Freeze",
    "Function",
    "Layers",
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
