"""Finds a model's parameters by globs on their names."""

import difflib
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from steadytrain.errors import UsageError


def matching(model: nn.Module, patterns: Any, key: str) -> set[Tensor]:
    """A tied parameter matches by any of its names. `key` is the setting that holds the patterns."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not (
        patterns and isinstance(patterns, list | tuple) and all(isinstance(one, str) for one in patterns)
    ):
        raise UsageError(f"{key} must be a pattern on parameter names, such as 'head.*', or a list of them.")
    named, found = dict(model.named_parameters(remove_duplicate=False)), set[Tensor]()
    for pattern in patterns:
        matches = {parameter for name, parameter in named.items() if fnmatchcase(name, pattern)}
        if not matches:
            nearest = difflib.get_close_matches(pattern.strip("*"), named, n=5, cutoff=0)
            raise UsageError(
                f"{key}: '{pattern}' matches no parameter. The nearest names: {', '.join(nearest)}."
            )
        found |= matches
    return found
