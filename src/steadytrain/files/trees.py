"""Walks nested dicts and lists, as YAML and JSON files hold them."""

from collections.abc import Iterator, Mapping
from typing import Any


def leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each leaf of nested mappings. A list counts as one leaf."""
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from leaves(child, f"{prefix}{name}.")
    else:
        yield prefix[:-1], node


def texts_in(node: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each text in a config, also within lists, with the keys that lead to it."""
    if isinstance(node, str):
        yield keys, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from texts_in(child, (*keys, str(name)))
