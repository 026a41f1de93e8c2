"""Types for settings. The config check reads these annotations and refuses values outside them."""

import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal

from steadytrain.errors import UsageError


@dataclass(frozen=True)
class Rule:
    """A condition on a setting, and the words in which an error states it."""

    holds: Callable[[Any], bool]
    description: str


Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
Natural = Annotated[int, Rule(lambda value: value >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda value: 0 < value < float("inf"), "above 0 and finite")]
NonNegative = Annotated[float, Rule(lambda value: 0 <= value < float("inf"), "at least 0 and finite")]
Fraction = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
Mode = Literal["min", "max"]

USUAL_HELD_OUT_SHARE = 0.2  # for tables and images, where `data.valid_fraction` is null


def is_number(value: Any) -> bool:
    """Returns whether a value is a real number. A bool does not count."""
    return isinstance(value, Real) and not isinstance(value, bool)


def check_name(key: str, name: Any) -> None:
    """Refuses a name for an entry under `key` unless it can be part of tags and file names."""
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise UsageError(f"{key}: the name {name!r} may have only letters, digits, _ and -.")


def as_tag_name(name: str) -> str:
    """Returns a user's name, such as a column's, as it stands in a tag."""
    return re.sub(r"[^\w-]", "_", name)


def import_function(path: str, key: str) -> Callable[..., Any]:
    """Imports the callable at a dotted path. An error names `key`, the setting that holds the path."""
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{key}: cannot import '{path}': {error}") from error
    if not callable(function):
        raise UsageError(f"{key}: '{path}' is not callable.")
    return function
