"""Tells source files that seem to hold a password or a key, which a run's folder must not take."""

import re

import steadytrain
from steadytrain.app.secrets import secrets_in_environment
from steadytrain.redaction import known_secrets

_SHORTEST = 8  # of a value from the environment; a shorter one may be any word of the code

# What may stand between a name and its text, as in `key: str = "`, `["key"] = "` and `{"key": "`.
_IS = rb"""s?(?![a-z])\w*["']?\]?(?: *: *[\w\[\] |]+)? *[=:] *b?["']"""
_ANY_TEXT = rb"""[^\s"'{<$]{4,}["']"""
_VARIABLE_NAME = re.compile(rb"""["'][A-Z_]+_(?:KEY|TOKEN|SECRET|PASSWORD|ENV)["']$""")  # of the environment
_RANDOM_TEXT = rb"""[\w+/=.-]*?(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12,}[\w+/=.-]*["']"""
# Each begins with plain letters, which are found many times faster than a choice is. They match lower case.
_PATTERNS = [
    *(word + _IS + _ANY_TEXT for word in (b"secret", b"password", b"passwd", b"passphrase")),
    *(
        word + _IS + _ANY_TEXT
        for word in (b"api_?key", b"access_(?:key|token)", b"auth_token", b"private_key")
    ),
    *(word + _IS.replace(b"[=:]", b"[=:,]") + _RANDOM_TEXT for word in (b"key", b"token")),
    *(
        word + rb"(?=[\w.~+/=%-]*\d)[\w.~+/=%-]{12,}[\"'&]"
        for word in (b"bearer ", b"basic ", b"token=", b"key=")
    ),
    rb"-----begin [a-z ]*private key",
    rb"://[^\s/:@\"'{]+:[^\s/@\"'{]+@",
    *(prefix + rb"(?=[a-z]*\d)[a-z\d]{20}" for prefix in (b"hf_", b"ghp_", b"sk-(?:[a-z]+-)?")),
    rb"akia[a-z\d]{16}[\"']",
]


def line_with_credential(content: bytes) -> int | None:
    lower = content.lower()
    matches = (found for pattern in _PATTERNS for found in re.finditer(pattern, lower))
    places = [found.start() for found in matches if not _VARIABLE_NAME.search(content, *found.span())]
    for value in (*secrets_in_environment().values(), *known_secrets()):
        if len(value) >= _SHORTEST and (place := content.find(value.encode(errors="replace"))) >= 0:
            places.append(place)
    return content.count(b"\n", 0, min(places)) + 1 if places else None


def named_for_credentials(module: str) -> bool:
    package, *_ = parts = module.lower().split(".")
    return package != steadytrain.__name__ and any(
        re.fullmatch(r"(\w+_)?(secrets?|credentials?|passwords?|api_keys?)", part) for part in parts
    )
