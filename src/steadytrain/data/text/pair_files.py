"""Sentence pairs in users' files: two aligned ones, or one with a tab in each line."""

import re
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from steadytrain.data.locating import chosen_names, find_splits, named_outright, visible_files
from steadytrain.data.text.reading import read_lines
from steadytrain.errors import UsageError
from steadytrain.files.limits import PAIR_CHARACTERS

Pair = tuple[str, str]
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def find_pair_files(path: Path | None, files: Mapping[str, Any] | None, sides: Pair) -> dict[str, list[Path]]:
    """Returns each split's two aligned files, or its one file of pairs. `sides` mark the names, as "en" and "de"."""
    expected = f"a folder with train.{sides[0]}, train.{sides[1]} and valid files, or one file of tab-separated pairs"
    if named := named_outright(path, files, expected):
        if odd := [split for split, paths in named.items() if len(paths) > 2]:
            raise UsageError(f"data.files.{odd[0]} takes a file of pairs, or a source and a target file.")
        if len(named["train"]) == 2 and "valid" not in named:
            raise UsageError("data.files.valid is missing: only a file of pairs is split.")
        return named
    folder = Path(str(path)).expanduser()
    present = visible_files(folder)
    marks = (test for test in (_has_suffix, _has_word) if any(test(sides[0], path) for path in present))
    has_mark = next(marks, None)
    if has_mark is None and any(_has_suffix("tsv", path) for path in present):
        tabbed = find_splits(folder, "{}.tsv", partial(_has_suffix, "tsv"), files)
        return {split: [file] for split, file in tabbed.items()}
    try:
        sources, targets = (_find_side(folder, files, sides, at, has_mark or _has_suffix) for at in (0, 1))
    except UsageError as error:
        raise UsageError(f"{error} data.source and data.target name the two endings.") from error
    if sources.keys() != targets.keys():
        raise UsageError(f"{(sources | targets)['test']} has no counterpart in the other language.")
    return {split: [sources[split], targets[split]] for split in sources}


def _find_side(folder: Path, files: Any, sides: Pair, at: int, has_mark: Any) -> dict[str, Path]:
    chosen = chosen_names(files)
    whole = {split: names[at] for split, names in chosen.items() if len(names) == 2}
    stems = {
        split: re.sub(rf"\.({'|'.join(map(re.escape, sides))})$", "", names[0])
        for split, names in chosen.items()
    }

    def accepts(path: Path) -> bool:
        return has_mark(sides[at], path) or any(path.name == Path(name).name for name in whole.values())

    return find_splits(folder, f"{{}}.{sides[at]}", accepts, stems | whole, warn=at == 0)


def _has_suffix(suffix: str, path: Path) -> bool:
    name = path.name.removesuffix(".gz")
    return name.endswith(f".{suffix}") or name.removesuffix(".txt").endswith(f".{suffix}")


def _has_word(word: str, path: Path) -> bool:
    """Returns whether a file's name has this word, as OpenNMT's src-train.txt has "src"."""
    return word.lower() in re.split(r"[\W_]+", path.name.lower())


def read_pairs(paths: list[Path], encoding: str) -> Iterator[Pair]:
    """Yields (source, target) pairs from two aligned files, or from one tab-separated file."""
    return _aligned(paths[0], paths[1], encoding) if len(paths) == 2 else _tabbed(paths[0], encoding)


def _aligned(source: Path, target: Path, encoding: str) -> Iterator[Pair]:
    counts, surplus = [0, 0], False
    for pair in zip_longest(*(read_lines(path, encoding, PAIR_CHARACTERS) for path in (source, target))):
        counts = [count + (side is not None) for count, side in zip(counts, pair, strict=True)]
        if None in pair:
            surplus = surplus or any(side and side.strip() for side in pair)
        else:
            yield pair[0], pair[1]
    if surplus:
        raise UsageError(
            f"{source} has {counts[0]} lines and {target} has {counts[1]}, so line {min(counts) + 1} "
            "has no partner. Line n of one file must translate line n of the other."
        )


def _tabbed(path: Path, encoding: str) -> Iterator[Pair]:
    """Yields the first two columns of each line. Further columns, such as a credit, are ignored."""
    cells = (
        cell
        for line in read_lines(path, encoding, PAIR_CHARACTERS)
        for cell in line.split("\t")
        if cell.strip()
    )
    is_all_quoted = all(map(_QUOTED.fullmatch, cells))
    numbered = total = 0
    for number, line in enumerate(read_lines(path, encoding, PAIR_CHARACTERS), 1):
        if line.strip():
            source, *others = (_unquoted(cell, is_all_quoted) for cell in line.split("\t"))
            if not others:
                raise UsageError(
                    f"{path}, line {number} has no tab. Each line must be a source, a tab and a target."
                )
            numbered, total = numbered + (len(others) > 1 and source.strip().isdigit()), total + 1
            yield source, others[0]
    if 2 * numbered > total:
        raise UsageError(
            f"The first column of {path} holds numbers. The source and the target must come first."
        )


def _unquoted(cell: str, is_all_quoted: bool) -> str:
    """Removes a cell's quotation marks only if they are surely a spreadsheet's: a sentence may be a quotation."""
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted and (is_all_quoted or '""' in quoted[1]) else cell


def is_held_out(pair: Pair) -> bool:
    """Returns True for about a tenth of pairs. It goes by the source, so a sentence's translations stay together."""
    return zlib.crc32(" ".join(pair[0].casefold().split()).encode()) % 10 == 0
