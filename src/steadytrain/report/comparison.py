"""Groups any runs and sweeps into settings with their repeats, and ranks the settings that can be compared."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from steadytrain.cli.gathering import Gathered
from steadytrain.ranking.comparable import outdated, with_outdated_unscored
from steadytrain.ranking.leaderboard import Leaderboard, label_of, unnamed
from steadytrain.ranking.results import Result
from steadytrain.runs.folder import REPEAT_KEYS
from steadytrain.runs.settings import EARLIER, can_matter, in_words, spelt

VERSION = "version"  # listed like a setting: it tells apart runs of one config that had other code or data
_CLASS = "._target_"
# Runs that differ in one of these are scored on different things.
_WHAT_IS_SCORED = ("task._target_", "data._target_", "data.target", "data.level", "data.vocab_size")

_Item = TypeVar("_Item")


class Comparison:
    """The runs that a command was given, as `boards`: one ranking for each kind of data and each metric.

    The settings of a single sweep are its overrides. Otherwise they are the keys in which the configs differ.
    """

    def __init__(self, gathered: Gathered) -> None:
        self.notes: list[str] = []  # what a reader must know about the grouping
        self.is_one_sweep = len(gathered.sweeps) == 1 and not gathered.runs
        self.results = [
            *gathered.runs,
            *(job for jobs in gathered.sweeps.values() for job in with_outdated_unscored(jobs)),
        ]
        self._names, self._of_repeats = _names(gathered), _keys_of_repeats(gathered)
        if self.is_one_sweep:
            self.spelt_out = {
                result.folder.path: _with_defaults(result, self.results) for result in self.results
            }
        else:
            self._tell_apart_by_config()
        self.keys = differing(result.settings for result in self.results)  # without those of repeats
        self.boards = [Leaderboard(results) for results in _comparable(self.results, self._of_repeats)]
        if self.boards[1:]:
            self.notes.append(
                "Settings are compared only with those that have the same data and the same metric."
            )
        self._short_keys = (
            self.keys if self.is_one_sweep else _fewest(self.keys, [run.settings for run in self.results])
        )

    def _tell_apart_by_config(self) -> None:
        self.notes += [
            f"{self.name_of(job)} is left out: it has not begun." for job in self.results if not job.config
        ]
        results = [result for result in self.results if result.config]
        settings = [_settings_of(result, self._of_repeats) for result in results]
        keys = differing(settings)
        for alike in grouped(
            range(len(results)), lambda at: tuple(settings[at].get(key, "null") for key in keys)
        ):
            versions = self._versions([results[at] for at in alike])
            for at in alike if versions else ():
                settings[at][VERSION] = str(versions[results[at].folder.path])
        if not any(VERSION in own for own in settings) and (changes := outdated(results)):
            self.notes.append(
                f"Caution: between these runs there was a change in {_listed(changes.values())}."
            )
        # Every key that differs, by run. `settings` has only those that a reader needs.
        self.spelt_out = {result.folder.path: own for result, own in zip(results, settings, strict=True)}
        telling = _telling(
            settings,
            [
                [self.spelt_out[run.folder.path] for run in group]
                for group in _comparable(results, self._of_repeats)
            ],
        )
        # `fit` describes an object by a digest, which tells a reader less than the name of a run that had it.
        first_with: dict[str, str] = {}
        for result, own in zip(results, telling, strict=True):
            for key, text in own.items():
                if f"{key.rpartition('.')[0]}._live_" in result.values and re.fullmatch("[0-9a-f]{16}", text):
                    own[key] = f"as in {first_with.setdefault(text, self.name_of(result))}"
            result.settings = own
        self.results = results

    def _versions(self, results: list[Result]) -> dict[Path, int]:
        """Numbers the versions among runs of one config, from the oldest. Returns {} if all are repeats of one."""
        versions: list[list[Result]] = []
        while results:
            older = outdated(results)
            if older:
                self._note(
                    f"Runs of one config have a `{VERSION}` each, after a change in {_listed(older.values())}."
                )
            versions[:0] = self._without_doubles([run for run in results if run.folder.path not in older])
            results = [run for run in results if run.folder.path in older]
        numbers = {run.folder.path: number for number, runs in enumerate(versions, 1) for run in runs}
        return numbers if versions[1:] else {}

    def _without_doubles(self, results: list[Result]) -> list[list[Result]]:
        """Splits runs so that no part has one repeat with two results. Those that may agree stay together."""
        parts: dict[int, list[Result]] = defaultdict(list)
        for doubles in grouped(results, lambda run: run.repeat):
            ended = grouped(
                (run for run in doubles if run.record.has_ended),
                lambda run: repr((run.record.step, run.best)),
            )
            parts[0] += [run for run in doubles if not run.record.has_ended]
            for number, same in enumerate(ended):
                parts[number] += same
            if doubles[1:]:
                fate = f"with other results, so each has a `{VERSION}`" if ended[1:] else "and count once"
                self._note(f"{' and '.join(map(self.name_of, doubles))} are the same repeat, {fate}.")
        return list(parts.values())

    def _note(self, text: str) -> None:
        self.notes += [] if text in self.notes else [text]

    def cells_of(self, result: Result) -> dict[str, str | None]:
        """Returns what a table shows of a run under each of `keys`."""
        own = self.spelt_out[result.folder.path] if self.is_one_sweep else result.settings
        return {key: own.get(key) for key in self.keys}

    def name_of(self, result: Result) -> str:
        """Returns a run's name: that of its folder, or for a job its swept overrides."""
        return self._names[result.folder.path]

    def label_of(self, result: Result) -> str:
        """Returns a short name for a run's setting, for a legend. No other setting has the same."""
        is_alone = len(self.results) == 1
        return label_of(result, self._short_keys) or (
            self.name_of(result) if is_alone else unnamed(self.keys)
        )

    def title_of(self, board: Leaderboard) -> str:
        """Returns what sets a board apart from the others, or "" if it is the only one."""
        own = [
            key
            for key in self.keys
            if key not in board.swept and key.startswith(("data", "task", "checkpoint"))
        ]
        return (label_of(board.jobs[0], own[:3]) or self.label_of(board.jobs[0])) if self.boards[1:] else ""


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Returns the items in groups of the same key, in the order in which the keys first come."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def differing(settings: Iterable[Mapping[str, str]]) -> list[str]:
    """Returns the keys that differ, apart from those that choose a repeat. A missing key counts as null."""
    settings = list(settings)
    keys = dict.fromkeys(key for own in settings for key in own if key not in REPEAT_KEYS)
    return [key for key in keys if len({own.get(key, "null") for own in settings}) > 1]


def _listed(changes: Iterable[list[str]]) -> str:
    names = list(dict.fromkeys(name for some in changes for name in some))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _names(gathered: Gathered) -> dict[Path, str]:
    paths = [*(run.folder.path for run in gathered.runs), *(sweep.path for sweep in gathered.sweeps)]
    uses, above = Counter(path.name for path in paths), os.path.commonpath(paths)
    names = {path: path.name if uses[path.name] == 1 else str(path.relative_to(above)) for path in paths}
    for sweep, jobs in gathered.sweeps.items():
        board, prefix = Leaderboard(jobs), names[sweep.path] + " " if paths[1:] else ""
        names |= {job.folder.path: prefix + board.label(job) for job in jobs}
    return names


def _with_defaults(job: Result, jobs: Sequence[Result]) -> dict[str, str]:
    """Returns a job's overrides without Hydra's quotes, and its config's value where only other jobs have one."""
    keys = dict.fromkeys(key for other in jobs for key in other.settings)
    configured = {key: spelt(job.values[key]) for key in keys if key in job.values}
    return configured | {
        key: text for key, text in job.settings.items() if not (text[:1] in "'\"" and key in configured)
    }


def _keys_of_repeats(gathered: Gathered) -> set[str]:
    """Returns the keys that only follow the seed or the fold, as `data.train.seed=${seed}` does."""
    keys, begun = set[str](), [result for result in gathered.results if result.config]
    for jobs in gathered.sweeps.values():
        for row in Leaderboard(jobs).best_first:
            keys.update(
                differing({key: spelt(value) for key, value in job.values.items()} for job in row.drawn)
            )
    for key in dict.fromkeys(key for run in begun for key in run.values if key.endswith(("seed", "fold"))):
        source = "seed" if key.endswith("seed") else "data.fold"
        pairs = {
            (spelt(run.values[key]), spelt(run.values.get(source))) for run in begun if key in run.values
        }
        if len(pairs) > 1 and all(own == followed for own, followed in pairs):
            keys.add(key)
    return keys


def _settings_of(result: Result, of_repeats: set[str]) -> dict[str, str]:
    settings = {
        key: spelt(value) for key, value in result.values.items() if can_matter(key) and key not in of_repeats
    }
    settings |= dict(zip(REPEAT_KEYS, result.repeat, strict=True))
    return settings | ({EARLIER: in_words(result.changes)} if result.changes else {})


def _telling(
    settings: Sequence[dict[str, str]], boards: Sequence[Sequence[dict[str, str]]]
) -> list[dict[str, str]]:
    """Keeps the keys that differ within a board, and as few others as tell all settings apart.

    So a key that only comes with a class, as `betas` does with Adam, is left out. A class gets its short name.
    """
    keys = differing(settings)
    within = {
        key
        for board in boards
        for key in differing(board)
        if key.endswith(_CLASS)
        or key in (EARLIER, VERSION)
        or len({own[key] for own in board if key in own}) > 1
    }
    firsts = [board[0] for board in boards if board]
    kept = _fewest(
        [
            key
            for key in ("data._target_", "data.train._target_", "data.path", *_WHAT_IS_SCORED)
            if key in keys
        ],
        firsts,
    )
    kept += sorted((key for key in keys if key in within - {*kept}), key=lambda key: not key.endswith(_CLASS))
    kept += [key for key in _fewest([*kept, *keys], settings) if key not in kept]
    classes = [key for key in kept if key.endswith(_CLASS)]
    telling = [{key: own[key] for key in (*kept, *REPEAT_KEYS) if key in own} for own in settings]
    for key in classes:
        paths = {own.get(key, "null") for own in telling}
        names = {path: path.rpartition(".")[2] for path in paths}
        for own in telling:
            path = own.pop(key, "null")
            own[key] = names[path] if len(set(names.values())) == len(paths) else path
    order = [*kept, *REPEAT_KEYS]
    return [{key.removesuffix(_CLASS): own[key] for key in order if key in own} for own in telling]


def _rows(settings: Iterable[Mapping[str, str]], keys: Sequence[str]) -> int:
    return len({tuple(own.get(key, "null") for key in keys) for own in settings})


def _fewest(keys: Sequence[str], settings: Sequence[Mapping[str, str]]) -> list[str]:
    """Returns those of the keys that tell more settings apart than the ones before them. `EARLIER` always stays."""
    kept: list[str] = []
    for key in dict.fromkeys(keys):
        if key == EARLIER or _rows(settings, [*kept, key]) > _rows(settings, kept):
            kept.append(key)
    return kept


def _comparable(results: Sequence[Result], of_repeats: set[str]) -> list[list[Result]]:
    """Groups the runs by what their scores measure. One that has not read its data joins the first group."""

    def measure(result: Result) -> str:
        checksums, values = result.record.data_checksums or {}, result.values
        held_out = {name: value for name, value in checksums.items() if name.startswith("valid")}
        # A pretrained model brings its tokenizer, and losses of different tokens do not compare.
        keys = [*_WHAT_IS_SCORED, *(["model.name"] if "data.level" in values else [])]
        keys += sorted(key for key in values if key.startswith("data.valid.") and key not in of_repeats)
        return repr([result.criterion, held_out or checksums, *(spelt(values.get(key)) for key in keys)])

    _, *others = grouped((run for run in results if run.config and run.record.provenance), measure) or [[]]
    elsewhere = {run.folder.path for group in others for run in group}
    return [[run for run in results if run.folder.path not in elsewhere], *others]
