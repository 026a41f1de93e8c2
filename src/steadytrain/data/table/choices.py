"""The error for an ambiguous file, which lists the settings that would settle it, ready to paste."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from steadytrain.errors import UsageError


class Choice(NamedTuple):
    """A setting that would let the command go on."""

    key: str  # under `data`, unless it is `task`
    value: str | list[str]
    meaning: str
    suits_training: bool = True  # not if it would also apply to the training file, which is spelt otherwise


class Unclear(UsageError):
    """An error that offers `Choice`s. Its text gives them as Hydra overrides, for training."""

    def __init__(self, problem: str, *choices: Choice) -> None:
        super().__init__(problem, *choices)
        self.problem, self.choices = problem, choices

    def __str__(self) -> str:
        choices = (choice for choice in self.choices if choice.suits_training)
        return offering(
            self.problem, [(override(choice.key, choice.value), choice.meaning) for choice in choices]
        )

    def with_flags(self, known: Sequence[str]) -> UsageError:
        """Returns the same error for `predict`, which takes only the `known` settings, and takes them as flags."""
        lines = [(_flags(choice), choice.meaning) for choice in self.choices if choice.key in known]
        return UsageError(offering(self.problem, lines))


def offering(problem: str, lines: Sequence[tuple[str, str]]) -> str:
    """Returns the problem, followed by a list of what to add to the command, from (words, meaning) pairs."""
    if not lines:
        return problem
    width = max(len(words) for words, _ in lines)
    listing = "".join(f"\n  {words:<{width}}  # {meaning}" for words, meaning in lines)
    return f"{problem} Add {'one of these' if lines[1:] else 'this'}:{listing}"


def override(key: str, value: str | list[str]) -> str:
    """Returns the setting as it must be typed, to get past both the shell and Hydra."""
    spelt = f"[{','.join(map(_quoted, value))}]" if isinstance(value, list) else _quoted(value)
    return shlex.quote(f"{key if key == 'task' else f'data.{key}'}={spelt}")


def _quoted(text: Any) -> str:
    is_word = re.fullmatch(r"[A-Za-z_][\w-]*", text, re.ASCII)
    if is_word and text.lower() not in ("null", "true", "false", "nan", "inf"):
        return text
    return json.dumps(text, ensure_ascii=False).replace("\\\\", "\\").replace("${", "\\${")


def _flags(choice: Choice) -> str:
    values = choice.value if isinstance(choice.value, list) else [choice.value]
    return " ".join(f"--{choice.key.replace('_', '-')}={shlex.quote(value)}" for value in values)
