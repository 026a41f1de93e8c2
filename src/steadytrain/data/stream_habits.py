"""Finds out how an `IterableDataset` shards, shuffles and resumes by itself, by reading its first rows."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice
from typing import Any

from torch.utils.data import ChainDataset, IterableDataset

from steadytrain.data.row_keys import content_key
from steadytrain.data.stream_reader import Keeper, Part, first_rows, trying
from steadytrain.data.streams import time_limit
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.state.snapshot import Snapshot, is_within

log = logging.getLogger(__name__)

_FEW, _COMPARED = 8, 128  # rows
_AUDITED_ROWS, _AUDIT_SECONDS = 4096, 0.3
_ROWS_BETWEEN_STATES = 61  # a prime, so that few states are taken where a shard or a buffer ends


@dataclass(frozen=True)
class Habits:
    """How a stream shares out its rows."""

    by_worker: bool = False  # it gives each worker other rows
    by_process: bool = False  # it gives each process other rows
    fills_processes: bool = False  # if each process acts as some of the workers, none goes without
    is_cut_by_position: bool = False  # it must not be told of workers, since that would move the cut
    takes_epoch: bool = True  # `set_epoch` changes only the order of its rows
    some_row: Any = None  # from which a process that has run out makes its filler batches


def find_habits(
    keeper: Keeper, split: str, workers: int, processes: Processes, may_refuse: bool, splits: Iterable[Any]
) -> Habits:
    """Returns how a stream shares out its rows. Every process must call this, since they compare their rows.

    `splits` are all of the run's datasets. With `may_refuse`, a training stream that is not repeatable is an error.
    """
    # Hugging Face's `take` and `skip` cut a stream by position. Each worker would make that cut in its own shards, and
    # after a shuffle, each epoch in its own order; so held-out rows would come to be trained on.
    stages = _stages(keeper.dataset)
    cuts = [path for path, name in stages.items() if name.startswith(("Take", "Skip"))]
    is_cut = bool(cuts) and any(
        name.startswith("Skip") for other in splits for name in _stages(other).values()
    )
    takes_epoch = not (
        is_cut and any("Shuffled" in name and is_within(path, cuts) for path, name in stages.items())
    )
    keys = partial(_first_keys, keeper, split)
    usual, is_shared = Part() if workers and not is_cut else None, processes.count > 1
    with processes.failing_together():
        if may_refuse and split == "train" and not getattr(keeper.dataset, "is_live", False):
            _check_repeatable(keeper.dataset, keys(_FEW, usual), keys(_FEW, usual))
        has_several_readers = workers > 1 or is_shared
        tried = _members(keeper.dataset) if has_several_readers else []
        members = [partial(_first_keys, Keeper(member), split) for member in tried]
        by_worker = has_several_readers and not is_cut and all(map(_is_cut_by_worker, members))
        own = [member(_COMPARED, Part() if by_worker else usual) for member in members] if is_shared else []
    if workers > 1 and not by_worker and split == "train":
        log.info(
            "Data: one worker reads the stream, since %s.",
            "take or skip has cut it" if is_cut else "it does not share its rows out by get_worker_info()",
        )
    if not is_shared:
        return Habits(by_worker, is_cut_by_position=is_cut, takes_epoch=takes_epoch)
    by_process = _is_cut_by_process(processes.gather(own), split)
    has_rows = False
    with suppress(Exception):  # the stream may reject more workers than data.num_workers
        has_rows = by_worker and bool(keys(1, Part(processes.rank, processes.count * max(1, workers))))
    with processes.failing_together():
        rows = first_rows(keeper, 1, lambda row: row, split, Part() if by_worker else usual)
    if processes.any(not rows) and by_process:
        rows = next(filter(None, [rows, *processes.gather(rows)]), [])
    return Habits(
        by_worker, by_process, not processes.any(not has_rows), is_cut, takes_epoch, next(iter(rows), None)
    )


def _stages(dataset: Any) -> dict[str, str]:
    """Returns the classes of the stages of a Hugging Face stream, by their paths. Another dataset has none."""
    holders = Snapshot({"data.": dataset}).holders.items() if isinstance(dataset, IterableDataset) else ()
    names = {path: type(holder.thing).__name__ for path, holder in holders}
    return {path: name for path, name in names.items() if name.endswith("ExamplesIterable")}


def _check_repeatable(dataset: Any, first: Sequence[int], second: Sequence[int]) -> None:
    # NumPy seeds a generator that was given no seed with 128 bits from the system, and so differently in each process.
    held = (generator.thing for generator in Snapshot({"data.": dataset}).generators())
    entropies = (
        getattr(generator.bit_generator.seed_seq, "entropy", 0)
        for generator in held
        if hasattr(generator, "bit_generator")
    )
    if first != second or any(isinstance(entropy, int) and entropy >= 2**96 for entropy in entropies):
        raise UsageError(
            "data.train gives other rows each time that it is read from its start, so the run could not resume exactly. "
            "Open its files in __iter__, and draw from a global generator, such as `random`, or from one with a seed, as in shuffle(seed=0).\n"
            f"If its source cannot be read again, add this line to the class {type(dataset).__name__}: is_live = True"
        )


def _members(dataset: Any) -> list[Any]:
    """Returns the streams in a chain, whose habits may differ (of many, one of each class); or the stream itself."""
    if not isinstance(dataset, ChainDataset):
        return [dataset]
    found = [member for part in dataset.datasets for member in _members(part)]
    return found if len(found) <= _FEW else list({type(member): member for member in found}.values())


def _first_keys(keeper: Keeper, split: str, limit: int, part: Part | None) -> Sequence[int]:
    return first_rows(keeper, limit, content_key, split, part, same_noise=True)


def _is_cut_by_worker(keys: Callable[[int, Part], Sequence[int]]) -> bool:
    """Returns whether two workers get different rows. In doubt it says no, since a lone worker loses only time."""
    with suppress(Exception):  # the real reading will report the error
        if keys(_FEW, Part(0, 2)) != keys(_FEW, Part(1, 2)):
            first, second = (keys(_COMPARED, Part(number, 2)) for number in (0, 1))
            return _in_common(first, second) <= 0.02 * min(len(first), len(second))
    return False


def _is_cut_by_process(everyone: Sequence[Sequence[Sequence[int]]], split: str) -> bool:
    """Returns whether the processes get different rows. `everyone` has each process's first keys of each member."""
    if all(theirs == everyone[0] for theirs in everyone):
        return False
    for readings in zip(*everyone, strict=False):
        for first, second in combinations(readings, 2):
            if (first and first == second) or _in_common(first, second) > max(
                2, 0.2 * min(len(first), len(second))
            ):
                raise UsageError(
                    f"The {split} stream differs from process to process, but gives them some of the same rows, which would "
                    "come several times a pass. Either cut all of it by rank, or none of it; and shuffle it with the same "
                    "seed in every process."
                )
    return True


def _in_common(keys: Sequence[int], others: Sequence[int]) -> int:
    """Counts the keys that occur once in both readings. A repeated row, such as a blank line, shows no overlap."""
    once, once_there = (
        {key for key, count in Counter(reading).items() if count == 1} for reading in (keys, others)
    )
    return len(once & once_there)


def has_sound_state(keeper: Keeper, part: Part | None) -> bool:
    """Returns whether the stream's own `state_dict`, taken at several places, leads to the rows that followed."""
    keys, states, has_time = list[int](), {}, time_limit(_AUDIT_SECONDS)
    with suppress(Exception):
        with trying(keeper, "train", part) as reader:
            reader.open()
            for sample in reader.samples():
                keys.append(content_key(sample))
                if len(keys) % _ROWS_BETWEEN_STATES == 5:
                    if (state := reader.own_state()) is None:
                        return False
                    states[len(keys)] = state
                if len(keys) == _AUDITED_ROWS or (len(keys) >= 64 and not has_time()):
                    limit = len(keys)
                    break
            else:
                limit = len(keys) + 1  # it must also end where it did
        places = list(states)
        for place in dict.fromkeys(places[int(share * len(places))] for share in (0, 0.1, 0.5, 0.9)):
            with trying(keeper, "train", part) as reader:
                reader.open(place, states[place])
                if list(map(content_key, islice(reader.samples(), limit - place))) != keys[place:]:
                    break
        else:
            return True
    if states:
        log.info(
            "Data: the stream's state_dict does not lead back to the same rows, so a resume reads its pass again."
        )
    return False
