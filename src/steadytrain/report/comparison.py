"""Groups any runs and sweeps into settings with their repeats, and ranks the settings that can be compared."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from steadytrain.cli.gathering import Gathered
from steadytrain.ranking.comparable import outdated, with_outdated_unscored
from steadytrain.ranking.leaderboard import Leaderboard, label_of, unnamed
from steadytrain.ranking.results import Result
from steadytrain.report.differences import (
    VERSION,
    WHAT_IS_SCORED,
    Settings,
    configs_of,
    differing,
    fewest,
    for_readers,
    overrides_of,
    telling_keys,
)

_NAMED = 5  # the most changed files that a note lists

_Item = TypeVar("_Item")


class Comparison:
    """The runs that a command was given, as `boards`: one ranking for each kind of data and each metric.

    The settings of a single sweep are its overrides. Otherwise they are the keys in which the configs differ, and each
    run's `settings` are set to those.
    """

    def __init__(self, gathered: Gathered) -> None:
        self.notes: list[str] = []  # what a reader must know about the grouping
        self.is_one_sweep = len(gathered.sweeps) == 1 and not gathered.runs
        sweeps = {
            sweep.path: Leaderboard(with_outdated_unscored(jobs)) for sweep, jobs in gathered.sweeps.items()
        }
        self._names = _names(gathered.runs, sweeps)
        self.results = [*gathered.runs, *(job for board in sweeps.values() for job in board.jobs)]
        repeats = [row.drawn for board in sweeps.values() for row in board.best_first]
        configs = configs_of([run for run in self.results if run.config], repeats)

        self.spelt_out: dict[
            Result, Settings
        ]  # with every key that differs, where `settings` has those for a reader
        if self.is_one_sweep:
            self.keys = self._short_keys = differing(job.settings for job in self.results)
            self.spelt_out = {job: overrides_of(job, self.keys) for job in self.results}
        else:
            self._tell_apart_by(configs)
        self.boards = list(map(Leaderboard, _comparable(self.results, configs)))
        if self.boards[1:]:
            self._note("Settings are compared only with those that have the same data and the same metric.")

    def _tell_apart_by(self, configs: dict[Result, Settings]) -> None:
        for job in (job for job in self.results if job not in configs):
            self._note(f"{self.name_of(job)} is left out: it has not begun.")
        self.results, self.spelt_out, keys = list(configs), configs, differing(configs.values())
        for alike in _grouped(configs, lambda run: tuple(configs[run].get(key, "null") for key in keys)):
            for run, number in self._versions(alike).items():
                configs[run][VERSION] = str(number)
        if not any(VERSION in own for own in configs.values()) and (changes := outdated(self.results)):
            self._note(f"Caution: between these runs there was a change in {_listed(changes.values())}.")
        groups = [[configs[run] for run in group] for group in _comparable(self.results, configs)]
        for run, settings in for_readers(configs, telling_keys(groups), self.name_of).items():
            run.settings = settings
        self.keys = differing(run.settings for run in self.results)
        self._short_keys = fewest(self.keys, [run.settings for run in self.results])

    def _versions(self, results: list[Result]) -> dict[Result, int]:
        """Numbers the versions among runs of one config, from the oldest. Returns {} if all are repeats of one."""
        versions: list[list[Result]] = []
        while results:
            if older := outdated(results):
                self._note(
                    f"Runs of one config have a `{VERSION}` each, after a change in {_listed(older.values())}."
                )
            versions[:0] = self._without_doubles([run for run in results if run not in older])
            results = [run for run in results if run in older]
        return (
            {run: number for number, runs in enumerate(versions, 1) for run in runs} if versions[1:] else {}
        )

    def _without_doubles(self, results: list[Result]) -> list[list[Result]]:
        """Splits runs so that no part has one repeat with two results. Those that may agree stay together."""
        parts: dict[int, list[Result]] = defaultdict(list)
        for doubles in _grouped(results, lambda run: run.repeat):
            ended = [run for run in doubles if run.record.has_ended]
            outcomes = _grouped(ended, lambda run: repr((run.record.step, run.best)))
            parts[0] += [run for run in doubles if run not in ended]
            for number, same in enumerate(outcomes):
                parts[number] += same
            if doubles[1:]:
                fate = f"but other results, so each has a `{VERSION}`" if outcomes[1:] else "and count once"
                self._note(
                    f"These runs have the same settings and seed, {fate}: {'; '.join(map(self.name_of, doubles))}."
                )
        return list(parts.values())

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def cells_of(self, result: Result) -> dict[str, str | None]:
        """Returns what a table shows of a run under each of `keys`."""
        own = self.spelt_out[result] if self.is_one_sweep else result.settings
        return {key: own.get(key) for key in self.keys}

    def name_of(self, result: Result) -> str:
        """Returns a run's name: that of its folder, or for a job its swept overrides."""
        return self._names[result]

    def label_of(self, result: Result) -> str:
        """Returns a short name for a run's setting, for a legend. No other setting has the same."""
        if len(self.results) == 1:
            return self.name_of(result)
        return label_of(result, self._short_keys) or unnamed(self.keys)

    def title_of(self, board: Leaderboard) -> str:
        """Returns what sets a board apart from the others, or "" if it is the only one."""
        if len(self.boards) == 1:
            return ""
        own = [
            key
            for key in self.keys
            if key not in board.swept and key.startswith(("data", "task", "checkpoint"))
        ]
        return label_of(board.jobs[0], own[:3]) or self.label_of(board.jobs[0])


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _listed(changes: Iterable[list[str]]) -> str:
    names = list(dict.fromkeys(name for some in changes for name in some))
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")


def _names(runs: Sequence[Result], sweeps: Mapping[Path, Leaderboard]) -> dict[Result, str]:
    paths = [*(run.folder.path for run in runs), *sweeps]
    uses, above = Counter(path.name for path in paths), os.path.commonpath(paths)
    of_path = {path: path.name if uses[path.name] == 1 else str(path.relative_to(above)) for path in paths}
    names = {run: of_path[run.folder.path] for run in runs}
    for path, board in sweeps.items():
        prefix = f"{of_path[path]} " if paths[1:] else ""
        names |= {job: prefix + board.label(job) for job in board.jobs}
    return names


def _comparable(results: Sequence[Result], configs: Mapping[Result, Settings]) -> list[list[Result]]:
    """Groups the runs by what their scores measure. One that has not read its data joins the first group."""

    def measure(run: Result) -> str:
        checksums, config = run.record.data_checksums or {}, configs[run]
        held_out = {name: value for name, value in checksums.items() if name.startswith("valid")}
        # A pretrained model brings its tokenizer, and losses of different tokens do not compare.
        keys = [*WHAT_IS_SCORED, *(["model.name"] if "data.level" in config else [])]
        keys += sorted(key for key in config if key.startswith("data.valid."))
        return repr([run.criterion, held_out or checksums, *(config.get(key, "null") for key in keys)])

    others = _grouped((run for run in results if run in configs and run.record.provenance), measure)[1:]
    elsewhere = {run for group in others for run in group}
    return [[run for run in results if run not in elsewhere], *others]
