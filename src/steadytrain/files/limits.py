"""Size limits on input, far above real use, and readers that enforce them quickly and in little memory."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from steadytrain.errors import UsageError

CONFIG_BYTES = 4 * 2**20
CONFIG_VALUES = 100_000  # with each YAML alias counted as what it stands for
JSON_BYTES = 64 * 2**20  # run.json, a manifest, and their like
LINE_BYTES = 4 * 2**20  # of metrics.jsonl
MEDIA_LINE_BYTES = 256 * 2**20  # of media.jsonl
DOCUMENT_CHARACTERS = 64 * 2**20  # of a line of JSON Lines
PAIR_CHARACTERS = 2**20  # of a line of sentence pairs
IMAGE_SIDE = 4096  # data.size
DEPTH = 32  # of nested lists and maps
SWEEP_JOBS = 10_000
SOURCE_BYTES = 2**20  # of a file in a run's code/
CODE_BYTES = 20 * 2**20  # of all files of one version there

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class LimitError(UsageError):
    """Input is past one of this module's limits."""

    def __init__(self, source: Any, excess: str) -> None:
        super().__init__(source, excess)

    def __str__(self) -> str:
        return "{} is past a limit: {}.".format(*self.args)


def too_deep(source: Any) -> LimitError:
    """Returns the error for input that is nested more than `DEPTH` levels deep."""
    return LimitError(source, f"it is nested more than {DEPTH} levels deep")


def read_limited(path: Path, most: int) -> str:
    """Returns the text of a UTF-8 file. Raises `LimitError` if it has more than `most` bytes."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # a live run may have put another file at the path by now
        if size > most:
            raise LimitError(path, f"it is larger than {most // 2**20} MB")
        return file.read(size + 1).decode("utf-8-sig")


def parse_json(text: str | bytes, source: Any) -> Any:
    """Parses JSON. Raises `LimitError`, naming `source`, if it is nested more than `DEPTH` levels deep."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(source) from None
    level = [value]
    for _ in range(DEPTH + 1):
        nested = [
            node.values() if isinstance(node, dict) else node
            for node in level
            if isinstance(node, dict | list)
        ]
        if not nested:
            return value
        level = [child for children in nested for child in children]
    raise too_deep(source)


def read_yaml_text(path: Path) -> str:
    """Returns the text of a YAML file, once it has passed `check_yaml`."""
    text = read_limited(path, CONFIG_BYTES)
    check_yaml(text, path)
    return text


def parse_yaml(checked: str) -> Any:
    """Parses text that has passed `check_yaml`.

    This is several times as fast as OmegaConf, and gives the same values for a file that OmegaConf wrote.
    """
    return yaml.load(checked, _LOADER)


def check_yaml(text: str, source: Any) -> None:
    """Raises `LimitError` if the YAML is too long, too deep, or has too many values once its aliases are expanded.

    It counts the parser's events, since a few nested aliases can make building the values take for ever.
    """
    if len(text) > CONFIG_BYTES:
        raise LimitError(source, f"it is larger than {CONFIG_BYTES // 2**20} MB")
    values, depths = 0, [0]  # the deepest level within each open list or map
    opened: list[tuple[str | None, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}  # each anchor's count of values, and its height
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            depths.append(len(opened))
            anchors[event.anchor] = 1, DEPTH + 1  # an alias to it from within would never end
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), deepest = opened.pop(), depths.pop()
            anchors[anchor], depths[-1] = (values - before, deepest - len(opened)), max(depths[-1], deepest)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (1, 0))
            values, depths[-1] = values + size - 1, max(depths[-1], len(opened) + height)
        values += isinstance(event, yaml.NodeEvent)
        if depths[-1] > DEPTH:
            raise too_deep(source)
        if values > CONFIG_VALUES:
            raise LimitError(source, f"it holds more than {CONFIG_VALUES:,} keys and values")
