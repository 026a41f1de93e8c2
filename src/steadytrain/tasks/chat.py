"""Learning to give a conversation's answers, and giving them."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from steadytrain.boundary.outputs import is_from_transformers
from steadytrain.contracts import Output, Task
from steadytrain.errors import UsageError
from steadytrain.tasks.decoding import generate
from steadytrain.tasks.sampling import next_token_probabilities
from steadytrain.tasks.shortcuts import balances_experts, sound_shortcuts, token_losses

log = logging.getLogger(__name__)

_TRIAL_TEXT = "The quick brown fox jumps over the lazy dog, and 7 of us ask why it never gets tired. "
_EXAMPLE_TOKENS, _SHOWN_CHARACTERS = 64, 300


class Reply(NamedTuple):
    """A model's answer to a prompt."""

    text: str
    is_whole: bool  # the model has ended it, and no limit has


class Chat(Task):
    """Cross-entropy on the tokens that the data has labelled, for a causal model of transformers'."""

    domain = "chat"
    counts_tokens = True
    shows_examples_by_step = True
    untracked = ("template", "tokenizer", "_findings")

    def __init__(self, template: Any, findings: dict[str, Any], shortcuts: bool = True) -> None:
        """The data supplies the `template`, and `findings`, which are saved with the pretrained model's config."""
        self.template, self.tokenizer, self._findings = template, template.tokenizer, findings
        self.shortcuts = shortcuts

    def check_model(self, model: nn.Module, configured: nn.Module) -> None:
        """Finds the model's shortcuts once, for a new run. A resume takes the same ones, and so rounds alike."""
        highest, pretrained = self._findings["highest_id"], cast(Any, model)
        if is_from_transformers(model) and highest >= (size := len(pretrained.get_input_embeddings().weight)):
            raise UsageError(
                f"The conversations have the token {self.tokenizer.decode(highest)!r}, whose id is past the model's "
                f"{size:,} embeddings. Call `resize_token_embeddings({len(self.tokenizer)})` on the model, and save it again."
            )
        sound = sound_shortcuts(model, self.template.encode(_TRIAL_TEXT * 17)) if self.shortcuts else []
        self._findings["shortcuts"] = sound
        log.info("Shortcuts that give this model's own loss and gradients: %s.", ", ".join(sound) or "none")

    def step(self, model: Any, batch: dict[str, Any]) -> Output:
        tokens = token_losses(model, batch, self._findings.get("shortcuts", ()) if self.shortcuts else ())
        targets = batch["labels"][:, 1:]
        is_labelled, rows = targets >= 0, batch["row_counts"]
        by_row = tokens.losses.new_zeros(targets.shape).masked_scatter(is_labelled, tokens.losses).sum(1)
        losses, counts = (
            torch.stack([part.sum() for part in sums.split(rows)]) for sums in (by_row, is_labelled)
        )
        return Output(
            loss=losses,
            count=len(tokens.losses),
            objective=tokens.objective,
            metrics={"accuracy": (tokens.predictions == targets[is_labelled]).sum()},
            arrays={"loss": losses, "count": counts},
        )

    def describe(self, batch: dict[str, Any]) -> list[str]:
        exchanges = zip(batch["places"], self._last_exchanges(batch), strict=True)
        return [
            f"{place}: {self._shown_prompt(prompt)} => {self._shown_answer(answer)}"
            for place, (prompt, answer) in exchanges
        ]

    def examples_to_log(self, model: Any, batch: dict[str, Any], count: int) -> list[str]:
        exchanges = list(self._last_exchanges(batch))[:count]
        replies = self.reply(model, [prompt for prompt, _ in exchanges], _EXAMPLE_TOKENS)
        return [
            f"{place}\nprompt: {self._shown_prompt(prompt)}\ntarget: {self._shown_answer(answer)}\n"
            f"answer: {reply.text}{'' if reply.is_whole else ' …'}"
            for place, (prompt, answer), reply in zip(batch["places"], exchanges, replies, strict=False)
        ]

    def _last_exchanges(self, batch: dict[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the ids of each conversation's last answer, after those of all that comes before it."""
        for end, length in zip(accumulate(batch["row_counts"]), batch["prompt_lengths"], strict=True):
            ids = batch["input_ids"][end - 1, : batch["attention_mask"][end - 1].sum()].tolist()
            yield ids[:length], ids[length:]

    def _in_a_line(self, ids: list[int]) -> str:
        return " ".join(self.tokenizer.decode(ids, skip_special_tokens=True).split())

    def _shown_answer(self, ids: list[int]) -> str:
        text = self._in_a_line(ids)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]} …"

    def _shown_prompt(self, ids: list[int]) -> str:
        text = self._in_a_line(self.template.without_frame(ids))
        return text if len(text) <= _SHOWN_CHARACTERS else f"… {text[-_SHOWN_CHARACTERS:]}"

    @torch.no_grad()
    def reply(
        self,
        model: Any,
        prompts: Sequence[list[int]],
        length: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seeds: Sequence[int] = (),
    ) -> list[Reply]:
        """Answers the prompts as one batch, each in up to `length` tokens. To sample, each needs one of `seeds`."""
        room = getattr(model.config, "max_position_embeddings", 2**31) - max(map(len, prompts))
        settings: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        if room < length and len(prompts) > 1:  # The longest prompt would cut the others' answers short.
            return [
                self.reply(model, [prompt], length, seeds=seeds[at : at + 1], **settings)[0]
                for at, prompt in enumerate(prompts)
            ]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def only_the_drawn(_: Tensor, logits: Tensor) -> Tensor:
            drawn = [
                torch.multinomial(next_token_probabilities(row, **settings), 1, generator=generator)
                for row, generator in zip(logits.cpu(), generators, strict=True)
            ]
            return torch.full_like(logits, -math.inf).scatter(1, torch.stack(drawn).to(logits.device), 0.0)

        rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        padded, mask = ids.masked_fill(ids < 0, self.template.stops[0]), (ids >= 0).long()
        options: dict[str, Any] = {
            "use_cache": True,
            "logits_processor": [only_the_drawn] * bool(temperature),
        }
        if balances_experts(model):
            options["output_router_logits"] = False  # That loss cannot be computed beside a cache.
        written = generate(model, padded, mask, min(length, room), **options)
        return [self._reply_in(row) for row in written[:, ids.shape[1] :].tolist()]

    def _reply_in(self, written: list[int]) -> Reply:
        answer = list(takewhile(lambda token: token not in self.template.stops, written))
        text = self.tokenizer.decode(answer, skip_special_tokens=True)
        return Reply(text, len(answer) < len(written))
