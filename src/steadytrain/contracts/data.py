"""The contract for data. `Data` reads a source, and makes for each split a `BatchStream` that yields `Batch`es."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from steadytrain.contracts.common import State
from steadytrain.contracts.media import Image


class Shard(NamedTuple):
    """Says which part of every batch this process takes: part `rank` of so many `processes`."""

    rank: int = 0
    processes: int = 1


@dataclass(slots=True)
class Batch:
    """This process's part of a batch, and what the engine must know about it."""

    data: Any  # what the task's `step` receives
    samples: Sequence[int]  # the samples' indices, by which an incident names them
    last: bool = False  # ends a pass over the data
    fresh: bool = False  # does not continue the batch before, so `Task.reset` is called first
    lr_scale: float = 1.0  # multiplies the step's learning rate
    filler: bool = False  # stands in where this process has no sample; it counts for nothing
    short: bool = False  # has fewer samples than usual, though it may not be the last


class Baseline(NamedTuple):
    """The scores of a trivial model, which show how much a run has learnt."""

    name: str  # such as "the commonest class"
    scores: dict[str, float]  # by the name of the task's metric, such as accuracy


class Tokenizer(Protocol):
    """What a language or translation task asks of the `tokenizer` among the data's facts."""

    eos: int  # the id that ends every line

    def __len__(self) -> int: ...

    def encode(self, text: str) -> tuple[list[int], int]:
        """Returns a text's ids, and how many of its tokens the vocabulary lacks."""

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text that the ids stand for."""


class BatchStream(ABC):
    """An endless iterator over a split's batches, pass after pass. Each pass ends with a batch marked `last`.

    The state is the position of the next batch. A resume is exact only if loading a state brings back the very
    batches that followed it.
    """

    @abstractmethod
    def __next__(self) -> Batch: ...

    @abstractmethod
    def state_dict(self) -> State: ...

    @abstractmethod
    def load_state_dict(self, state: State) -> None: ...

    def position(self) -> State:
        """Returns a state that further batches do not change. It is called at every step, so it must be quick."""
        return copy.deepcopy(self.state_dict())

    def length(self, pass_index: int) -> int | None:
        """Returns the number of batches in that pass (the first is 0), or None if it is not known beforehand."""
        return None

    def close(self) -> None:
        """Ends the stream's worker processes, if it has any."""

    def one_pass(self) -> Iterator[Batch]:
        """Yields the batches from the present position to the end of the pass."""
        while True:
            batch = next(self)
            yield batch
            if batch.last:
                return


class Data(ABC):
    """A source of samples, divided into splits. A subclass must define `stream`; the other methods are optional.

    The constructor only stores settings. A run then calls `prepare` to read the source, while the tools that use a
    saved run, such as `predict`, call `restore`.
    """

    domain: str | None = None  # data, task and model must agree on it, where they state one
    splits: Sequence[str] = ("train", "valid")  # also "test", and "valid_NAME" for a further validation set
    plain_samples_are = "samples"  # the word that `check` uses for what `plain_samples` yields
    reads_subfolders = (
        True  # if so, `run_dir` may not lie inside the data's folder, where it would be read as data
    )

    def prepare(self, vocabulary_from: Path | None = None) -> None:
        """Reads the source. Given a folder that `save` wrote, it uses the vocabulary there instead of making one."""

    @abstractmethod
    def stream(self, split: str, seed: int, shard: Shard) -> BatchStream:
        """Returns a new stream of this process's part of a split. The same arguments must give the same batches."""

    def facts(self) -> dict[str, Any]:
        """Returns values, such as `vocab_size`, to pass to each model or task whose constructor names them."""
        return {}

    def usual_epochs(self) -> int:
        """Returns the number of epochs for `trainer.max_epochs=auto`."""
        return 10

    def baseline(self, split: str) -> Baseline | None:
        """Returns a trivial model's scores on a held-out split, if there are any, to print beside the run's."""
        return None

    def plain_samples(self, split: str) -> Iterable[tuple[Any, Any]] | None:
        """Returns each sample's index or name and its content, without augmentation or padding.

        `check` compares these to find samples that splits share. With None, it compares what the batches hold.
        """
        return None

    def show(self, split: str, samples: Sequence[int]) -> list[dict[str, str | Image]]:
        """Returns the inputs of these samples by name, for the report to show beside a classifier's mistakes."""
        return []

    def datasets(self) -> dict[str, Any]:
        """Returns the user's map-style datasets, by split. What training changes in their attributes is saved."""
        return {}

    def checksums(self) -> dict[str, str]:
        """Returns checksums of the source, by name. A run resumes only while they stay the same."""
        return {}

    def save(self, folder: Path) -> None:
        """Writes to a folder of the run what `restore` needs to work without the source, such as a vocabulary."""

    def restore(self, folder: Path) -> None:
        """Reads what `save` wrote. The tools call this instead of `prepare`, and `facts` must work afterwards."""
        self.prepare(folder)

    def is_restored(self, split: str) -> bool:
        """Returns whether the split can be streamed from what `restore` has read. If not, the tools call `prepare`."""
        return True
