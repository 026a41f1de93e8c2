"""Encodes an attribute's value so that a checkpoint can hold it, and decodes it. The forms are in the disk format."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import nn

from steadytrain.errors import UsageError
from steadytrain.files.redaction import is_secret, redacted
from steadytrain.state.holders import ABSENT, ATOMS, Generator, Holder, attributes_of, is_generator
from steadytrain.state.packing import pack
from steadytrain.state.snapshot import is_from_library

# What `pack` does not take becomes the tuple (_MARK, its kind, *its parts).
_MARK = "__attribute__"
# A checkpoint may be a stranger's, so of the libraries' classes it can name only these, which merely hold values.
_PLAIN_LIBRARIES = (
    "torch.nn.modules.",
    "torch.distributions.",
    "torch.optim.swa_utils.AveragedModel",
    "transformers.modeling_outputs.",
    "types.SimpleNamespace",
)
_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


class Unsavable(Exception):
    """Raised for a value that no checkpoint can hold. That value is its argument."""


class Secret(Unsavable):
    """Raised for a value that holds a key or a password, which no run stores."""


def holds_secret(name: Any, value: Any) -> bool:
    """Returns whether a value is a text that is or contains a credential, going by its name and its contents."""
    return isinstance(value, str) and (is_secret(str(name), value) or redacted(value) != value)


def encode(value: Any, known: Mapping[int, Holder]) -> Any:
    """Returns the value packed, or raises `Unsavable`. A `known` object is saved as its path, and not copied."""
    try:
        return pack(_encoded(value, known), "")
    except (UsageError, RecursionError):
        raise Unsavable(value) from None


def _encoded(value: Any, known: Mapping[int, Holder]) -> Any:
    kind: Any = type(value)
    if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
        return value
    if value is ABSENT:
        return _MARK, "absent"
    if id(value) in known:
        return _MARK, "known", known[id(value)].path

    def encode_all(items: Any) -> list[Any]:
        return [item if type(item) in ATOMS else _encoded(item, known) for item in items]

    if kind in (list, tuple, set, frozenset):
        return kind(encode_all(value))
    if kind is deque:
        return deque(encode_all(value), value.maxlen)
    if kind in (dict, OrderedDict, Counter, defaultdict):
        if any(holds_secret(*pair) for pair in value.items()):
            raise Secret(value)
        pairs = dict(zip(encode_all(value), encode_all(value.values()), strict=True))
        return defaultdict(value.default_factory, pairs) if kind is defaultdict else kind(pairs)
    if kind is nn.Parameter:
        return _MARK, "parameter", value.detach(), value.requires_grad
    if is_generator(value):
        return (
            _MARK,
            "generator",
            str(getattr(value, "device", kind.__name__)),
            Generator("", value).get(None),
        )
    if _can_be_rebuilt(kind) and not isinstance(value, torch.Tensor | np.ndarray):
        name = _name_of(kind)
        if isinstance(value, Enum):
            return _MARK, "member", name, value.name
        items = value.items() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
        return _MARK, "object", name, encode_all(items), _encoded(attributes_of(value), known)
    try:
        return pack(value, "")
    except UsageError:
        raise Unsavable(value) from None


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _can_be_rebuilt(kind: type) -> bool:
    """Returns whether an object of this class is fully described by its attributes and items."""
    if issubclass(kind, type) or hasattr(kind, "__del__"):
        return False
    if _name_of(kind).startswith(_PLAIN_LIBRARIES):
        return True
    parents = {parent for parent in kind.__mro__ if is_from_library(parent.__module__)}
    plain = {object, tuple, list, dict, OrderedDict}
    return kind not in parents and (
        issubclass(kind, Enum)
        or all(
            parent in plain or _name_of(parent).startswith((*_PLAIN_LIBRARIES, "abc.", "typing."))
            for parent in parents
        )
    )


def decode(value: Any, known: Mapping[str, Holder]) -> Any:
    """Rebuilds an encoded value, once unpacked. Raises `LookupError` if it names something that this code lacks."""
    kind = type(value)
    if kind is tuple and value and isinstance(value[0], str) and value[0] == _MARK:
        return _rebuilt(value[1], value[2:], known)
    if kind in (list, tuple, set, frozenset, deque):
        items = [item if type(item) in ATOMS else decode(item, known) for item in value]
        return deque(items, value.maxlen) if kind is deque else kind(items)
    if isinstance(value, dict):
        pairs = [(decode(key, known), decode(item, known)) for key, item in value.items()]
        value.clear()
        for key, item in pairs:
            value[key] = item
    return value


def _rebuilt(form: str, parts: tuple[Any, ...], known: Mapping[str, Holder]) -> Any:
    match form, parts:
        case "absent", ():
            return ABSENT
        case "known", (path,):
            return known[path].thing
        case "parameter", (values, requires_grad):
            return nn.Parameter(values, requires_grad)
        case "generator", (kind, state):
            Generator("", generator := _new_generator(kind, state)).set(None, state)
            return generator
        case "member", (name, member):
            return _class_named(name)[member]
        case "object", (name, items, attributes):
            return _new_object(_class_named(name), decode(items, known), decode(attributes, known))
    raise LookupError(form)


def _new_generator(kind: str, state: Any) -> Any:
    if kind == "Generator":
        return np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
    return (
        random.Random()
        if kind == "Random"
        else np.random.RandomState()
        if kind == "RandomState"
        else torch.Generator(kind)
    )


def _new_object(kind: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    """Builds an object from its items and attributes, without running its constructor."""
    base: Any = next(
        parent for parent in kind.__mro__ if parent.__module__ in ("builtins", "types", "collections")
    )
    made = base.__new__(kind, items) if base is tuple else base.__new__(kind)
    if base not in (tuple, object) and items:
        for item in items:
            base.append(made, item) if base is list else base.__setitem__(made, *item)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def _class_named(name: str) -> Any:
    """Looks among the classes that exist, so a checkpoint imports nothing. A notebook's latest definition wins."""
    found, pending, seen = None, [object], set()
    while pending:
        for kind in type.__subclasses__(pending.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                pending.append(kind)
                if name.endswith(kind.__name__) and _name_of(kind) == name and _can_be_rebuilt(kind):
                    found = kind
    if found is None:
        raise LookupError(name)
    return found
