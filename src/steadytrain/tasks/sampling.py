"""Sampling from a language model."""

from typing import Any

import torch
from torch import Tensor

from steadytrain.models import LanguageModel


def next_token_probabilities(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Temperature 0 is greedy. Top-p keeps the fewest likeliest tokens whose probabilities reach it."""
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
    """A recurrent model carries its state; any other sees the last `window` tokens."""
    device = next(model.parameters()).device
    random = torch.Generator().manual_seed(seed)
    tokens, state = list(prompt), None
    for _ in range(length):
        context = torch.tensor([tokens[-1:] if state else tokens[-window:]], device=device)
        if isinstance(model, LanguageModel):
            hidden, state, _ = model.features(context, state)
            if state and len(tokens) == len(prompt) > window:  # it can read all of a long prompt
                hidden, state, _ = model.features(torch.tensor([prompt], device=device))
            logits = model.head(hidden[0, -1])
        else:
            logits = model(context)[0, -1]
        probabilities = next_token_probabilities(logits.cpu(), temperature, top_k, top_p)
        tokens.append(int(torch.multinomial(probabilities, 1, generator=random)))
    return tokens[len(prompt) :]
