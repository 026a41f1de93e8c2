"""What `steadytrain generate` does for a chat run: it answers a prompt, or a file of them in batches."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from steadytrain.data.chat.files import holds_records
from steadytrain.data.chat.forms import Conversation, Misfit, naming, read_conversations
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import derive_seed
from steadytrain.tasks.chat import Chat, Reply

log = logging.getLogger(__name__)

Prompt = tuple[str, Conversation]  # its place, and the turns to answer

_BATCHES_SORTED_TOGETHER = 8  # by length, for less padding. Their answers are then printed.


def prompt_of(text: str, place: str) -> Prompt:
    """Returns a text as the user's only turn."""
    return place, Conversation([{"role": "user", "content": text}])


def prompts_in_records(path: Path) -> list[Prompt] | None:
    """Returns each record's turns without a closing answer, or None if the file's name is that of plain text."""
    if not holds_records(path):
        return None
    prompts = []
    for place, conversation, _ in read_conversations(path):
        if conversation.messages and conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        prompts.append((f"{path}, {place}", conversation))
    return prompts


def answers(
    task: Chat,
    model: Any,
    prompts: Sequence[Prompt],
    batch_size: int,
    length: int | None = None,
    seed: int = 0,
    **sampling: Any,
) -> Iterator[str]:
    """Yields each prompt's answer, in order. A sampled one follows from the seed and its index, whatever its batch."""
    if not prompts:
        raise UsageError("There is no prompt to answer. Give --prompt TEXT, or --input FILE.")
    length, unfinished = length or model.generation_config.max_new_tokens, 0
    if sampling:  # --top-k or --top-p alone asks for sampling too.
        sampling.setdefault("temperature", 1.0)
    rows = [_ids_of(task, model, *prompt) for prompt in prompts]
    for start in range(0, len(rows), group := batch_size * _BATCHES_SORTED_TOGETHER):
        order = sorted(range(start, min(start + group, len(rows))), key=lambda index: len(rows[index]))
        replies: dict[int, Reply] = {}
        for batch in (order[at : at + batch_size] for at in range(0, len(order), batch_size)):
            seeds = [derive_seed(seed, "answer", index) for index in batch]
            given = task.reply(model, [rows[index] for index in batch], length, seeds=seeds, **sampling)
            replies.update(zip(batch, given, strict=True))
        unfinished += sum(not reply.is_whole for reply in replies.values())
        yield from (replies[index].text for index in sorted(replies))
    if unfinished:
        log.warning(
            "%d of %d answers had not ended at --length %d, or at the model's own limit.",
            unfinished,
            len(rows),
            length,
        )


def _ids_of(task: Chat, model: Any, place: str, conversation: Conversation) -> list[int]:
    with naming(place):
        if not any(message["content"].strip() for message in conversation.messages):
            raise Misfit("The prompt is empty.")
        ids = task.template.prompt(conversation)
        if len(ids) >= (most := getattr(model.config, "max_position_embeddings", 2**31)):
            raise Misfit(
                f"The prompt has {len(ids):,} tokens, and the model reads at most {most:,} with its answer."
            )
    return ids


def as_json_line(prompt: Prompt, answer: str) -> str:
    """Returns the last turn of a prompt and its answer as one line, however many lines they have."""
    return json.dumps({"prompt": prompt[1].messages[-1]["content"], "answer": answer}, ensure_ascii=False)
