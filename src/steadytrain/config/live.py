"""Live objects: those that `fit` is given in place of config nodes. A run's folder holds only their descriptions."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

from steadytrain.config.components import Config
from steadytrain.errors import UsageError

Objects = Mapping[str, Any]  # by their keys in the config, such as "data.train"

MARK = "_live_"  # the key that marks a node of a saved config as a description


class _Held:
    """Carries an object through Hydra's `instantiate`, which would copy or convert it."""

    def __init__(self, content: Any, description: Config) -> None:
        self.content, self.description = content, description

    def __deepcopy__(self, memo: Any) -> "_Held":
        return self


def unwrap(held: _Held) -> Any:
    """Returns the live object. This is the `_target_` of each node that `node_of` makes."""
    return held.content


def node_of(content: Any, description: Config) -> Config:
    """Returns a config node that instantiates to `content` itself, and is saved as `description`."""
    return {"_target_": f"{__name__}.unwrap", "held": _Held(content, description)}


def content_of(node: Mapping[str, Any]) -> Any:
    """Returns the live object that a node carries, or None."""
    return node["held"].content if isinstance(node.get("held"), _Held) else None


def put(config: Config, key: str, node: Any) -> None:
    """Sets a live object's node at a dotted key, and makes any parents that are missing."""
    *parents, last = key.split(".")
    if parents[:1] == ["data"] and "train" not in config["data"]:
        raise UsageError(
            f"{key[5:]} is a dataset, which needs data=dataset, not {config['data']['_target_']}."
        )
    for name in parents:
        config[name] = config.get(name) or {}
        config = config[name]
    config[last] = node


def described(node: Any) -> Any:
    """Returns a config in which each live object is replaced by its description."""
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("held"), _Held):
        return node["held"].description
    return {key: described(child) for key, child in node.items()}


def descriptions(node: Any, prefix: str = "") -> dict[str, Config]:
    """Returns the descriptions of live objects in a saved config, by dotted key."""
    if not isinstance(node, dict):
        return {}
    if MARK in node:
        return {prefix[:-1]: node}
    return {
        key: description
        for name, child in node.items()
        for key, description in descriptions(child, f"{prefix}{name}.").items()
    }


def objects_in(node: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the live objects that a config carries, by dotted key."""
    if not isinstance(node, dict):
        return {}
    if (content := content_of(node)) is not None:
        return {prefix[:-1]: content}
    return {
        key: found
        for name, child in node.items()
        for key, found in objects_in(child, f"{prefix}{name}.").items()
    }


def not_given(keys: Iterable[str], function: str) -> UsageError:
    """Returns the error that asks for the live objects at `keys` to be passed to `function` again."""
    keywords = dict.fromkeys(
        "policies" if key.startswith("policy.") else key.removeprefix("data.").partition(".")[0]
        for key in keys
    )
    return UsageError(
        "This run was trained on live objects, which its folder does not hold. Pass them again, in Python: "
        f"steadytrain.{function}(..., {', '.join(f'{keyword}=...' for keyword in keywords)})"
    )


def nodes_in(config: Config) -> dict[str, Config]:
    """Returns the nodes that carry a config's live objects, by key."""
    return {key: reduce(getitem, key.split("."), config) for key in objects_in(config)}
