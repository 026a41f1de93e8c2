"""Finds the settings in which runs differ, and words them for a reader."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from steadytrain.launch.script import script_path
from steadytrain.ranking.results import Result
from steadytrain.runs.folder import REPEAT_KEYS
from steadytrain.runs.settings import EARLIER, can_matter, in_words, spelt

VERSION = "version"  # listed like a setting: it tells apart runs of one config that had other code or data
# Runs that differ in one of these are scored on different things.
WHAT_IS_SCORED = ("task._target_", "data._target_", "data.target", "data.level", "data.vocab_size")
_CLASS = "._target_"

Settings = dict[str, str]  # values as text, by dotted key


def differing(settings: Iterable[Mapping[str, str]]) -> list[str]:
    """Returns the keys that differ, apart from those that choose a repeat. A missing key counts as null."""
    settings = list(settings)
    keys = dict.fromkeys(key for own in settings for key in own if key not in REPEAT_KEYS)
    return [key for key in keys if len({own.get(key, "null") for own in settings}) > 1]


def configs_of(results: Sequence[Result], repeats: Iterable[Sequence[Result]]) -> dict[Result, Settings]:
    """Returns each run's settings that can matter. A key that only follows the seed or the fold is the same in all.

    `repeats` are the groups of runs that a sweep knows to be repeats, whatever their configs say.
    """
    configs = {}
    for run in results:
        configs[run] = {key: spelt(value) for key, value in run.values.items() if can_matter(key)}
        configs[run] |= dict(zip(REPEAT_KEYS, run.repeat, strict=True))
        configs[run] |= {EARLIER: in_words(run.changes)} if run.changes else {}
    for key in (key for key in differing(configs.values()) if key.endswith(("seed", "fold"))):
        source, having = (
            "seed" if key.endswith("seed") else "data.fold",
            [own for own in configs.values() if key in own],
        )
        if all(own[key] == own[source] for own in having) and len({own[key] for own in having}) > 1:
            for own in having:
                own[key] = f"${{{source}}}"
    for alike in ([configs[run] for run in group] for group in repeats):
        for key in differing(alike):
            values = " or ".join(sorted({own.get(key, "null") for own in alike}))
            for own in alike:
                own[key] = values
    return configs


def overrides_of(job: Result, keys: Sequence[str]) -> Settings:
    """Returns a job's overrides without Hydra's quotes, and its config's value for a key that only others override."""
    configured = {key: spelt(job.values[key]) for key in keys if key in job.values}
    typed = {key: text for key, text in job.settings.items() if not (text[:1] in "'\"" and key in configured)}
    return configured | typed


def fewest(keys: Iterable[str], settings: Sequence[Mapping[str, str]]) -> list[str]:
    """Returns those of the keys that tell more settings apart than the ones before them. `EARLIER` always stays."""

    def told_apart(chosen: Sequence[str]) -> int:
        return len({tuple(own.get(key, "null") for key in chosen) for own in settings})

    kept: list[str] = []
    for key in dict.fromkeys(keys):
        if key == EARLIER or told_apart([*kept, key]) > told_apart(kept):
            kept.append(key)
    return kept


def _place(key: str) -> tuple[bool, bool]:
    """Puts classes first, and among them the model, whose file may have chosen the others."""
    return not key.endswith(_CLASS), key != f"model{_CLASS}"


def telling_keys(groups: Sequence[Sequence[Settings]]) -> list[str]:
    """Returns the keys that differ within a group of comparable runs, and as few others as tell all settings apart.

    So a key that only comes with a class, as `betas` does with Adam, is left out.
    """
    everyone = [own for group in groups for own in group]
    keys = differing(everyone)
    within = {
        key
        for group in groups
        for key in differing(group)
        if key.endswith(_CLASS)
        or key in (EARLIER, VERSION)
        or len({own[key] for own in group if key in own}) > 1
    }
    naming_data = (
        key for key in ("data._target_", "data.train._target_", "data.path", *WHAT_IS_SCORED) if key in keys
    )
    kept = fewest(naming_data, [group[0] for group in groups if group])
    kept += sorted((key for key in keys if key in within - {*kept}), key=_place)
    return list(dict.fromkeys([*kept, *fewest([*kept, *keys], everyone)]))


@cache
def short_name(group: str, target: str) -> str:
    """Returns a class as a user would choose it: by the one file of conf/GROUP/ that names it, or else by its name."""
    naming = re.compile(rf"^(  )?_target_: {re.escape(target)}\b", re.MULTILINE)
    files = (script_path().parents[1] / "conf" / group).glob("*.yaml") if group.isidentifier() else ()
    options = [file.stem for file in files if naming.search(file.read_text(encoding="utf-8"))]
    return options[0] if len(options) == 1 else target.rpartition(".")[2]


def for_readers(
    configs: Mapping[Result, Settings], keys: Sequence[str], name_of: Callable[[Result], str]
) -> dict[Result, Settings]:
    """Returns each run's values for these keys and for its repeat, with a class under its short name."""
    shown: dict[Result, Settings] = {run: {} for run in configs}
    for key in (*keys, *REPEAT_KEYS):
        if key.endswith(_CLASS):
            paths = {run: own.get(key, "null") for run, own in configs.items()}
            names = {run: short_name(key.removesuffix(_CLASS), path) for run, path in paths.items()}
            texts = names if len({*names.values()}) == len({*paths.values()}) else paths
        else:
            texts = {run: own[key] for run, own in configs.items() if key in own}
        first_with = {text: run for run, text in reversed(texts.items())}
        for run, text in texts.items():
            # `fit` describes an object by a digest, which tells a reader less than the name of a run that had it.
            is_digest = f"{key.rpartition('.')[0]}._live_" in run.values and re.fullmatch(
                "[0-9a-f]{16}", text
            )
            shown[run][key.removesuffix(_CLASS)] = f"as in {name_of(first_with[text])}" if is_digest else text
    return shown
