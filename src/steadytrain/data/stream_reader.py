"""Reads one pass of an `IterableDataset`, or one worker's part of it, from any row on."""

import copy
import logging
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice, repeat, takewhile
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset

from steadytrain.contracts import State
from steadytrain.data.row_keys import content_key
from steadytrain.data.streams import generator, note_place
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import derive_seed, generators_preserved, seed_host
from steadytrain.hardware.torch_private import acting_as_worker
from steadytrain.state.attributes import Attributes
from steadytrain.state.holders import size_of
from steadytrain.state.packing import copied

log = logging.getLogger(__name__)

_END = object()
_ROWS_BETWEEN_MARKS = 256
_ROWS_OF_A_SEED = 8
_ROWS_WORTH_A_WORD = 10_000  # reading more than these again is logged
_BLOCK_BYTES = 2**26  # large samples are shuffled among fewer


class Part(NamedTuple):
    """A worker's part of a stream, as `get_worker_info` describes it: worker `number` out of `of`."""

    number: int = 0
    of: int = 1


class Row(NamedTuple):
    """A sample with its place in the stream, and the mark from which a resume can find it again."""

    place: int  # in the stream's own order
    sample: Any
    mark: State


class Keeper:
    """Captures and restores the state of an `IterableDataset` between passes. `as_built` is its first state."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._attributes = self._watch()
        self.as_built = self.capture()

    def _watch(self) -> Attributes:
        return Attributes({"data.": self.dataset}, is_strict=False)

    def capture(self) -> State:
        """Returns a copy of the dataset's own `state_dict`, if it has one, and of its changed attributes."""
        own = None
        with suppress(AttributeError):  # it has no state_dict, or has a state only once it is read
            own = copy.deepcopy(self.dataset.state_dict())
        return {"dataset": own, "attributes": copied(self._attributes.state_dict())}

    def restore(self, saved: State) -> None:
        """Puts the dataset back into a state that `capture` returned."""
        self._attributes.load_state_dict(copied(saved.get("attributes", {})))
        self._load_own_state(saved)

    def adopt(self, saved: State) -> None:
        """Takes over the changes that another keeper has captured in a worker's copy."""
        self._load_own_state(saved)
        self._watch().load_state_dict(copied(saved["attributes"]))

    def _load_own_state(self, saved: State) -> None:
        if saved["dataset"] is None:
            return
        # Loading moves its files and cursors. What it notes in an attribute, such as a place to resume from, would
        # not be there in a run that had gone straight on.
        watched = self._watch()
        self.dataset.load_state_dict(copy.deepcopy(saved["dataset"]))
        if "attributes" in saved:
            watched.put_back_plain_values()


def set_epoch(dataset: Any, epoch: int) -> None:
    """Calls `set_epoch` on a dataset that has it, or on each member of a `ChainDataset`."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif isinstance(dataset, ChainDataset):
        for member in dataset.datasets:
            set_epoch(member, epoch)


@dataclass
class Reader:
    """Reads a pass of a stream. Each row's random numbers follow from its place, so a second reading is the same.

    Rows are read and shuffled in blocks. A mark, taken at the start of some blocks, has the place, the stream's own
    state there, and the keys of two rows, by which a resume sees whether that state has really led back. Marks are
    saved in checkpoints.
    """

    dataset: Any
    split: str
    seed: int = 0
    pass_index: int = 0
    salt: tuple[int, ...] = ()  # gives each worker other random numbers
    # If set, all rows draw the same random numbers, so that equal rows are augmented alike.
    same_noise: bool = False
    block: int = 1
    shuffles: bool = False
    seeks: bool = False  # the stream's own state has been found sound
    edits: dict[int, State] = field(default_factory=dict)  # dataset attributes to set before each such row
    read: int = 0  # rows so far

    def open(self, place: int = 0, state: State | None = None) -> None:
        """Starts iterating over the dataset. To start at a later `place`, give the `state` that was taken there."""
        seed_host(derive_seed(self.seed, self.pass_index))
        if state is not None and hasattr(self.dataset, "load_state_dict"):
            self.dataset.load_state_dict(copy.deepcopy(state))
        self._rows, self.read = iter(self.dataset), place
        if state is not None and not hasattr(self.dataset, "load_state_dict"):
            self._rows.load_state_dict(copy.deepcopy(state))
        for earlier in (at for at in self.edits if at < place):
            vars(self.dataset).update(self.edits[earlier])

    def close(self) -> None:
        """Drops the dataset's iterator, so that it releases what it has open."""
        self._rows = iter(())

    def own_state(self) -> State | None:
        """Returns a copy of the `state_dict` of the dataset or, as in torchdata, of its iterator; or None."""
        owner: Any = self.dataset if hasattr(self.dataset, "load_state_dict") else self._rows
        return copy.deepcopy(owner.state_dict()) if hasattr(owner, "state_dict") else None

    @property
    def _stride(self) -> int:
        """How many rows are read in one go, from one seed. Seeding for each would cost as much as a small sample."""
        return math.gcd(self.block, _ROWS_OF_A_SEED) if self.shuffles else 1

    def samples(self) -> Iterator[Any]:
        """Yields the remaining samples, in the stream's own order. `open` must come first."""
        stride = self._stride
        while samples := list(takewhile(lambda sample: sample is not _END, map(self._next, range(stride)))):
            yield from samples
            if len(samples) < stride:
                return

    def _next(self, place_in_stride: int) -> Any:
        place = self.read
        if place in self.edits:
            vars(self.dataset).update(self.edits[place])
        # A generator does its setting up for its first row. Workers must agree there, as on the order of the shards.
        if place_in_stride == 0 or place == 1:
            address = (place, *self.salt) if place and not self.same_noise else (0,)
            seed_host(derive_seed(self.seed, self.pass_index, *address))
        try:
            sample = next(self._rows, _END)
        except Exception as error:
            note_place(error, self.split, f"sample {place} of the pass")
            raise
        self.read += sample is not _END
        return sample

    def rows_after(self, taken: int, mark: State | None) -> Iterator[Row]:
        """Opens the stream, and returns the rows after the first `taken`, of which the last had this `mark`.

        It seeks to the mark's state if that leads to the right rows, and otherwise reads the pass again from its
        start.
        """
        if mark and mark["state"] is not None:
            keeper = Keeper(self.dataset)
            self.open(mark["row"], mark["state"])
            rows = self._rows_in_blocks(mark["state"])
            if (first := next(rows, None)) and mark["keys"] in (None, first.mark["keys"]):
                return islice(chain([first], rows), taken - mark["row"], None)
            keeper.restore(keeper.as_built)
        if taken > _ROWS_WORTH_A_WORD:
            log.info("Data: reading the stream's pass again, up to row %s.", f"{taken:,}")
        self.open()
        rows = self._rows_in_blocks(None)
        last = deque(islice(rows, taken), maxlen=1)
        if mark and mark["keys"] and not (last and last[0].mark["keys"] == mark["keys"]):
            self._meet_other_rows()
        return rows

    def _meet_other_rows(self) -> None:
        if not getattr(self.dataset, "is_live", False):
            raise UsageError(
                f"The {self.split} stream gives other rows than it did, so going on in mid-pass could repeat or lose some. "
                "Put its source or its code back, or start a new run with init_from=RUN.\n"
                f"To go on all the same, add this line to the class {type(self.dataset).__name__}: is_live = True"
            )
        log.warning(
            "The live %s stream gives other rows than it did, so this resume is not exact.", self.split
        )

    def _rows_in_blocks(self, state: State | None) -> Iterator[Row]:
        """Yields the remaining rows, block by block. `state` is the stream's own state at its present place."""
        samples, block, start = self.samples(), list[Any](), self.read
        mark: State = {"row": -_ROWS_BETWEEN_MARKS}
        while block := block or list(islice(samples, 1)):
            block += islice(samples, self._length(block[0]) - len(block))
            if start - mark["row"] >= _ROWS_BETWEEN_MARKS:
                mark = {"row": start, "state": state, "keys": [content_key(block[0]), content_key(block[-1])]}
            is_mark_due = self.read - mark["row"] >= _ROWS_BETWEEN_MARKS
            state = self.own_state() if self.seeks and is_mark_due else None
            if not self.shuffles:
                yield from map(Row, count(start), block, repeat(mark))
                block, start = [], start + len(block)
                continue
            # The next block fills as this one empties, so that a worker reads at an even pace.
            following, length = list[Any](), 1
            for at in (
                generator(self.seed, "order", self.pass_index, start, *self.salt)
                .permutation(len(block))
                .tolist()
            ):
                yield Row(start + at, block[at], mark)
                block[at] = None
                following += islice(samples, int(len(following) < length))
                length = self._length(following[0]) if len(following) == 1 else length
            block, start = following, start + len(block)

    def _length(self, first: Any) -> int:
        """Returns the length of the block that begins with this sample."""
        if not self.shuffles:
            return self.block
        return (
            max(1, min(self.block, _BLOCK_BYTES // size_of(first, _BLOCK_BYTES)) // self._stride)
            * self._stride
        )


@contextmanager
def closing_at_once() -> Iterator[None]:
    """Turns off the 5 s that Hugging Face waits on closing a shuffled Parquet stream, in case Python is exiting."""
    settings, name = (
        getattr(sys.modules.get("datasets.config"), "__dict__", {}),
        "SLEEP_TIME_ON_THREADS_SHUTDOWN",
    )
    seconds, settings[name] = settings.get(name), 0
    try:
        yield
    finally:
        settings[name] = seconds


@contextmanager
def trying(keeper: Keeper, split: str, part: Part | None = None) -> Iterator[Reader]:
    """Yields a reader for a trial of the first pass, as the worker `part`. It leaves no trace, even in the log."""
    found, silenced = keeper.capture(), logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with generators_preserved(), acting_as_worker(keeper.dataset, part, seed=0), closing_at_once():
            set_epoch(keeper.dataset, 0)
            with closing(Reader(keeper.dataset, split, derive_seed(split))) as reader:
                yield reader
    finally:
        keeper.restore(found)
        logging.disable(silenced)


def first_rows(
    keeper: Keeper,
    limit: int,
    form: Callable[[Any], Any],
    split: str,
    part: Part | None = None,
    same_noise: bool = False,
) -> Sequence[Any]:
    """Returns `form(sample)` for the first `limit` samples of a stream, and leaves the stream as it was."""
    with trying(keeper, split, part) as reader:
        reader.same_noise = same_noise
        reader.open()
        return list(map(form, islice(reader.samples(), limit)))
