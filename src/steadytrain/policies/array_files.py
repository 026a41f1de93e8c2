"""Saves the arrays that the task returns in validation, such as its predictions."""

from dataclasses import dataclass

from steadytrain.boundary.arrays import save_arrays
from steadytrain.contracts import EpochFinished, Policy, RunStarted
from steadytrain.contracts.settings import Count


@dataclass
class Arrays(Policy):
    """Writes the validation's arrays to arrays/valid/step_N.npz, every `every_epochs` epochs."""

    every_epochs: Count = 1

    wants_arrays = True
    watches = "val/loss"

    def run_started(self, event: RunStarted) -> None:
        self._folder = event.folder / "arrays" / "valid" if event.is_main else None

    def epoch_finished(self, event: EpochFinished) -> None:
        if self._folder and (event.epoch + 1) % self.every_epochs == 0:
            save_arrays(self._folder / f"step_{event.step:09d}.npz", event.arrays)
