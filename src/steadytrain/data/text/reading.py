"""Reads text files, as people save them, in chunks of clean text: NFC, with "\\n" ending every line."""

import codecs
import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from steadytrain.errors import UsageError, suggest
from steadytrain.files.limits import DOCUMENT_CHARACTERS, LimitError

CHUNK_BYTES = 2**20
_SIGNATURES = {
    b"version https://git-lfs.": "is a Git LFS pointer, not the data. Run 'git lfs pull' in its repository.",
    b"PK\x03\x04": "is a zip archive or an Office document. Unpack it, or save it as plain text.",
    b"PAR1\x15": "is Parquet, not text. For conversations use data=chat, and for a table data=table.",
    b"%PDF-": "is a PDF. Save it as plain text.",
    b"\xfd7zXZ": "is compressed with xz. Unpack it; only gzip is read directly.",
    b"BZh91AY": "is compressed with bzip2. Unpack it; only gzip is read directly.",
}
# The keys of each form of record that data=chat reads.
_CHAT_FORMS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
_BINARY = (
    "holds a NUL byte, so it is a binary file. Give a plain text file; "
    "for UTF-16 without a byte-order mark, set data.encoding=utf-16-le."
)


def read_text(
    path: Path, encoding: str = "utf-8", chunk_bytes: int = CHUNK_BYTES, encoding_key: str = "data.encoding"
) -> Iterator[str]:
    """Yields a plain or gzipped file as chunks of clean text. Raises `UsageError` if it is blank or unreadable.

    `encoding_key` is the setting or option that an error message tells the user to change.
    """
    try:
        with path.open("rb") as file:
            compressed = file.read(2) == b"\x1f\x8b"
        with gzip.open(path) if compressed else path.open("rb") as stream:
            blank = True
            for text in decode(stream, str(path), encoding, chunk_bytes, encoding_key):
                blank = blank and text.isspace()
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if blank:
        raise UsageError(f"{path} is empty. Give a file with text in it.")


def decode(
    stream: io.BufferedIOBase,
    name: str,
    encoding: str = "utf-8",
    chunk_bytes: int = CHUNK_BYTES,
    encoding_key: str = "data.encoding",
) -> Iterator[str]:
    """Yields a stream of bytes as chunks of clean text, which join to the same text whatever `chunk_bytes` is.

    A byte-order mark overrides `encoding`. Binary content raises a `UsageError` that calls the stream `name`.
    """
    data = stream.read(64)
    for signature, problem in _SIGNATURES.items():
        if data.startswith(signature):
            raise UsageError(f"{name} {problem}")
    if (marked := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32"):  # by a byte-order mark
        encoding = marked.removesuffix("-sig")
    try:
        decoder = codecs.getincrementaldecoder(encoding)()
    except LookupError as error:
        raise UsageError(f"{encoding_key}: '{encoding}' is not an encoding. Try utf-8 or cp1252.") from error
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, held, ended = 1, "", True
    while True:
        try:
            text = newlines.decode(decoder.decode(data, final=not data), final=not data)
        except UnicodeError as error:
            if b"\0" in data and "16" not in encoding:
                raise UsageError(f"{name} {_BINARY}") from error
            if isinstance(error, UnicodeDecodeError):
                line += newlines.decode(error.object[: error.start].decode(encoding, "ignore"), True).count(
                    "\n"
                )
            raise UsageError(
                f"{name}, line {line}: the bytes are not {encoding.upper()}. Save the file as UTF-8, "
                f"or name its encoding, such as {encoding_key}=cp1252."
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UsageError(f"{name}, line {line}: {_BINARY}")
        line += text.count("\n")
        # Joined files carry byte-order marks in the middle too.
        text = held + text.replace("\ufeff", "")
        cut = _last_starter(text) if data else len(text)
        text, held = unicodedata.normalize("NFC", text[:cut]), text[cut:]
        if text:
            ended = text.endswith("\n")
            yield text
        if not data:
            break
        data = stream.read(chunk_bytes)
    if not ended:
        yield "\n"


def _last_starter(text: str) -> int:
    """Returns the index of the last character that cannot join the one before it under NFC."""
    for index in range(len(text) - 1, 0, -1):
        character = text[index]
        if not unicodedata.category(character).startswith("M") and not "\u1160" <= character <= "\u11ff":
            return index
    return 0


def is_json_lines(path: Path) -> bool:
    """Returns whether the file's name ends in .jsonl or .ndjson, with or without .gz."""
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def refuse_json(path: Path, encoding: str, field: str | None, chat_command: str) -> None:
    """Raises for a JSON file of conversations, and for any other whose keys and braces would be trained on."""
    if not (is_json_lines(path) or ".json" in map(str.lower, path.suffixes)):
        return
    opening = "".join(islice(read_text(path, encoding, 2**16), 2))
    keys = set(re.findall(r'"(\w+)"\s*:', opening.lower()))
    form = next(filter(keys.issuperset, _CHAT_FORMS), None)
    if form and (field or "text").lower() not in keys:
        raise UsageError(
            f"{path} holds conversations, as records with {' and '.join(map(repr, form))}, which data=text "
            f"cannot read. To fine-tune a chat model on them:\n  {chat_command}"
        )
    if opening.lstrip().startswith("["):
        raise UsageError(
            f"{path} is one JSON array, whose keys and braces would be trained on. Write it as JSON Lines, "
            'with a line such as {"text": "..."} for each record, to a file that ends in .jsonl.'
        )
    if field is None:
        raise UsageError(
            f"{path} is JSON, whose keys and braces would be trained on. "
            "If it has an object on each line, name the field that holds the text, as in data.text_field=text."
        )


def read_documents(path: Path, encoding: str, field: str, ending: str) -> Iterator[str]:
    """Yields, in chunks of clean text, the `field` of each line of a JSON Lines file with `ending` after it."""
    gathered, size = [], 0
    for number, line in enumerate(read_lines(path, encoding, DOCUMENT_CHARACTERS), 1):
        text = _field_of(line, field, f"{path}, line {number}") if line.strip() else ""
        # Escapes may spell what the reader would have cleaned.
        text = re.sub("[\0\ufeff\ud800-\udfff]", "", re.sub(r"\r\n?", "\n", text))
        if text.strip():
            gathered.append(unicodedata.normalize("NFC", text).removesuffix("\n") + ending)
            size += len(text)
        if size >= CHUNK_BYTES:
            yield "".join(gathered)
            gathered, size = [], 0
    yield from filter(None, ["".join(gathered)])


def _field_of(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{place} is not JSON ({getattr(error, 'msg', 'too deep')}). Each line must be one object."
        ) from error
    if not isinstance(record, dict) or field not in record:
        nearest = suggest(field, record) if isinstance(record, dict) else ""
        raise UsageError(f"{place} has no field '{field}'. Name the text's in data.text_field. {nearest}")
    if not isinstance(record[field], str | None):
        raise UsageError(f"{place}: '{field}' holds a {type(record[field]).__name__}, not text.")
    return record[field] or ""


def read_lines(path: Path, encoding: str, longest: int) -> Iterator[str]:
    """Yields a file's lines, and refuses one of more than `longest` characters before it has read all of that."""

    def limited(chunks: Iterable[str]) -> Iterator[str]:
        number, length = 1, 0  # of the line in hand
        for chunk in chunks:
            lengths = list(map(len, chunk.split("\n")))
            lengths[0] += length
            if max(lengths) > longest:
                place = f"{path}, line {number + lengths.index(max(lengths))},"
                raise LimitError(place, f"it is longer than {longest:,} characters")
            number, length = number + len(lengths) - 1, lengths[-1]
            yield chunk

    return lines(limited(read_text(path, encoding)))


def lines(chunks: Iterable[str]) -> Iterator[str]:
    """Yields the lines in chunks of text, split only at "\\n". Text after the last "\\n" is dropped."""
    begun: list[str] = []
    for chunk in chunks:
        *whole, rest = chunk.split("\n")
        for end in whole:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)
