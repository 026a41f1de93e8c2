"""Brings a record of any of the usual forms to one: the list of messages that a chat template takes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from steadytrain.data.chat.files import read_records
from steadytrain.errors import UsageError

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_FORMS = "messages; conversations; prompt and completion; or instruction, input and output"


class Misfit(Exception):
    """Says what is wrong with a record. `naming` adds where the record is."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Turns a `Misfit` into a `UsageError` that begins with the record's place."""
    try:
        yield
    except Misfit as misfit:
        raise UsageError(f"{place}: {misfit}") from misfit


@dataclass
class Conversation:
    """A record's messages, each with a `role` and a `content` that is text, and the tools that it offers."""

    messages: list[Message]
    tools: list[Any] | None = None
    answers: tuple[int, ...] = ()  # the indices of the assistant's messages that the record means to teach

    def texts_of(self, role: str) -> list[str]:
        """Returns the contents of that role's messages."""
        return [message["content"] for message in self.messages if message["role"] == role]


def read_conversations(path: Path) -> Iterator[tuple[str, Conversation, dict[str, Any]]]:
    """Yields each record's place, its conversation, and the fields that were not read, by lower-case name."""
    for place, record in read_records(path):
        with naming(f"{path}, {place}"):
            fields = _fields(record, "A record")
            yield place, _conversation_from(fields), fields


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Misfit(f"{what} must be an object, not {value!r:.40}.")
    # pandas writes an empty cell as NaN, which alone is unequal to itself.
    return {key.strip().lower(): item for key, item in value.items() if item is not None and item == item}


def _conversation_from(fields: dict[str, Any]) -> Conversation:
    """Takes the fields of the first form that fits out of `fields`."""
    if key := next((key for key in ("messages", "conversations") if key in fields), None):
        context, turns = [], _listed(fields.pop(key), key)
    elif "prompt" in fields and ("completion" in fields or "instruction" not in fields):
        context, turns = (
            _turns(fields.pop("prompt"), "user"),
            _turns(fields.pop("completion", []), "assistant"),
        )
    elif "instruction" in fields:
        asked = (_text(fields.pop(key, ""), f"'{key}'") for key in ("instruction", "input"))
        context, turns = [], _history(fields.pop("history", []))
        turns += _turns("\n\n".join(filter(str.strip, asked)), "user")
        turns += _turns(fields.pop("output", []), "assistant")
    else:
        raise Misfit(f"A record needs {_FORMS}. This one has {', '.join(fields) or 'nothing'}.")
    messages = list(map(_message, [*context, *turns]))
    system = _text(fields.pop("system", ""), "'system'")
    if system.strip() and messages and messages[0]["role"] != "system":
        messages, context = [{"role": "system", "content": system}, *messages], [system, *context]
    weights = [message.pop("weight", 1) for message in messages]
    if wrong := [weight for weight in weights if weight not in (0, 1)]:
        raise Misfit(f"A message's weight must be 0 or 1, not {wrong[0]!r:.40}.")
    # A greeting that opens the conversation follows no prompt, so it is no answer.
    indices = range(max(1, len(context)), len(messages))
    answers = tuple(at for at in indices if messages[at]["role"] == "assistant" and weights[at])
    tools = _listed(fields.pop("tools", []) or [], "tools")
    tools += [
        {"type": "function", "function": own}
        for own in _listed(fields.pop("functions", []) or [], "functions")
    ]
    _check_unicode([messages, tools])
    return Conversation(messages, tools or None, answers)


def _check_unicode(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeError:
        raise Misfit(
            "The text is not UTF-8, or has half of an escaped character. Save it as UTF-8."
        ) from None


def _parsed(value: Any) -> Any:
    """Returns what a text spells in JSON, since files often keep a nested value so; or else the value itself."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _listed(value: Any, name: str) -> list[Any]:
    parsed = _parsed(value)
    if isinstance(parsed, dict) and parsed and all(isinstance(column, list) for column in parsed.values()):
        # The datasets library keeps a sequence of objects as an object of lists.
        return [dict(zip(parsed, row, strict=True)) for row in zip_longest(*parsed.values())]
    if not isinstance(parsed, list):
        raise Misfit(f"'{name}' must be a list, not {value!r:.40}.")
    return parsed


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _history(value: Any) -> list[Any]:
    pairs = _listed(value or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Misfit("'history' must be a list of pairs, each of a prompt and its answer.")
    return [
        turn for prompt, answer in pairs for turn in (*_turns(prompt, "user"), *_turns(answer, "assistant"))
    ]


def _message(turn: Any) -> Message:
    """Returns a turn as a message. Fields that have no meaning here, such as `reasoning_content`, stay as they are."""
    fields = _fields(turn, "A message")
    speaker = str(fields.pop("role", None) or fields.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        problem = f"has the role '{speaker}'" if speaker else "has no role"
        raise Misfit(f"A message {problem}. The roles are system, user, assistant and tool.")
    role, content = _ROLES[speaker], fields.pop("content", None)
    content = fields.pop("value", None) if content is None else content
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, ""
    if calls:
        calls = _parsed(calls)
        fields["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    elif content is None:
        raise Misfit(f"A message of the {role} has no content.")
    if role == "tool" and not (isinstance(content, str) or _is_text_parts(content)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {
        "role": role,
        "content": _text("" if content is None else content, f"What the {role} says"),
        **fields,
    }


def _is_text_parts(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in value or [None]
    )


def _text(value: Any, what: str) -> str:
    if _is_text_parts(value):
        return "".join(part["text"] for part in value)
    if type(value) not in (str, int):
        raise Misfit(f"{what} must be text, not {value!r:.60}.")
    return str(value)


def _tool_call(call: Any) -> dict[str, Any]:
    """Returns a call in transformers' form, whose arguments are an object. A template would quote them as text."""
    fields = _fields(call, "A tool call")
    function = _fields(fields.get("function", fields), "A tool call's function")
    arguments = _parsed(function.get("arguments") or {})
    if not (isinstance(function.get("name"), str) and isinstance(arguments, dict)):
        raise Misfit(f"A tool call needs a name, and arguments that are a JSON object: {call!r:.80}")
    identity = {"id": fields["id"]} if "id" in fields else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
