"""What the engine asks of data."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from steadytrain.contracts.common import State


class Shard(NamedTuple):
    """Which part of every batch this process takes."""

    rank: int = 0
    processes: int = 1


@dataclass(slots=True)
class Batch:
    """One batch, and what the engine must know about it."""

    data: Any  # what the task's `step` receives
    samples: Sequence[int]  # the indices that an incident reports
    last: bool = False  # ends a pass over the data
    fresh: bool = False  # does not continue the batch before, so carried state is reset
    lr_scale: float = 1.0
    filler: bool = False  # stands in where this process has no sample; it counts for nothing
    short: bool = False  # has fewer samples than usual, though it may not be the last


class Baseline(NamedTuple):
    """What a trivial model scores, to show how much a run has learnt."""

    name: str  # such as "the commonest class"
    scores: dict[str, float]  # by the name of the task's metric, such as accuracy


class BatchStream(ABC):
    """Batches without end, pass after pass. Its state is the position of the next one."""

    @abstractmethod
    def __next__(self) -> Batch: ...

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    def position(self) -> State:
        """Returns a state that further batches leave as it is. This is asked at every step, so it must be quick."""
        return copy.deepcopy(self.state_dict())

    def length(self, pass_index: int) -> int | None:
        """The number of batches in a pass, if it is known."""
        return None

    def close(self) -> None:
        """Ends worker processes."""

    def one_pass(self) -> Iterator[Batch]:
        while True:
            batch = next(self)
            yield batch
            if batch.last:
                return


class Data(ABC):
    """Constructors only store settings; `prepare` reads the source."""

    domain: str | None = None  # data, task and model must agree on it, where they state one
    splits: Sequence[str] = ("train", "valid")  # also "test", and "valid_NAME" for a further validation set
    plain_samples_are = "samples"  # what `check` calls them
    reads_subfolders = True  # of a folder that its settings name. If so, a run may not lie in one.

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        """Reads the source, with the vocabulary that `save` wrote to a folder if one is given."""

    @abstractmethod
    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream: ...

    def facts(self) -> dict[str, Any]:
        """Values, such as `vocab_size`, for models and tasks whose constructors name them."""
        return {}

    def usual_epochs(self) -> int:
        """Returns the length of a run with `trainer.max_epochs=auto`."""
        return 10

    def baseline(self, split: str) -> Baseline | None:
        """Returns what to print beside the run's score on a held-out split."""
        return None

    def plain_samples(self, split: str) -> Iterable[tuple[Any, Any]] | None:
        """Each one's index or name, and content, without augmentation or padding, for `check`. None leaves it to the batches."""
        return None

    def datasets(self) -> dict[str, Any]:
        """Returns the user's map-style datasets, by split. What training changes in their attributes is saved."""
        return {}

    def checksums(self) -> dict[str, str]:
        """A run resumes only while these stay the same."""
        return {}

    def save(self, folder: Path) -> None:
        """Writes into the run what the tools need in order to work without the source."""

    def restore(self, folder: Path) -> None:
        """The tools call this instead of `prepare`. Afterwards `facts` must work."""
        self.prepare(folder)

    def is_restored(self, split: str) -> bool:
        """Whether `restore` was enough to stream this split."""
        return True
