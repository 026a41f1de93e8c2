"""What a secret looks like, and how it is kept out of logs and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

SHORTEST = 4  # a shorter value would be found everywhere

# Names as `_snake_case` gives them. Only the ending counts, so password_file and tokenizer name no secret.
_ALWAYS_SECRET = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|authorization|(^|_)auth|^pwd|(^|db_|user_)pass"
    r"|(api|access|auth|secret|private|license|hf|hub|bearer|refresh)_?(key|token)s?)$"
)
# These also name a batch's field or a vocabulary's entry, as sort_key and pad_token do, so the value decides.
_PERHAPS_SECRET = re.compile(r"(^|_)(?<!target_)(?<!input_)(keys?|tokens?|pass|pat|pw|sig|signature)$")
_ORDINARY_VALUE = re.compile(
    r".{0,7}|\D{8,15}|.*[\s<\[].*|[/~.].*|.*/.*\.\w+"  # short; a few words; text or a special token; a path
    r"|[A-Za-z]{1,15}\d{0,4}([_.]([A-Za-z]{1,15}\d{0,4}|\d{1,4}))+|[A-Za-z]{1,15}\d?",  # an identifier
    re.DOTALL,
)
_GENERATED = r"(?=[\w.~+/=%-]*\d)[\w.~+/=%-]{16,}"
_INSIDE_TEXT = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("password", r"://[^\s/:@]*:(?!\d+[/?])([^\s@]+(?:@[^\s/@]+)*)@"),  # a port comes before a path
        ("token", rf"://(?![^@]*/)({_GENERATED}):?@"),
        ("token", rf"\b(?:[Bb]earer|Basic) ({_GENERATED})"),
        ("token", r"(?<![\w-])((?:hf_|gh[pos]_|github_pat_|glpat-|sk-(?:[a-z]+\d*-)?)[A-Za-z\d]{20}[\w-]*)"),
    )
]
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=(?=([^\s&;,'"]+))""")  # in a query, or a connection string
_INTERPOLATION = re.compile(r"\$\\?\{[^{}]*\}")  # Hydra escapes those in a sweep's overrides

_stand_ins: dict[str, str] = {}  # by each secret that this process has met


class Part(NamedTuple):
    """A secret within a longer text."""

    start: int
    end: int
    name: str


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()


def names_a_secret(name: str) -> bool:
    return _ALWAYS_SECRET.search(_snake_case(name)) is not None


def looks_generated(value: str) -> bool:
    return not _ORDINARY_VALUE.fullmatch(value)


def is_secret(name: str, value: str) -> bool:
    """Judges the value of a setting, a variable or a query's parameter, which has that name."""
    if value.lower() in ("true", "false", "null", "none"):
        return False
    if name == "token" and re.fullmatch(r"[\w.+/=-]{8,}", value):  # as the Hub's libraries call theirs
        return True
    is_suspect = _PERHAPS_SECRET.search(_snake_case(name)) is not None and looks_generated(value)
    return len(value) >= SHORTEST and (is_suspect or names_a_secret(name))


def secret_parts(text: str) -> Iterator[Part]:
    """Yields the secrets within a text, such as an address's password, in order. A `${...}` is none."""
    while (masked := _INTERPOLATION.sub(lambda found: "\0" * len(found[0]), text)) != text:
        text = masked
    parts = [Part(*found.span(1), name) for name, pattern in _INSIDE_TEXT for found in pattern.finditer(text)]
    parts += [
        Part(*found.span(2), found[1]) for found in _ASSIGNMENT.finditer(text) if is_secret(*found.groups())
    ]
    reached = 0
    for part in sorted(parts):
        if part.start >= reached and "\0" not in text[part.start : part.end]:
            reached = part.end
            yield part


def keep_secret(value: str, stand_in: str) -> None:
    """From now on, `redacted` shows the stand-in in the value's place."""
    if len(value) >= SHORTEST:
        _stand_ins[value] = _stand_ins[repr(value)[1:-1]] = stand_in


def known_secrets() -> list[str]:
    return list(_stand_ins)


def replace_each(text: str, replacements: Mapping[str, str]) -> str:
    """In one pass and the longest first, so that no replacement is replaced in turn."""
    present = sorted((old for old in replacements if old in text), key=len, reverse=True)
    return (
        re.sub("|".join(map(re.escape, present)), lambda found: replacements[found[0]], text)
        if present
        else text
    )


def without_known_secrets(text: str) -> str:
    return replace_each(text, _stand_ins)


def redacted(text: str) -> str:
    """For a message. It also blanks what only looks like a secret, since users' code may have its own."""
    text = without_known_secrets(text)
    for start, end, _ in reversed(list(secret_parts(text))):
        text = f"{text[:start]}***{text[end:]}"
    return text


def redacted_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {name: redacted(value) if isinstance(value, str) else value for name, value in entries.items()}
