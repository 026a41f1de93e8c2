"""Helps src/train.py to build components: passes runtime arguments, and puts the config key in errors."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hydra.errors import InstantiationException

from steadytrain.errors import UsageError


def call(factory: partial[Any], key: str, offered: Mapping[str, Any]) -> Any:
    """Calls a partial from `instantiate`, adding each `offered` value that the constructor has a parameter for.

    A parameter keeps the value that the config gives it, or a default other than None. `key` is for messages.
    """
    arguments, parameters = {}, inspect.signature(factory.func).parameters
    if "params" in offered and not parameters.keys() & offered.keys():  # the class has another name for it
        factory = partial(factory, offered["params"])
    for name, parameter in parameters.items():
        configured = factory.keywords.get(name)
        if name in offered and configured is None and parameter.default in (None, parameter.empty):
            arguments[name] = offered[name]
        elif name in offered and name.endswith("vocab_size") and configured not in (None, offered[name]):
            raise UsageError(f"{key}.{name} is {configured}, but the data's vocabulary has {offered[name]}.")
    try:
        inspect.signature(factory.func).bind(*factory.args, **factory.keywords | arguments)
    except TypeError as error:
        raise UsageError(f"{key}: {error}. Add it with +{key}.NAME=VALUE.") from None
    return factory(**arguments)


def without_null_rate(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's node without its `lr` if that is null, so that the class's default applies."""
    return {key: value for key, value in optimizer.items() if (key, value) != ("lr", None)}


@contextmanager
def errors_named(key: str) -> Iterator[None]:
    """Returns a context that unwraps Hydra's errors, and adds `key` to a policy's or an optimizer's refusal."""
    try:
        yield
    except InstantiationException as error:
        # A nested constructor failed: show its own error, not Hydra's wrapping.
        raise error.__cause__ or UsageError(f"{key}: {error}") from None
    except UsageError as error:
        if key.startswith("policy.") and not str(error).startswith(key):
            raise UsageError(f"{key}: {error}") from error
        raise
    except ValueError as error:
        if key.endswith("optimizer") and str(error).startswith("Invalid"):  # torch's own range checks
            raise UsageError(f"{key}: {error}") from error
        raise
