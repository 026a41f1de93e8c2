"""Says which settings can change a run's scores, and at which steps a run has changed them.

A resume or a branch may change a setting in mid-run. What the run had scored until then belongs to the old value, so
whatever shows a score beside settings counts only the steps after the last such change.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from steadytrain.runs.folder import INVOCATION_KEYS
from steadytrain.runs.record import RunRecord, Start

EARLIER = "earlier"  # listed like a setting: the values that a run had before it changed them

# These say what is logged and kept, or where the run computes. At most they change how it rounds.
_CANNOT_MATTER = (
    *INVOCATION_KEYS,
    *("trainer.log_*", "trainer.default_epochs", "trainer.test", "checkpoint.every_*", "checkpoint.keep_*"),
    *("trainer.device", "trainer.threads", "data.num_workers", "parallel.timeout_minutes"),
    *("logger", "logger.*", "metrics.*"),
    *(f"policy.{name}.*" for name in ("progress", "profiler", "memory", "arrays", "layers", "time_limit")),
    *(f"policy.spike.{name}" for name in ("capacity", "every", "max_incidents", "max_megabytes")),
)
# These say when a run ends and how it is scored. With other values, the steps so far would have been the same.
_LEAVE_THE_PAST = (
    *("policy.early_stop.*", "policy.loss_stop.*"),
    *("checkpoint.metric", "checkpoint.mode", "trainer.validate*", "data.eval_batch_size"),
)
_LENGTHS = ("trainer.max_epochs", "trainer.max_steps")


class Change(NamedTuple):
    """A resume after which the run trained otherwise."""

    step: int  # the last that was taken with the old values
    before: dict[str, Any]  # the old values, by dotted key
    resume: Start


def can_matter(key: str) -> bool:
    """Returns whether a setting, given by its dotted key, can change a score."""
    return not _is_among(key, _CANNOT_MATTER)


def _is_among(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def changes_of(record: RunRecord, settings: Mapping[str, Any]) -> list[Change]:
    """Returns the changes that took effect after the first step, in order. `settings` are the run's, by dotted key."""
    # A new length bends a schedule that decays over the whole run. Otherwise it only moves the end.
    follows_length = any(key.endswith("scheduler.total_steps") and not settings[key] for key in settings)
    harmless = (*_CANNOT_MATTER, *_LEAVE_THE_PAST, *(() if follows_length else _LENGTHS))
    by_step: dict[int, list[Start]] = defaultdict(list)
    for index, resume in enumerate(record.resumes):
        # A later resume may have gone back to an earlier checkpoint, and taken the new values with it.
        step = min(later.step for later in record.resumes[index:])
        by_step[step] += [resume] if resume.changes else []
    changes = []
    for step, resumes in by_step.items():
        # No step was taken between these resumes, so only the first old value and the last new one count.
        old = {key: change["from"] for resume in reversed(resumes) for key, change in resume.changes.items()}
        new = {key: change["to"] for resume in resumes for key, change in resume.changes.items()}
        before = {key: old[key] for key in new if old[key] != new[key] and not _is_among(key, harmless)}
        if before and step:
            changes.append(Change(step, before, resumes[-1]))
    return changes


def in_words(changes: Sequence[Change]) -> str:
    """Returns the value of `EARLIER`, such as "optimizer.lr=0.1 until step 300"."""

    def old_values(before: Mapping[str, Any]) -> list[str]:
        added = [key.rpartition(".")[0] for key in before if key.endswith("._target_") and not before[key]]
        others = [key for key in before if not key.startswith(tuple(f"{node}." for node in added))]
        return [*(f"no {node}" for node in added), *(f"{key}={spelt(before[key])}" for key in others)]

    return "; ".join(f"{', '.join(old_values(change.before))} until step {change.step}" for change in changes)


def spelt(value: Any) -> str:
    """Returns a setting's value as text. Equal numbers, such as 1 and 1.0, get the same text."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e6:
        value = int(value)
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
