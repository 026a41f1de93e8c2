"""Checks a config against the signatures and annotations of what it builds."""

import inspect
import logging
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from hydra.utils import get_object

from steadytrain.config.building import without_null_rate
from steadytrain.config.components import COMPONENTS, Config, built_nodes, entries
from steadytrain.contracts.settings import Natural, Positive, check_name
from steadytrain.errors import UsageError, refuse_if_deleted, suggest

_SETTINGS: dict[str, Any] = {
    "seed": Natural,
    "run_dir": str | None,
    "resume": str | None,
    "init_from": str | None,
    "init_skip": str | list[str] | None,
    "branch": str | None,
    "until": Natural | None,
    "saved_code": bool,
    "replay": str | None,
    "trust": bool,
}
_HYDRA_KEYS = {"_target_", "_partial_", "_convert_", "_recursive_", "_args_"}
_OPTIMIZERS_KEYS = ("match", "optimizer", "scheduler", "clip_norm")
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}


def check_config(config: Config, own_keys: Collection[str] = ()) -> None:
    """Refuses a resolved config that has an unknown key, a value of the wrong type, or parts that do not fit.

    This imports every `_target_`, but builds nothing. `own_keys` are top-level keys that the user has added.
    """
    if unknown := config.keys() - {*COMPONENTS, *_SETTINGS, *own_keys}:
        key = min(unknown)
        raise UsageError(
            f"Unknown key {key}: nothing uses it. {suggest(key, [*COMPONENTS, *_SETTINGS])}\n"
            "If your src/train.py reads it, give it a row in COMPONENTS, in steadytrain/config/components.py."
        )
    maps = {key: Mapping[Any, Any] | None for key, component in COMPONENTS.items() if component.is_map}
    for key, annotation in (_SETTINGS | maps).items():
        _check_value(key, config.get(key, False if annotation is bool else None), annotation)
    _check_entries(config)
    nodes = built_nodes(config)
    for key, (_, node) in nodes.items():
        if not isinstance(node, Mapping) or not node.get("_target_"):
            added = (
                f" Add the policy first, with +{key.replace('.', '=', 1)}."
                if key.startswith("policy.")
                else ""
            )
            raise UsageError(f"{key} has no _target_, so there is nothing to build.{added}")
    _check_fit(config)
    for key, (component, node) in nodes.items():
        if component is COMPONENTS["optimizer"]:
            node = without_null_rate(node)
            _check_value(f"{key}.lr", node.get("lr", 1), Positive)
        if component.settings:
            _check_arguments(key, node, component.settings, ())
        _check_node(key, node, component.passed)


def _check_entries(config: Config) -> None:
    for key in ("param_groups", "optimizers"):
        for name, entry in entries(config, key).items():
            _check_value(f"{key}.{name}", entry, Mapping[Any, Any])
            check_name(key, name)
    for name, entry in entries(config, "optimizers").items():
        if unknown := entry.keys() - set(_OPTIMIZERS_KEYS):
            key = min(unknown)
            raise UsageError(
                f"Unknown key optimizers.{name}.{key}. An entry has {', '.join(_OPTIMIZERS_KEYS)}; "
                f"the optimizer's own settings go in optimizers.{name}.optimizer."
            )
        _check_value(f"optimizers.{name}.clip_norm", entry.get("clip_norm"), Positive | None)


def locate(key: str, path: Any) -> Any:
    """Imports what the setting `key` names by its dotted path."""
    refuse_if_deleted(str(path), f"{key}={path}")
    hydras_log = logging.getLogger("hydra.utils")
    was_disabled, hydras_log.disabled = hydras_log.disabled, True  # It would report each error a second time.
    try:
        return get_object(path)
    except (ImportError, ValueError, AttributeError) as error:
        cause = error.__cause__
        missing = isinstance(cause, ModuleNotFoundError) and f"{path}.".startswith(f"{cause.name}.")
        if cause is not None and not missing and not isinstance(cause, AttributeError):
            raise cause from None  # the user's module failed while it was imported
        raise UsageError(
            f"{key}: cannot import '{path}'. Is it spelt right, and in src/ or the working folder?"
        ) from error
    finally:
        hydras_log.disabled = was_disabled


def _check_fit(config: Config) -> None:
    """Refuses a model or data whose `domain` is not the task's."""
    targets = {key: locate(f"{key}._target_", config[key]["_target_"]) for key in ("task", "model", "data")}
    wanted = getattr(targets["task"], "domain", None)
    for key in ("model", "data"):
        domain = getattr(targets[key], "domain", None)
        if wanted and domain and domain != wanted:
            raise UsageError(
                f"The {key} does not fit the task: {key} {targets[key].__name__} is for {domain}, "
                f"and task {targets['task'].__name__} for {wanted}. Choosing data= alone selects both to fit."
            )


def _check_node(key: str, node: Any, passed: Collection[str] = ()) -> None:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return
    if "_target_" in node:
        _check_arguments(key, node, locate(f"{key}._target_", node["_target_"]), passed)
    for name, child in node.items():
        _check_node(f"{key}.{name}", child)


def _check_arguments(key: str, node: Mapping[str, Any], target: Any, passed: Collection[str]) -> None:
    """Checks a node's keys and values against the signature of `target`, less the arguments in `passed`."""
    if not callable(target):
        raise UsageError(f"{key}._target_: '{node['_target_']}' is not a class or function.")
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:
        return
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    valid = parameters.keys() - set(passed)
    for name in node.keys() - _HYDRA_KEYS:
        if name in valid:
            annotation = _evaluated(parameters[name].annotation, target)
            _check_value(f"{key}.{name}", node[name], annotation, parameters[name].default)
        elif not takes_any:
            other_ways = f" For another class, start from optimizer=custom; to drop an experiment's key, add '~{key}.{name}'."
            raise UsageError(
                f"Unknown key {key}.{name}. {suggest(f'{key}.{name}', (f'{key}.{option}' for option in valid))}"
                + (other_ways if key == "optimizer" else "")
            )


def _evaluated(annotation: Any, target: Any) -> Any:
    """Evaluates one annotation of `target`, or returns `Any` if that fails.

    Each is evaluated alone, so that a name imported only for type checkers does not cost the others their checks.
    """
    if isinstance(annotation, type):
        return annotation
    target = inspect.unwrap(target)
    # A dataclass inherits fields from other modules.
    modules = (sys.modules.get(base.__module__) for base in getattr(target, "__mro__", [target]))
    names = ChainMap(*(vars(module) for module in modules if module))
    try:
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        return typing.get_type_hints(holder, {}, names, include_extras=True)["value"]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _check_value(key: str, value: Any, annotation: Any, default: Any = ...) -> None:
    if (value is None and default is None) or (isinstance(value, Mapping) and "_target_" in value):
        return
    if expected := _mismatch(value, annotation):
        raise UsageError(f"{key} must be {expected}, not {'null' if value is None else repr(value)}.")


def _mismatch(value: Any, annotation: Any) -> str | None:
    """Returns words for what the value should have been, or None if it fits. An unknown annotation allows any."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        broken = (
            rule.description for rule in arguments[1:] if hasattr(rule, "holds") and not rule.holds(value)
        )
        return _mismatch(value, arguments[0]) or next(broken, None)
    if origin is Literal:
        if value in arguments:
            return None
        choices = ", ".join(map(str, arguments))
        return f"one of {choices}" if len(arguments) > 1 else choices
    if origin in (typing.Union, types.UnionType):
        options = [
            _mismatch(value, option) for option in arguments if getattr(option, "__name__", "") != "Tensor"
        ]
        return None if None in options else " or ".join(filter(None, options))
    if origin in (list, Sequence, tuple):
        if not isinstance(value, list):
            return "a list"
        fixed = origin is tuple and ... not in arguments
        if fixed and len(value) != len(arguments):
            return f"a list of {len(arguments)} values"
        wrong = (
            _mismatch(item, arguments[index if fixed else 0]) for index, item in enumerate(value) if arguments
        )
        return next((f"a list with each value {expected}" for expected in wrong if expected), None)
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            return "a map"
        wrong = (_mismatch(item, arguments[1]) for item in value.values() if arguments)
        return next((f"a map with each value {expected}" for expected in wrong if expected), None)
    if isinstance(annotation, type) and annotation in _NAMES:
        return (
            None
            if type(value) is annotation or (annotation is float and type(value) is int)
            else _NAMES[annotation]
        )
    return None
