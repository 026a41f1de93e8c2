"""Keeps secrets out of all that is stored. Each one lives in the environment, and configs have `${oc.env:NAME}` for it.

A secret that was typed, or written in a config file, is moved into the environment before anything can write it down.
"""

import json
import os
import re
from functools import cache
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override

from steadytrain.errors import UsageError
from steadytrain.files.redaction import (
    SHORTEST,
    is_secret,
    keep_secret,
    names_a_secret,
    replace_each,
    secret_parts,
)
from steadytrain.files.trees import texts_in

Keys = tuple[str, ...]

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_WITH_DEFAULT = re.compile(r"""\$\{oc\.env:(\w+),\s*['"]?([^${}'"]+)['"]?\}""")
# This is broad, since a wrong guess costs nothing for a value that already comes from the environment.
# It does not match tokenizer or batch_tokens.
_SECRET_WORD = re.compile(
    r"(?i:secret|passw(or)?d|passphrase|(keys?|token|(?<![a-z])pass)(?![a-z]))|([Kk]ey|[Tt]oken)(?=[A-Z])"
)
_has_secret_word = cache(_SECRET_WORD.search)  # asked again for each file of a run's code

# These are skipped, since `hide_in_overrides` has cleaned the overrides before Hydra copies them here.
_COPIES_OF_OVERRIDES = (("hydra", "overrides"), ("hydra", "job", "override_dirname"))


def secrets_in_environment() -> dict[str, str]:
    """Returns the variables that are named like secrets."""
    return {name: os.environ[name] for name in os.environ if _has_secret_word(name)}


def variables_in(config: Any) -> list[str]:
    """Returns the names of the environment variables from which a saved config takes its secrets."""
    return list(dict.fromkeys(name for _, text in texts_in(config) for name in _REFERENCE.findall(text)))


def without_variable_names(value: Any) -> Any:
    """Returns a value with the names in its `${oc.env:NAME}` blanked, so that renaming a variable is no change."""
    if isinstance(value, dict):
        return {name: without_variable_names(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(without_variable_names, value))
    return _REFERENCE.sub("${oc.env:}", value) if isinstance(value, str) else value


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _move_to_environment(value: str, keys: Keys) -> str:
    """Puts a secret in a variable named for its keys, and returns a reference to that. It overwrites no variable."""
    variable = first = re.sub(r"[^A-Z\d]+", "_", "_".join(("SECRET", *keys)).upper())
    number = 1
    while os.environ.setdefault(variable, value) != value:
        variable = f"{first}_{(number := number + 1)}"
    keep_secret(value, _reference(variable))
    return _reference(variable)


def _exported_keys() -> dict[str, str]:
    """Returns a reference for each key or token in the environment, which a shell may have put anywhere."""
    exported = secrets_in_environment().items()
    # Only long values with a digit count, since a password that is a plain word would also match ordinary text.
    return {
        value: _reference(name)
        for name, value in exported
        if len(value) >= 12 and re.search(r"\d", value) and value[0] != "/" and is_secret(name, value)
    }


def _name_in(entries: list[Any], at: int) -> str:
    """Returns a list entry's name: the option before it, as in `[--password, VALUE]`, or else its index."""
    follows_option = at > 0 and str(entries[at - 1]).startswith("--") and "=" not in entries[at - 1]
    return entries[at - 1][2:] if follows_option and not str(entries[at]).startswith("--") else str(at)


def _with_references(node: Any, keys: Keys, exported: dict[str, str]) -> Any:
    """Returns plain values with each secret among them moved to the environment."""
    if keys in _COPIES_OF_OVERRIDES:
        return node
    if isinstance(node, dict):
        return {name: _with_references(child, (*keys, str(name)), exported) for name, child in node.items()}
    if isinstance(node, list):
        return [
            _with_references(child, (*keys, _name_in(node, at)), exported) for at, child in enumerate(node)
        ]
    if type(node) is int and len(str(node)) >= SHORTEST and names_a_secret(keys[-1]):
        return f"${{oc.decode:{_move_to_environment(str(node), keys)}}}"
    if not isinstance(node, str) or keys[-1] == "_target_" or len(node) < SHORTEST:
        return node
    name = next(key for key in reversed(keys) if not key.isdigit())

    def if_secret(value: str, variable: str = "") -> str:
        if any(is_secret(label, value) for label in (name, variable, *filter(names_a_secret, keys))):
            return _move_to_environment(value, keys)
        return value

    def with_safe_default(found: re.Match[str]) -> str:
        default = if_secret(found[2], variable=found[1])
        return found[0] if default == found[2] else f"${{oc.env:{found[1]},{default}}}"

    text = replace_each(node, exported)
    text = _WITH_DEFAULT.sub(with_safe_default, text) if "${" in text else if_secret(text)
    for start, end, part in reversed(list(secret_parts(text))):
        text = text[:start] + _move_to_environment(text[start:end], (*keys, part)) + text[end:]
    return text


def hide_in_overrides(overrides: list[str], saved: Any = None) -> list[str]:
    """Returns a command's overrides with a reference for each secret. Hydra stores them in many places.

    A setting that was a secret in the `saved` config is one again, whatever it looks like.
    """
    parser, exported = OverridesParser.create(), _exported_keys()
    were_secret = {keys for keys, text in texts_in(saved) if _REFERENCE.fullmatch(text)}

    def made_safe(value: Any, keys: Keys) -> Any:
        if keys in were_secret and isinstance(value, str) and "${" not in value:
            return _move_to_environment(value, keys)
        return _with_references(value, keys, exported)

    def hidden(word: str) -> str:
        try:
            override = parser.parse_override(word)
        except HydraException:  # Hydra will refuse it, before anything is written
            return word
        key = word.partition("=")[0]
        if override.is_choice_sweep():
            values = [
                parser.parse_override(f"{key}={choice}").value()
                for choice in override.sweep_string_iterator()
            ]
        else:
            values = [] if override.is_sweep_override() else [override.value()]
        safe = [made_safe(value, tuple(override.key_or_group.split("."))) for value in values]
        is_guess = not names_a_secret(key.rpartition(".")[2])
        if is_guess and len(set(map(repr, without_variable_names(safe)))) < len(set(map(repr, values))):
            raise UsageError(
                f"The values of {key} look like secrets, which are not stored, so its jobs could not be told apart. "
                f"Put each in a variable, and sweep those: '{key}=${{oc.env:FIRST}},${{oc.env:SECOND}}'. "
                "If they are none, rename the setting."
            )
        return word if repr(safe) == repr(values) else f"{key}={','.join(map(_in_hydras_grammar, safe))}"

    return list(map(hidden, overrides))


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_in_hydras_grammar(child)}" for name, child in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_grammar, value))}]"
    if isinstance(value, str):
        return value if _REFERENCE.fullmatch(value) else QuotedString(value, Quote.single).with_quotes()
    return repr(value) if isinstance(value, float) else json.dumps(value)


class Secrets:
    """The secrets of one config. The constructor replaces them in `cfg` with references, and has logs redact them."""

    def __init__(self, cfg: DictConfig | None = None) -> None:
        self._exported, given = _exported_keys(), {} if cfg is None else OmegaConf.to_container(cfg)
        self._unresolved = _with_references(given, (), self._exported)
        _update(cfg, given, self._unresolved)
        self._references: dict[str, str] = {}  # by the secret that each stands for
        for keys, text in texts_in(self._unresolved):
            values = {name: os.environ[name] for name in _VARIABLE.findall(text) if os.environ.get(name)}
            expanded = replace_each(text, {_reference(name): value for name, value in values.items()})
            for name, value in values.items():
                parts = [
                    whole[start:end] for whole in (expanded, value) for start, end, _ in secret_parts(whole)
                ]
                for part in (held := [part for part in parts if part in value]):
                    keep_secret(part, "***")
                if held or any(_has_secret_word(label) or is_secret(label, value) for label in (name, *keys)):
                    self._references[value] = _reference(name)
        for value, reference in (self._exported | self._references).items():
            keep_secret(value, reference)

    def hidden_in(self, config: Any) -> Any:
        """Returns the resolved config, with a reference in the place of each secret."""
        # The second pass is for what no config text had: the output of a resolver, or a field of an object given to `fit`.
        return _with_references(self._hide(config, self._unresolved), (), self._exported)

    def _hide(self, node: Any, source: Any) -> Any:
        """Returns a resolved node with its secrets replaced. `source` is the same node before it was resolved."""
        if isinstance(node, dict):
            return {
                name: self._hide(node[name], source.get(name) if isinstance(source, dict) else source)
                for name in node
            }
        if isinstance(node, list):
            sources = source if isinstance(source, list) else [source] * len(node)
            return [self._hide(*pair) for pair in zip(node, sources, strict=True)]
        if not (isinstance(source, str) and "${" in source):
            return node
        if not isinstance(node, str):  # a number, say, from `oc.decode`
            return f"${{oc.decode:{self._references[str(node)]}}}" if str(node) in self._references else node
        # The unresolved text is safer than a search: a short password may also be in a user or host name.
        in_place = replace_each(source, {reference: value for value, reference in self._references.items()})
        return source if in_place == node else replace_each(node, self._references)


def _update(cfg: Any, old: Any, new: Any) -> None:
    """Writes into `cfg` the values in which its plain copy `new` differs from its plain copy `old`."""
    for name in old if isinstance(old, dict) else range(len(old)):
        if isinstance(old[name], dict | list):
            if old[name] != new[name]:
                _update(cfg[name], old[name], new[name])
        elif isinstance(new[name], str) and old[name] != new[name]:
            with flag_override(cfg, "readonly", False):
                cfg[name] = new[name]
