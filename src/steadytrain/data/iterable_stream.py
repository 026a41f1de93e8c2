"""Batches from an `IterableDataset`: each row once a pass, however many workers and processes share it."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from steadytrain.contracts import Batch, BatchStream, Shard, State
from steadytrain.data.stream_habits import Habits, has_sound_state
from steadytrain.data.stream_reader import Keeper, Part, Reader, closing_at_once, set_epoch
from steadytrain.data.stream_shares import Batching, Piece, Share, in_workers
from steadytrain.data.streams import share
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import generators_preserved, seed_host
from steadytrain.hardware.torch_private import stop_workers
from steadytrain.runs import migrate
from steadytrain.state.holders import ATOMS


@dataclass(frozen=True)
class _Pass:
    """The position within a pass that has begun. The fields are part of the disk format."""

    start: State  # the stream as the pass found it
    rows: tuple[int, ...]  # taken from each part
    divided: bool  # each process has rows of its own; or else each reads all, and keeps its share of a batch
    marks: dict[int, State]  # the latest mark (see `Reader`) of each of this process's parts
    turn: int = 0  # the part that gives the next batch, if it has one
    read: int = 0  # rows that the training process has read itself, which is more than it has taken
    # Attributes that policies have set on the dataset, each with the value of `read` at the time.
    edits: tuple[tuple[int, State], ...] = ()


class IterableStream(BatchStream):
    """Batches of an `IterableDataset`, from each of its parts in turn. A part is what one worker reads.

    One batch is fetched ahead, to know which is the last. In training, a process that has run out gives fillers until
    all have, so all must ask for each batch together. In evaluation each ends in its own time.
    """

    def __init__(
        self, keeper: Keeper, habits: Habits, batching: Batching, shard: Shard, processes: Processes
    ) -> None:
        self._keeper, self._dataset, self._habits = keeper, keeper.dataset, habits
        self._batching, self._shard, self._processes = batching, shard, processes
        self._pass_index = 0
        self._pass: _Pass | None = None
        self._seeks: bool | None = None  # whether the dataset's state_dict is sound; None until tested
        self._pieces: Iterator[Any] | None = None
        self._reader: Reader | None = None  # if it runs in this process
        self._ahead: Piece | None = None
        self._left_by_worker: State | None = None
        self._plain = self._plain_attributes()

    def __next__(self) -> Batch:
        with self._processes.failing_together() if self._keeps_in_step else nullcontext():
            self._note_edits()
            try:
                with generators_preserved():
                    if self._pieces is None:
                        self._open()
                    piece, self._ahead = self._ahead, self._fetch()
            finally:
                self._plain = self._plain_attributes()
        is_anywhere, goes_on = self._advance(piece)
        if not is_anywhere and (self._batching.split == "train" or self._habits.some_row is None):
            raise UsageError(
                f"Too little data: the IterableDataset gave no batch in pass {self._pass_index}."
            )
        if not goes_on:
            if self._left_by_worker:
                self._keeper.adopt(self._left_by_worker)
            self._stop()
            self._pass_index, self._pass = self._pass_index + 1, None
        batch = piece.batch if piece else self._filler()
        batch.last = not goes_on
        return batch

    @property
    def _keeps_in_step(self) -> bool:
        """Whether the processes must agree, at each batch, on whether the pass goes on."""
        return self._batching.split == "train" and (self._pass.divided if self._pass else self._layout()[1])

    def _advance(self, piece: Piece | None) -> tuple[bool, bool]:
        """Notes the piece as taken. Returns whether any process has one, and whether any has more."""
        now = self._pass
        assert now is not None
        rows, marks, turn = list(now.rows), now.marks, now.turn
        if piece:
            rows[piece.part], marks, turn = piece.taken, marks | {piece.part: piece.mark}, piece.part + 1
        has_one, has_more = piece is not None, self._ahead is not None
        if self._keeps_in_step:
            # Each process learns how far all parts are, so that another number of processes can take them over.
            own = [float(taken * self._is_own(part)) for part, taken in enumerate(rows)]
            totals = self._processes.sum([has_one, has_more, *([] if self._habits.by_process else own)])
            has_one, has_more, rows = bool(totals[0]), bool(totals[1]), list(map(int, totals[2:])) or rows
        read = self._reader.read if self._reader else 0
        self._pass = _Pass(now.start, tuple(rows), now.divided, marks, turn, read, now.edits)
        return has_one, has_more

    def _filler(self) -> Batch:
        with generators_preserved():
            seed_host(self._batching.seed)
            return Batch(self._batching.collate([self._habits.some_row]), [0], filler=True, short=True)

    # Opening a pass

    def _layout(self) -> tuple[tuple[int, ...], bool]:
        """Returns a new pass's `rows` and `divided`."""
        habits, parts = self._habits, max(1, self._batching.workers) if self._habits.by_worker else 1
        if habits.fills_processes and not habits.by_process:
            return (0,) * parts * self._processes.count, True
        return (0,) * parts, habits.by_process

    def _is_own(self, part: int) -> bool:
        is_dealt_out = self._pass is not None and self._pass.divided and not self._habits.by_process
        return not is_dealt_out or part % self._shard.processes == self._shard.rank

    @cached_property
    def _has_sound_state(self) -> bool:
        parts = len(self._layout()[0])
        is_told = (parts > 1 or self._batching.workers) and not self._habits.is_cut_by_position
        return self._batching.split == "train" and has_sound_state(
            self._keeper, Part(0, parts) if is_told else None
        )

    def _open(self) -> None:
        if self._pass:
            self._keeper.restore(self._pass.start)
        self._seeks = self._has_sound_state if self._seeks is None else self._seeks
        if self._pass:
            self._begin(self._pass)
            return
        self._begin(_Pass(self._keeper.capture(), *self._layout(), marks={}))
        if self._ahead is None and self._pass_index:  # a stateful dataset stays at its end until it is reset
            self._stop()
            self._keeper.restore(self._keeper.as_built)
            self._begin(_Pass(self._keeper.as_built, *self._layout(), marks={}))

    def _begin(self, now: _Pass) -> None:
        self._pass, parts = now, len(now.rows)
        if now.divided and self._shard != self._processes.shard:
            raise ValueError("Each process has rows of its own, so its batches cannot be shared out further.")
        set_epoch(self._dataset, self._pass_index if self._habits.takes_epoch else 0)
        in_turn = [part % parts for part in range(now.turn, now.turn + parts)]
        shares = [self._share(now, Part(part, parts)) for part in in_turn if self._is_own(part)]
        if not shares:
            self._pieces = iter(())
        elif parts > 1 or self._batching.workers:
            self._pieces = in_workers(shares, tells_of_workers=not self._habits.is_cut_by_position)
        else:
            self._pieces, self._reader = iter(shares[0]), shares[0].reader
            for place, values in now.edits:
                self._reader.edits[place] = self._reader.edits.get(place, {}) | values
        self._ahead = self._fetch()
        self._apply_edits()

    def _share(self, now: _Pass, part: Part) -> Share:
        batching, shard = self._batching, self._shard
        rank, processes = shard if self._habits.by_process else Shard()
        numbering = Shard(part.number * processes + rank, part.of * processes)
        reader = Reader(
            self._dataset,
            batching.split,
            batching.seed,
            self._pass_index,
            salt=(numbering.rank,) if numbering.rank else (),
            block=batching.shuffle_buffer or batching.size,
            shuffles=bool(batching.shuffle_buffer),
            seeks=bool(self._seeks),
        )
        mark = now.marks.get(part.number)
        mark = mark if self._seeks or not mark else mark | {"state": None}
        size = len(share(range(batching.size), shard)[0]) if now.divided else batching.size
        kept = Shard() if now.divided else shard
        return Share(reader, part, now.rows[part.number], mark, batching, size, kept, numbering)

    def _fetch(self) -> Piece | None:
        assert self._pieces is not None
        item = next(self._pieces, None)
        if isinstance(item, dict):
            self._left_by_worker, item = item, None
        return item

    # Edits: attributes that policies set on the dataset in mid-pass. A resume must apply each at the same row.

    def _plain_attributes(self) -> State:
        return {name: value for name, value in vars(self._dataset).items() if type(value) in ATOMS}

    def _note_edits(self) -> None:
        before, self._plain = self._plain, self._plain_attributes()
        if self._pass and before != self._plain:
            values = {name: value for name, value in self._plain.items() if before.get(name, ...) != value}
            self._pass = replace(self._pass, edits=(*self._pass.edits, (self._pass.read, values)))

    def _apply_edits(self) -> None:
        for _, values in self._pass.edits if self._pass else ():
            vars(self._dataset).update(values)
        self._plain = self._plain_attributes()

    # State

    @property
    def _cut_among(self) -> int:
        """The number of processes among which the stream cuts itself."""
        return self._processes.count if self._habits.by_process else 1

    def state_dict(self) -> State:
        self._note_edits()
        state = {"pass": self._pass_index, "seeks": self._seeks, "cut_among": self._cut_among}
        return state | (vars(self._pass) if self._pass else {"start": self._keeper.capture()})

    def position(self) -> State:
        return self.state_dict()

    def load_state_dict(self, state: State) -> None:
        with closing_at_once():
            self._stop()
        state = migrate.upgraded_stream(state, self._batching.size, self._keeper.as_built, self._cut_among)
        self._pass_index, self._seeks, self._pass = state["pass"], state["seeks"], None
        is_anothers = state["cut_among"] != self._cut_among
        if "rows" in state:
            if is_anothers:
                raise UsageError(
                    f"The stream cuts itself by process, and was saved in mid-pass by {state['cut_among']}. Another number "
                    "would repeat or lose rows. Resume with that many, and change it once an epoch has ended."
                )
            self._pass = _Pass(**{name: state[name] for name in _Pass.__dataclass_fields__ if name in state})
        self._keeper.restore(self._keeper.as_built if is_anothers else state["start"])
        self._apply_edits()

    def _stop(self) -> None:
        if self._pieces is not None:
            stop_workers(self._pieces)
        self._pieces = self._reader = self._ahead = self._left_by_worker = None

    def close(self) -> None:
        """Ends the workers, and leaves the dataset as it was built, so that another stream can read it."""
        self._stop()
        self._keeper.restore(self._keeper.as_built)
        self._plain = self._plain_attributes()
