"""The run folder: its status, its checkpoints, and which of them is best."""

from steadytrain.runs.checkpoints import Checkpoints
from steadytrain.runs.folder import RunFolder
from steadytrain.runs.watching import new_checkpoints

__all__ = ["Checkpoints", "RunFolder", "new_checkpoints"]
