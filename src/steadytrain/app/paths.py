"""Makes the paths in a config absolute, so that its run resumes from any folder."""

import os
from typing import Any

from steadytrain.app.components import Config


def make_paths_absolute(config: Config) -> None:
    data: Any = config["data"] if isinstance(config.get("data"), dict) else {}
    places: list[tuple[Any, Any]] = [(data, "path"), (config, "init_from"), *_places(data, "valid_sets")]
    for node, key in places:
        if isinstance(path := node[key] if isinstance(node, list) else node.get(key), str):
            node[key] = os.path.abspath(os.path.expanduser(path))
    # A name in data.files is looked for in data.path first.
    folder = data.get("path") if isinstance(data.get("path"), str) else None
    folder = folder and (folder if os.path.isdir(folder) else os.path.dirname(folder))
    for node, key in _places(data, "files") if str(data.get("_target_")).startswith("steadytrain.") else ():
        path = os.path.expanduser(str(node[key]))
        if os.path.isfile(path) and not (folder and os.path.isfile(os.path.join(folder, path))):
            node[key] = os.path.abspath(path)


def _places(data: Config, key: str) -> list[tuple[Any, Any]]:
    """Of the values of a map, each of which may be a list."""
    places: list[tuple[Any, Any]] = []
    for name, value in data[key].items() if isinstance(data.get(key), dict) else ():
        if isinstance(value, list):
            places += [(value, at) for at in range(len(value))]
        else:
            places.append((data[key], name))
    return places
