"""The secrets that this process has taken from the environment, which nothing that it writes may show."""

from collections.abc import Mapping
from typing import Any

_SHORTEST = 4  # a shorter value would be found everywhere
_references: dict[str, str] = {}  # by value


def keep_secret(value: str, reference: str) -> None:
    if len(value) >= _SHORTEST:
        _references[value] = _references[repr(value)[1:-1]] = reference


def redacted(text: str) -> str:
    for value in sorted(_references, key=len, reverse=True):
        text = text.replace(value, _references[value])
    return text


def known_secrets() -> list[str]:
    return list(_references)


def redacted_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: redacted(value) if isinstance(value, str) else value for name, value in entries.items()}
