"""Finds the paths in a config, makes them absolute, and keeps a run's folder out of its own data."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steadytrain.config.checking import locate
from steadytrain.config.components import Config
from steadytrain.errors import UsageError
from steadytrain.files.io import links_in
from steadytrain.files.trees import texts_in


def make_paths_absolute(config: Config) -> None:
    """Makes the data's paths and `init_from` absolute in `config`, so that the run resumes from any folder."""
    data: Any = config["data"] if isinstance(config.get("data"), dict) else {}
    places: list[tuple[Any, Any]] = [(data, "path"), (config, "init_from"), *_places(data, "valid_sets")]
    if str(data.get("_target_")).startswith("steadytrain.") and data.get("chat_template") != "plain":
        places.append((data, "chat_template"))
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
    """Returns a container and a key or index for each value in the map `data[key]`, whose values may be lists."""
    places: list[tuple[Any, Any]] = []
    for name, value in data[key].items() if isinstance(data.get(key), dict) else ():
        if isinstance(value, list):
            places += [(value, at) for at in range(len(value))]
        else:
            places.append((data[key], name))
    return places


def named_sources(config: Config) -> Iterator[tuple[str, Path]]:
    """Yields each setting that may name a file or folder which the run reads, with that path. It need not exist."""
    data_path = dict(texts_in(config.get("data"))).get(("path",))
    for keys, text in texts_in({key: config.get(key) for key in ("data", "model", "task", "init_from")}):
        if text and keys[-1] != "_target_" and "\0" not in text:
            path = os.path.expanduser(text)
            yield ".".join(keys), Path(path)
            if keys[:2] == ("data", "files") and data_path:
                folder = data_path if os.path.isdir(data_path) else os.path.dirname(data_path)
                yield ".".join(keys), Path(folder, path)


def refuse_folder_in_data(config: Config, run: Path) -> None:
    """Refuses a run folder that lies within the run's own data.

    The run's files would become data: its plots a class of images, or train.log a training file.
    """
    for key, path in named_sources(config):
        if not (key.startswith("data.") and os.path.isdir(path)):
            continue
        source, inside = path.resolve(), run.resolve()
        # A dataset that is given the whole project, as with root=., must already tell its files from all others.
        is_project = key != "data.path" and Path.cwd().is_relative_to(source)
        if is_project:
            continue
        reads_subfolders = getattr(
            locate("data._target_", config["data"].get("_target_")), "reads_subfolders", True
        )
        links = links_in(source) if key == "data.path" and reads_subfolders else ()
        places = [source, *(link.resolve() for link in links if link.is_dir())]
        if any(map(inside.is_relative_to, places)) if reads_subfolders else inside == source:
            elsewhere = shlex.quote(str(source.with_name(f"{source.name}_run")))
            raise UsageError(
                f"The run's folder, {run}, would lie within its own data: {key} is {source}. "
                f"Choose a folder outside that, as in run_dir={elsewhere}."
            )
