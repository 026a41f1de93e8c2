"""Recognises secrets, such as passwords and API keys, and keeps them out of logs and messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

SHORTEST = 4  # a shorter value would be found everywhere

# Names as `_snake_case` gives them. Only the ending counts, so password_file and tokenizer name no secret.
_ALWAYS_SECRET = re.compile(
    r"(secrets?|passw(or)?ds?|passphrase|credentials?|cookies?|authorization|(^|_)auth|(^|db_|user_)pass|_pwd"
    r"|(api|access|auth|secret|private|license|account|service|client|app|subscription|bearer|refresh"
    r"|hf|hub|openai|anthropic|aws|github|wandb|kaggle)_?(key|token)s?)$"
)
# These may also name an entry of a vocabulary, as pad_token does, so a plain word is no secret there.
_OFTEN_SECRET = re.compile(r"(^key|(^|_)(tokens?|pw|pat|sig|signature))$")
_PLAIN_VALUE = re.compile(
    r".{0,7}|.*[\s<\[].*|[/~.].*|.*/.*\.\w+|[A-Za-z]{1,15}(\d{0,4}[a-z]?[_./][A-Za-z]{1,15})*_?\d{0,4}", re.S
)
# Most of these name a field or a layer, as sort_key does, so the value must be one that only a machine would make.
_SELDOM_SECRET = re.compile(r"(?<!^target)(?<!^input)_(keys?|pass)$")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)

_TOKEN = r"(?=[\w.~+/=%-]*\d)[\w.~+/=%-]"
_INSIDE_TEXT = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("password", r"://[^\s/:@]*:(?!\d+[/?])([^\s@]+(?:@[^\s/@]+)*)@"),  # a port comes before a path
        ("password", r"(?:^\w+:(?=[^\s/]+@tcp\()|:thin:\w+/)([^\s@]+)@"),  # as MySQL and Oracle write theirs
        ("token", rf"https?://(?![^@]*/)({_TOKEN}{{16,}}):?@"),
        ("token", rf"\b(?:[Bb]earer|Basic) ({_TOKEN}{{8,}})"),
        ("token", r"(?<![\w-])((?:hf_|gh[pos]_|github_pat_|glpat-|sk-(?:[a-z]+\d*-)?)[A-Za-z\d]{20}[\w-]*)"),
    )
]
# A name and a value, as a query or a connection string, JSON, a command line and a header have them.
_ASSIGNMENTS = [
    re.compile(rf"(?<![\w-]){pattern}")
    for pattern in (
        r"""([\w-]+)=['"]?(?=([^\s&;,'"]+))""",
        r"""([\w-]+)['"]: *['"](?=([^'"]+))""",
        r"""--([\w-]+) +(?=([^\s'"]+))""",
        rf"([\w-]+): (?=({_TOKEN}{{8,}}))",
    )
]
_INTERPOLATION = re.compile(r"\$\\?\{[^{}]*\}")  # Hydra escapes those in a sweep's overrides

_stand_ins: dict[str, str] = {}  # what to show for each secret that this process has met


class Part(NamedTuple):
    """The span of a secret within a longer text, and a name for it, such as "password"."""

    start: int
    end: int
    name: str


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+", "_", name).lower()


def names_a_secret(name: str) -> bool:
    """Returns whether the name alone marks a value as secret, as api_key and password do."""
    return _ALWAYS_SECRET.search(_snake_case(name)) is not None


def looks_generated(value: str) -> bool:
    """Returns whether the value is a UUID, or has a long stretch that keeps changing between digits and cases."""
    for stretch in re.findall(r"[A-Za-z\d]{16,}|[\da-fA-F]{12,}", value) + re.findall(r"[\w+/-]{30,}", value):
        changes = len(re.findall(r"\d+|[A-Z]+[a-z]*|[a-z]+", stretch))
        if changes > 0.35 * len(stretch) or (len(stretch) >= 24 and stretch.isalnum() and changes > 4):
            return True
    return _UUID.fullmatch(value) is not None


def is_secret(name: str, value: str) -> bool:
    """Returns whether a setting, an environment variable or a query parameter with this name and value is secret."""
    if len(value) < SHORTEST or value.lower() in ("true", "false", "null", "none"):
        return False
    if name == "token" and re.fullmatch(r"[\w.+/=-]{8,}", value):  # Hugging Face's name for it
        return True
    if name.lower() == "pwd" and value[0] not in "/~.":  # a password, unless it is the working folder
        return True
    if _OFTEN_SECRET.search(_snake_case(name)):
        return names_a_secret(name) or not _PLAIN_VALUE.fullmatch(value)
    is_a_path = value.startswith(("/", "~", ".")) or re.search(r"/.*\.\w+$", value)
    return names_a_secret(name) or bool(
        _SELDOM_SECRET.search(_snake_case(name)) and not is_a_path and looks_generated(value)
    )


def secret_parts(text: str) -> Iterator[Part]:
    """Yields the secrets within a text, such as a URL's password, in order. A `${...}` is never a secret."""
    while (masked := _INTERPOLATION.sub(lambda found: "\0" * len(found[0]), text)) != text:
        text = masked
    parts = [Part(*found.span(1), name) for name, pattern in _INSIDE_TEXT for found in pattern.finditer(text)]
    assignments = (found for pattern in _ASSIGNMENTS for found in pattern.finditer(text))
    parts += [Part(*found.span(2), found[1]) for found in assignments if is_secret(*found.groups())]
    reached = 0
    for part in sorted(parts):
        if part.start >= reached and "\0" not in text[part.start : part.end]:
            reached = part.end
            yield part


def keep_secret(value: str, stand_in: str) -> None:
    """Registers a secret, so that from now on `redacted` shows `stand_in` in its place."""
    if len(value) >= SHORTEST:
        _stand_ins[value] = _stand_ins[repr(value)[1:-1]] = stand_in


def known_secrets() -> list[str]:
    """Returns the secrets that `keep_secret` has registered, both plain and as `repr` escapes them."""
    return list(_stand_ins)


def replace_each(text: str, replacements: Mapping[str, str]) -> str:
    """Returns the text with all replacements made in one pass, longest first, so that none is replaced in turn."""
    present = sorted((old for old in replacements if old in text), key=len, reverse=True)
    return (
        re.sub("|".join(map(re.escape, present)), lambda found: replacements[found[0]], text)
        if present
        else text
    )


def without_known_secrets(text: str) -> str:
    """Returns the text with each registered secret replaced by its stand-in."""
    return replace_each(text, _stand_ins)


def redacted(text: str) -> str:
    """Returns the text without registered secrets or what looks like a secret, since users' code may have its own."""
    text = without_known_secrets(text)
    for start, end, _ in reversed(list(secret_parts(text))):
        text = f"{text[:start]}***{text[end:]}"
    return text


def redacted_values(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a flat mapping, with each string value redacted."""
    return {name: redacted(value) if isinstance(value, str) else value for name, value in entries.items()}
