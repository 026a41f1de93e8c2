"""Turns conversations into text with a model's chat template, and finds the answers in it.

Few templates mark the answers, and some rewrite earlier turns, as by dropping their reasoning. So one rule finds each
answer: it is what the template writes for that turn, after the prompt that the template makes of the turns before it.
The model thus learns an answer in the very context in which it would have to give it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from steadytrain.data.chat.forms import Conversation, Message, Misfit
from steadytrain.data.locating import existing
from steadytrain.errors import UsageError
from steadytrain.kernels.packing import shared_length

_PLAIN = r"""
{%- if tools %}{{ '### Tools:\n' + tools | map('tojson') | join('\n') + '\n\n' }}{% endif %}
{%- for message in messages %}
    {{- ('' if loop.first else '\n\n') + '### ' + message.role | capitalize + ':\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\n### Assistant:\n' }}{% endif %}
""".strip()
_DEFAULT_SYSTEM = (
    "{%%- if messages[0].role != 'system' %%}"
    "{%%- set messages = [{'role': 'system', 'content': %s}] + messages %%}{%%- endif %%}{{- '' }}"
)
_OTHER_TEMPLATE = "Give another as data.chat_template=FILE, or use data.chat_template=plain"
_TRAINING_DAY = datetime(2025, 1, 1)
_MARK = "Zq7MarkZq7"  # a text that no template writes itself
_MARKED_ANSWER: Message = {"role": "assistant", "content": _MARK}
_LONGEST_HEADER = 100  # the characters that a template may put before an answer's own words
_ASKING: Message = {"role": "user", "content": "Hello"}


def set_template(tokenizer: Any, choice: str | None, system: str | None) -> None:
    """Gives the tokenizer the template that `data.chat_template` and `data.system` ask for, to be saved with it."""
    if choice == "plain" or not (choice or tokenizer.chat_template):
        # Many tokenizers name a start token and never add it, as GPT-2's does.
        adds_start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{- bos_token }}" * adds_start + _PLAIN
    elif choice:
        path = existing(choice, "", "data.chat_template")
        try:
            tokenizer.chat_template = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"data.chat_template: {path} must be a file of Jinja in UTF-8: {error}"
            ) from error
    if system is not None:
        # In the template, it also reaches whoever uses the exported model.
        opening, own = _DEFAULT_SYSTEM % json.dumps(system, ensure_ascii=False), tokenizer.chat_template
        tokenizer.chat_template = (
            {name: opening + text for name, text in own.items()} if isinstance(own, dict) else opening + own
        )


class Answer(NamedTuple):
    """A prompt and its answer as one text. The answer begins at the character `start`."""

    text: str
    start: int


class ChatTemplate:
    """A tokenizer with its chat template. `stops` are the ids that end an answer: the model's own, and the turn's."""

    def __init__(self, tokenizer: Any, model_stops: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        added = {at: token.content for at, token in tokenizer.added_tokens_decoder.items()}
        marks = {at for at, text in added.items() if text.strip()}
        self.stops = sorted({*model_stops, tokenizer.eos_token_id} & marks)
        if not self.stops:
            raise UsageError("data=chat needs a model that writes text, and this tokenizer has no end token.")
        exchange = self._render([_ASKING, _MARKED_ANSWER])
        closing = self.encode(exchange.partition(_MARK)[2])
        ends = list(takewhile(marks.__contains__, dropwhile(lambda token: token not in marks, closing)))
        if set(ends).isdisjoint(self.stops):  # as where a base model is given a chat model's template
            self.stops = sorted([*self.stops, *ends[:1]])
        self._stop = re.compile("(" + "|".join(re.escape(added[at]) for at in self.stops) + r")\s*")

    def encode(self, text: str) -> list[int]:
        """Returns the ids of a template's text. That has its own start token, so the tokenizer must add none."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """Returns a text's ids, and the character before which each of their tokens ends."""
        if not self.tokenizer.is_fast:
            raise UsageError(
                "data=chat needs a model with a tokenizer.json, which tells where each token lies."
            )
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, return_offsets_mapping=True)
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids that ask the model for the next answer, as transformers' `pipeline` would today."""
        messages, tools = conversation.messages, conversation.tools
        text = self._render(messages, tools, asks=True, is_today=True)
        _check_written(messages, tools, text)
        return self.encode(text)

    def without_frame(self, prompt: list[int]) -> list[int]:
        """Returns a prompt without what the template puts around any, such as its own system prompt."""
        one, other = (self.encode(self._render([_ASKING | {"content": text}], asks=True)) for text in "A7")
        start = min(shared_length(prompt, frame) for frame in (one, other))
        end = min(shared_length(prompt[::-1], frame[::-1]) for frame in (one, other))
        return prompt[start : len(prompt) - end]

    def whole(self, conversation: Conversation) -> str:
        """Returns the text of all of a conversation."""
        return self._render(conversation.messages, conversation.tools)

    def answer(self, conversation: Conversation, at: int) -> Answer:
        """Returns message `at` after its prompt. It ends where generation would, with any white space after that."""
        earlier, message, tools = conversation.messages[:at], conversation.messages[at], conversation.tools
        prompt, whole = self._render(earlier, tools, asks=True), self._render([*earlier, message], tools)
        start = len(prompt) if whole.startswith(prompt) else self._start_in(whole, prompt, earlier, tools)
        stop = self._stop.search(whole, start)
        answer = whole[start : stop.end()] if stop else whole[start:] + self._missing_stop(message)
        for tag in re.findall(r"<(\w+)>\s*$", prompt) if not whole.startswith(prompt) else ():
            if f"</{tag}>" not in answer:
                raise Misfit(
                    f"The chat template opens <{tag}> before an answer, and never closes it. {_OTHER_TEMPLATE}"
                )
        # Turns before the previous answer were looked for with that.
        since = max((index for index in conversation.answers if index < at), default=0)
        _check_written(earlier[since:], tools, prompt)
        if not message.get("tool_calls"):  # Some formats have no room for words beside a call.
            _check_found(message["content"], answer, "an answer, or its reasoning")
        _check_written([message], None, answer)
        return Answer(prompt + answer, len(prompt))

    def ends_early(self, message: Message) -> bool:
        """Returns whether an answer spells out a stop token and goes on, which the model could never do."""
        stops = ((text, self._stop.search(text)) for text in map(str, message.values()))
        return any(stop and stop.end() < len(text) for text, stop in stops)

    def _start_in(self, whole: str, prompt: str, earlier: list[Message], tools: Any) -> int:
        """Returns where the answer begins in a text that does not begin with its prompt.

        Either the prompt ends in something of its own, such as <think>, or the answer has changed the turns before it.
        """
        if not whole.startswith(self._render(earlier, tools)):
            # Take the changed turns as far as they end most like the prompt.
            before = self._render([*earlier, _MARKED_ANSWER], tools).partition(_MARK)[0]
            cuts = range(len(before), max(0, len(before) - _LONGEST_HEADER), -1)
            prompt = before[
                : max(cuts, key=lambda cut: shared_length(before[:cut][::-1], prompt[::-1]), default=0)
            ]
        if whole.startswith(prompt):
            return len(prompt)
        ids, ends = self.encode_with_ends(whole)
        return [0, *ends][shared_length(self.encode(prompt), ids)]

    def _missing_stop(self, message: Message) -> str:
        """Returns the end for an answer that has none: a stop token that opens the next turn, or else the end token."""
        following = {"role": "tool" if message.get("tool_calls") else "user", "content": "Hello"}
        with suppress(Misfit):
            exchange = self._render([_ASKING, _MARKED_ANSWER, following])
            if stop := self._stop.search(exchange.partition(_MARK)[2].partition("Hello")[0]):
                return stop[1]
        return self.tokenizer.eos_token

    def _render(
        self, messages: list[Message], tools: Any = None, asks: bool = False, is_today: bool = False
    ) -> str:
        errors = []
        for form in _forms_of(messages):
            try:
                source = self.tokenizer.get_chat_template(tools=tools)
                source = source if is_today else _on_training_day(source)
                return self.tokenizer.apply_chat_template(
                    form, tools=tools, chat_template=source, add_generation_prompt=asks, tokenize=False
                )
            except Exception as error:  # A template is a program, and may raise anything.
                errors.append(error)
        raise Misfit(f"The chat template does not take this ({errors[0]}). {_OTHER_TEMPLATE}")


@cache
def _on_training_day(source: str) -> str:
    """Fixes the date in a template that writes today's, since a run must have the same tokens on any day."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TRAINING_DAY.strftime(found[2])), source)


def _forms_of(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages, and then those with each call's arguments as JSON text, which a few templates insist on."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    yield messages
    yield [
        message | {"tool_calls": list(map(quoted, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _check_written(messages: list[Message], tools: Any, text: str) -> None:
    """Refuses a template that passes over a role, a call or the tools, as many do without a word."""
    for message in messages:
        if message["role"] != "assistant":
            _check_found(message["content"], text, f"a message of the {message['role']}")
        for call in message.get("tool_calls", ()):
            _check_found(call["function"]["name"], text, "a tool call")
    for tool in tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        _check_found(str(function.get("name", "")) if isinstance(function, dict) else "", text, "the tools")


def _check_found(content: str, text: str, what: str) -> None:
    """A template may trim, quote or split what it writes, so only the longest word is looked for."""
    if max(re.findall(r"\w+", re.sub(r"<[^<>\s]*>", " ", content)), key=len, default="") not in text:
        raise Misfit(f"The chat template does not write {what}: {content!r:.60}. {_OTHER_TEMPLATE}")
