"""What becomes of a step in which someone has objected."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Action = Literal["accept", "record", "skip", "stop", "rollback", "diverge"]


class Verdict(NamedTuple):
    """What the loop is to do about a step, and why."""

    action: Action
    reason: str = ""

    @property
    def drops_update(self) -> bool:
        return self.action not in ("accept", "record")

    @property
    def abandons_step(self) -> bool:
        return self.action in ("rollback", "diverge")


ACCEPT = Verdict("accept")


@dataclass
class Rollbacks:
    """What a rollback must not rewind. Checkpoints and incidents hold these fields as `ledger`."""

    rollbacks: list[list[int]] = field(default_factory=list)  # the first and last skipped step of each
    lr_factors: list[float] = field(default_factory=list)  # each in force from its rollback's first step

    def skips(self, step: int) -> bool:
        return bool(self.rollbacks) and any(first <= step <= last for first, last in self.rollbacks)

    def lr_scale(self, step: int) -> float:
        if not self.rollbacks:
            return 1.0
        cuts = zip(self.rollbacks, self.lr_factors, strict=True)
        return math.prod(factor for (first, _), factor in cuts if step >= first)
