"""The verdict on a step to which a policy has objected, and the record of past rollbacks."""

import math
from dataclasses import dataclass, field
from typing import Literal

Action = Literal["accept", "record", "skip", "stop", "rollback", "diverge"]


@dataclass
class Verdict:
    """What the loop is to do about a step, and why."""

    action: Action
    reason: str = ""

    def __post_init__(self) -> None:
        self.drops_update = self.action not in ("accept", "record")
        self.abandons_step = self.action in ("rollback", "diverge")


ACCEPT = Verdict("accept")


@dataclass
class Rollbacks:
    """The rollbacks so far, which a rollback must not undo. Checkpoints and incidents hold them as `ledger`."""

    rollbacks: list[list[int]] = field(default_factory=list)  # the first and last skipped step of each
    lr_factors: list[float] = field(default_factory=list)  # each in force from its rollback's first step

    def skips(self, step: int) -> bool:
        """Returns whether a rollback has ruled that this step is skipped."""
        return bool(self.rollbacks) and any(first <= step <= last for first, last in self.rollbacks)

    def lr_scale(self, step: int) -> float:
        """Returns the factor by which rollbacks have cut the learning rate at this step."""
        if not self.rollbacks:
            return 1.0
        cuts = zip(self.rollbacks, self.lr_factors, strict=True)
        return math.prod(factor for (first, _), factor in cuts if step >= first)
