"""Keeps `${oc.env:...}` in the saved config wherever it gives a secret, so that a resume reads the environment again."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from omegaconf import DictConfig, OmegaConf

from steadytrain.redaction import keep_secret

_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)""")
# Not tokenizer or batch_tokens.
_SECRET = re.compile(
    r"(?i:secret|passw(or)?d|passphrase|(keys?|token|(?<![a-z])pass)(?![a-z]))|([Kk]ey|[Tt]oken)(?=[A-Z])"
)
_names_a_secret = cache(_SECRET.search)  # asked again for each file of a run's code


def secrets_in_environment() -> list[str]:
    return [os.environ[name] for name in os.environ if _names_a_secret(name)]


def _texts(node: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(node, str):
        yield keys, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(child, (*keys, str(name)))


class Secrets:
    """Those of one config. From here on, they are also kept out of the logs."""

    def __init__(self, cfg: DictConfig | None = None) -> None:
        self._unresolved = {} if cfg is None else OmegaConf.to_container(cfg)
        self._references = {
            os.environ[variable]: f"${{oc.env:{variable}}}"
            for keys, text in _texts(self._unresolved)
            for variable in _VARIABLE.findall(text)
            if os.environ.get(variable) and any(map(_SECRET.search, (variable, *keys)))
        }
        for value, reference in self._references.items():
            keep_secret(value, reference)

    def hidden_in(self, config: Any) -> Any:
        """The resolved config, with a reference in the place of each secret."""
        return self._hide(config, self._unresolved) if self._references else config

    def _hide(self, node: Any, source: Any) -> Any:
        """`source` is what stood in its place before it was resolved."""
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
        if not isinstance(node, str):  # decoded
            return f"${{oc.decode:{self._references[str(node)]}}}" if str(node) in self._references else node
        values = "|".join(map(re.escape, sorted(self._references, key=len, reverse=True)))
        return re.sub(values, lambda found: self._references[found[0]], node)
