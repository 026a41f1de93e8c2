"""Sampling from a language model."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steadytrain.boundary.outputs import is_from_transformers, logits_of
from steadytrain.models import LanguageModel
from steadytrain.tasks.decoding import generate


def next_token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Returns the distribution to draw the next token from. Temperature 0 is greedy.

    Top-p keeps the fewest of the likeliest tokens whose probabilities reach it.
    """
    ranked, order = logits.double().sort(descending=True, stable=True)
    kept = (ranked[:1] if temperature == 0 else ranked[:top_k] / temperature).softmax(0)
    kept = kept * (kept.cumsum(0) - kept < top_p)
    return torch.zeros_like(ranked).scatter(0, order[: len(kept)], kept / kept.sum())


@torch.no_grad()
def sample(
    model: Any,
    prompt: list[int],
    length: int,
    *,
    window: int,
    seed: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> list[int]:
    """Returns up to `length` tokens drawn after the prompt, from a generator of its own that has this seed.

    A recurrent model carries its state, and a pretrained one its cache. Any other sees the last `window` tokens.
    """
    device = next(model.parameters()).device
    random = torch.Generator().manual_seed(seed)

    def draw(logits: Tensor) -> int:
        probabilities = next_token_probabilities(logits.cpu(), temperature, top_k, top_p)
        return int(torch.multinomial(probabilities, 1, generator=random))

    if is_from_transformers(model):
        return _generated(model, prompt, length, draw)
    tokens, state, is_recurrent = list(prompt), None, False
    for _ in range(length):
        context = torch.tensor([tokens[-1:] if is_recurrent else tokens[-window:]], device=device)
        if isinstance(model, LanguageModel):
            hidden, state, _ = model.features(context, state)
            is_recurrent = isinstance(state, Tensor) or bool(state)
            if is_recurrent and len(tokens) == len(prompt) > window:  # it can read all of a long prompt
                hidden, state, _ = model.features(torch.tensor([prompt], device=device))
            logits = model.head(hidden[0, -1:])[0]
        else:
            logits = logits_of(model(context))[0, -1]
        tokens.append(draw(logits))
    return tokens[len(prompt) :]


def _generated(model: Any, prompt: list[int], length: int, draw: Callable[[Tensor], int]) -> list[int]:
    """Samples in transformers' loop, for its cache, but with our draws. It ends early at the end of a document."""

    def only_the_drawn(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -math.inf).index_fill(
            1, logits.new_tensor([draw(logits[0])]).long(), 0
        )

    tokens, positions = list(prompt), getattr(model.config, "max_position_embeddings", 2**31)
    while (missing := len(prompt) + length - len(tokens)) > 0:
        kept = len(tokens) if len(tokens) < positions else positions // 2
        context, asked = torch.tensor([tokens[-kept:]], device=model.device), min(missing, positions - kept)
        output = generate(
            model, context, torch.ones_like(context), asked, num_beams=1, logits_processor=[only_the_drawn]
        )
        tokens += output[0, kept:].tolist()
        if output.shape[1] < kept + asked:
            break
    return tokens[len(prompt) :]
