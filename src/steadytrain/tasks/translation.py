"""Sequence to sequence, with teacher forcing."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.boundary.outputs import is_from_transformers
from steadytrain.contracts import Output, Scalars, Task
from steadytrain.contracts.data import Tokenizer
from steadytrain.contracts.settings import Count, Fraction, Mode, NonNegative, Positive
from steadytrain.errors import UsageError, import_extra
from steadytrain.kernels import TokenLosses, head_loss
from steadytrain.models.language_model import refuse_hooked_forward
from steadytrain.tasks.decoding import beam_search, generated

log = logging.getLogger(__name__)

_SPARE_LENGTH = 10


@dataclass(kw_only=True)
class Translation(Task):
    """Cross-entropy on the target's tokens, and scores of decoded text if asked for."""

    source_tokenizer: Tokenizer
    tokenizer: Tokenizer
    references: Callable[[str], list[str]]
    label_smoothing: Fraction = 0.0
    scores: Sequence[Literal["exact_match", "bleu", "chrf"]] = ()  # any of them makes evaluation decode
    bleu_tokenize: Literal["13a", "none", "char", "intl", "zh"] = "13a"
    beam: Count = 1
    length_penalty: NonNegative = 1.0
    max_length_ratio: Positive = 2.0  # an output has at most this many tokens per source token, plus 10

    domain = "parallel text"
    counts_tokens = True
    metric_modes: ClassVar[Mapping[str, Mode]] = {"exact_match": "max", "bleu": "max", "chrf": "max"}

    def __post_init__(self) -> None:
        self._scorers = {}
        if {"bleu", "chrf"} & set(self.scores):
            metrics = import_extra("sacrebleu", "text", f"task.scores={list(self.scores)}").metrics
            self._scorers = {
                "bleu": metrics.BLEU(tokenize=self.bleu_tokenize, force=True),
                "chrf": metrics.CHRF(),
            }

    def step(self, model: Any, batch: dict[str, Tensor]) -> Output:
        source, mask, target, real = batch["source"], batch["source_mask"], batch["target"], batch["real"]
        wanted = target.flatten()[real]
        if is_from_transformers(model):
            labels = torch.full_like(target, -100).flatten().index_copy(0, real, wanted).view_as(target)
            result = model(input_ids=source, attention_mask=mask.long(), labels=labels, use_cache=False)
            logits = result.logits.flatten(0, 1).index_select(0, real)
            tokens = TokenLosses.of(logits, wanted, self.label_smoothing)
        elif all(hasattr(model, part) for part in ("encode", "decode", "head")):
            shifted = F.pad(target[:, :-1], (1, 0), value=self.tokenizer.eos)
            decoded = model.decode(shifted, model.encode(source, mask), mask)
            hidden = decoded.flatten(0, 1).index_select(0, real)
            tokens = head_loss(model.head, hidden, wanted, self.label_smoothing)
        else:
            raise UsageError("The model does not fit task=translation: it needs encode, decode and head.")
        losses = tokens.losses.new_zeros(target.numel()).index_copy(0, real, tokens.losses).view_as(target)
        arrays: dict[str, Any] = {"loss": losses, "target": target}
        if self.scores and not model.training:
            arrays["text"] = self._decode(model, source, mask)
        return Output(
            loss=losses.sum(1),
            count=len(real),
            objective=tokens.objective,
            metrics={"accuracy": (tokens.predictions == wanted).sum()},
            arrays=arrays,
        )

    def check_model(self, model: nn.Module, configured: nn.Module) -> None:
        if not is_from_transformers(model):
            refuse_hooked_forward(model, "decode")

    def _decode(self, model: Any, source: Tensor, mask: Tensor) -> list[str]:
        limits = (mask.sum(1) * self.max_length_ratio).long() + _SPARE_LENGTH
        # In float32: rounding to 16 bits varies with the batch's shape, enough to change a close choice.
        with torch.autocast(source.device.type, enabled=False):
            outputs = (generated if is_from_transformers(model) else beam_search)(
                model, source, mask, self.tokenizer.eos, limits, self.beam, self.length_penalty
            )
        # Byte-level tokens can spell a line break, which would shift the lines after it.
        return [" ".join(self.tokenizer.decode(output).split()) for output in outputs]

    def translate(self, model: Any, sentences: Sequence[str], batch_size: int = 64) -> list[str]:
        """Returns a translation of each sentence, in order. An empty sentence stays empty."""
        device = next(model.parameters()).device
        encoded = [self.source_tokenizer.encode(" ".join(line.split()) + "\n") for line in sentences]
        if lacking := sum(count for _, count in encoded):
            log.warning("%d source tokens are not in the vocabulary.", lacking)
        rows = [torch.tensor(ids) for ids, _ in encoded]
        order = sorted(
            (index for index, line in enumerate(sentences) if line.strip()),
            key=lambda index: len(rows[index]),
        )
        outputs = [""] * len(sentences)
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            source = torch.nn.utils.rnn.pad_sequence([rows[index] for index in indices], batch_first=True)
            mask = torch.arange(source.shape[1]) < torch.tensor([[len(rows[index])] for index in indices])
            for index, text in zip(
                indices, self._decode(model, source.to(device), mask.to(device)), strict=True
            ):
                outputs[index] = text
        return outputs

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Scalars:
        if not self.scores:
            return {}
        everything = self.references(split)
        references, outputs = [everything[index] for index in samples], list(arrays["text"])
        results: dict[str, float] = {}
        for name in self.scores:
            if name == "exact_match":
                results[name] = sum(map(str.__eq__, outputs, references)) / len(references)
                continue
            results[name] = self._scorers[name].corpus_score(outputs, [references]).score
            if split == "test":
                log.info("sacrebleu's signature for %s: %s", name, self._scorers[name].get_signature())
        return results

    @property
    def wants_arrays(self) -> bool:  # type: ignore[override]
        """Whether `summarise` is needed, which it is only to score decoded text."""
        return bool(self.scores)

    def examples_to_log(self, model: Any, batch: dict[str, Tensor], count: int) -> list[str]:
        source, mask, target = (batch[name][:count] for name in ("source", "source_mask", "target"))
        rows = zip(source.tolist(), target.tolist(), self._decode(model, source, mask), strict=True)
        return [
            f"source: {self.source_tokenizer.decode(source).strip()}\n"
            f"target: {self.tokenizer.decode(target).strip()}\noutput: {output}"
            for source, target, output in rows
        ]

    def describe(self, batch: dict[str, Tensor]) -> list[str]:
        return [
            f"{self.source_tokenizer.decode(source).strip()} => {self.tokenizer.decode(target).strip()}"
            for source, target in zip(batch["source"].tolist(), batch["target"].tolist(), strict=True)
        ]
