"""Decides which of a column's spellings are the same category, and which stand for a missing value."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from steadytrain.data.table.choices import Choice, Unclear
from steadytrain.data.table.parsing import MISSING, Column, is_number
from steadytrain.errors import UsageError

log = logging.getLogger(__name__)

MOST_CLASSES = 10_000
MISSING_CODE, UNSEEN = -1, -2
_MOST_NUMBERED_CLASSES = 20  # more numbers than these may be quantities
_SLIP = 0.1  # a spelling that is this much rarer than another is a slip of the pen
_WORDS_IN_ANY_CASE = {"yes", "no", "true", "false", "male", "female"}
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")  # quotes and dashes


def exact_key(label: str) -> str:
    """Returns a key that ignores how programs save a label: 1 equals 1.0, and a curly quote a straight one."""
    if is_number(label) and float(label).is_integer() and not re.match(r"0\d", label) and len(label) < 16:
        return str(int(float(label)))
    label = " ".join(unicodedata.normalize("NFKC", label).translate(_STRAIGHT).split())
    return label.removesuffix(".") if len(label) > 2 else label


def label_key(label: str) -> str:
    """Returns an `exact_key` that also ignores letter case, except in short codes such as 'a' and 'A'."""
    key = exact_key(label)
    return key.casefold() if len(label) > 2 or key.casefold() == "no" else key


def _folded(label: str, ignores_case: bool) -> str:
    return exact_key(label).casefold() if ignores_case else label_key(label)


def codes_of(labels: Sequence[str], categories: Sequence[str], ignores_case: bool) -> list[int]:
    """Returns each label's index among the categories, or else `MISSING_CODE` or `UNSEEN`.

    A label matches the category that is spelt the same, or else the only one that differs from it in case alone.
    """
    exact = {exact_key(category): at for at, category in enumerate(categories)}
    sharing = Counter(keys := [_folded(category, ignores_case) for category in categories])
    folded = {key: at for at, key in enumerate(keys) if sharing[key] == 1}

    def code_of(label: str) -> int:
        if (key := exact_key(label)) in exact:
            return exact[key]
        return MISSING_CODE if label in MISSING else folded.get(_folded(label, ignores_case), UNSEEN)

    return list(map(code_of, labels))


def tally(column: Column, rows: Any, keeps_na: bool) -> tuple[Counter[str], bool]:
    """Returns how often each spelling occurs in the given rows, and whether any of their cells is missing.

    With `keeps_na`, spellings such as NA count as categories, not as missing values.
    """
    codes, labels = column.labels()
    counts = np.bincount(codes[rows] + 1, minlength=len(labels) + 1)
    found, spelling_of, has_gaps = Counter[str](), dict[str, str](), bool(counts[0])
    for at in np.argsort(-counts[1:], kind="stable")[: np.count_nonzero(counts[1:])]:
        if labels[at] in MISSING and not keeps_na:
            has_gaps = True
        else:
            spelling = spelling_of.setdefault(exact_key(labels[at]), unicodedata.normalize("NFC", labels[at]))
            found[spelling] += int(counts[at + 1])
    return found, has_gaps


def with_case_settled(name: str, counts: Counter[str], is_as_written: bool, ignores_case: bool) -> list[str]:
    """Returns the categories, in order. Spellings that differ in case alone are joined, kept apart, or refused."""
    groups = defaultdict[str, list[str]](list)
    for spelling, _ in counts.most_common():
        groups[_folded(spelling, ignores_case)].append(spelling)
    several = [group for group in groups.values() if len(group) > 1]
    doubtful = [group for group in several if label_key(group[0]) not in _WORDS_IN_ANY_CASE]
    if not ignores_case:
        if is_as_written or any(map(_has_meaningful_case, doubtful)):
            return in_order(counts)
        for usual, other, *_ in doubtful:
            if counts[other] > max(1, _SLIP * counts[usual]):
                raise Unclear(
                    f"The column '{name}' has {usual!r} in {counts[usual]:,} rows and {other!r} in {counts[other]:,}.",
                    Choice("ignore_case", [name], "if they are one category"),
                    Choice("categorical", [name], "if they are two, as genotypes are"),
                )
    if several:
        usual, other, *_ = several[0]
        log.info("Data: in '%s', %r is read as %r%s.", name, other, usual, ", and so on" * (len(several) > 1))
    return in_order(group[0] for group in groups.values())


def _has_meaningful_case(spellings: list[str]) -> bool:
    """Returns whether a spelling repeats a letter in the other case, as AaBb does and no typist would."""
    odd = [
        word
        for word in spellings
        if word not in (word.lower(), word.upper(), word.title(), word.capitalize())
    ]
    return any(first == second.swapcase() != second for word in odd for first, second in pairwise(word))


def in_order(labels: Any) -> list[str]:
    """Returns the labels sorted: numbers first, by value, and then the others by their `label_key`."""

    def place(label: str) -> tuple[float, str, str]:
        key = label_key(label)
        return float(key) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", key) else np.inf, key, label

    return sorted(labels, key=place)


def class_names(columns: Sequence[Column], is_stated: bool, ignores_case: bool) -> list[str]:
    """Returns the sorted classes of the target, from its column in each split. The training split's comes first.

    `is_stated` means that the user has named the target in data.categorical.
    """
    first = columns[0]
    is_numbers = first.is_numeric() and not first.is_dates()
    found = [tally(column, slice(None), keeps_na=not is_numbers)[0] for column in columns]
    _check_count(first, found[0], is_stated, is_numbers)
    for column, counts in zip(columns, found, strict=True):
        if not is_stated and (doubtful := [label for label in counts if label in (*MISSING, "?")]):
            raise Unclear(
                f"In {column.cells.path}, {counts[doubtful[0]]:,} rows have {doubtful[0]!r} as their '{column.name}'.",
                Choice("missing", doubtful, "if they have no class, and are to be left out"),
                Choice("categorical", [column.name], "if that is the name of a class"),
            )
    names = with_case_settled(first.name, found[0], is_stated, ignores_case)
    for counts in found[1:]:
        codes = codes_of(list(counts), names, ignores_case)
        names += [label for label, code in zip(counts, codes, strict=True) if code < 0]
    if len(names) < 2:
        raise UsageError(
            f"data.target: '{first.name}' has {len(names)} different values, and classes need 2."
        )
    if lone := [name for name in names if found[0][name] == 1]:
        log.warning("Data: only one row has the class %s. Is it a slip, or a row of totals?", some_of(lone))
    return in_order(key if (key := exact_key(name)).lstrip("-").isdecimal() else name for name in names)


def _check_count(column: Column, counts: Counter[str], is_stated: bool, is_numbers: bool) -> None:
    """Refuses a target that has too many different values to be classes."""
    if is_numbers:
        has_fractions = any(re.search(r"[.,]\d*[1-9]", label) for label in counts)
        are_classes = len(counts) <= _MOST_NUMBERED_CLASSES and not has_fractions
    else:
        are_classes = len(counts) <= max(_MOST_NUMBERED_CLASSES, counts.total() / 3)
    if len(counts) <= MOST_CLASSES and (are_classes or is_stated):
        return
    problem = (
        f"data.target: '{column.name}' has {len(counts):,} different values in {counts.total():,} rows, "
        f"such as {some_of(list(counts)[:3])}{', as a regression would have' if is_numbers else ''}."
    )
    choices = [Choice("task", "regression", "if they are quantities")] if is_numbers else []
    if len(counts) > MOST_CLASSES:
        raise Unclear(f"{problem} There may be {MOST_CLASSES:,} classes.", *choices)
    raise Unclear(problem, *choices, Choice("categorical", [column.name], "if each is a class"))


def some_of(labels: Sequence[str]) -> str:
    """Returns the first few labels, quoted, for a message."""
    return ", ".join(repr(label[:40]) for label in labels[:6]) + (", ..." if len(labels) > 6 else "")
