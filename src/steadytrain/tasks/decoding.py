"""Batched beam search, ours or a pretrained model's own. A beam of 1 is greedy decoding."""

from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def beam_search(
    model: Any,
    source: Tensor,
    mask: Tensor,
    eos: int,
    limits: Tensor,
    beam: int = 1,
    length_penalty: float = 1.0,
    cached: bool = True,
) -> list[list[int]]:
    """Returns each sentence's best output, of at most `limits` tokens, by log-probability / length ** penalty.

    Every choice is made per sentence, so the rest of the batch cannot affect it.
    """
    device = source.device
    memory = model.encode(source, mask).repeat_interleave(beam, 0)
    mask = mask.repeat_interleave(beam, 0)
    tokens = torch.full((len(memory), 1), eos, device=device)  # `eos` also starts a sentence
    scores = torch.full((len(source), beam), -torch.inf, device=device)
    scores[:, 0] = 0
    sentences = list(range(len(source)))
    ended: list[list[tuple[float, list[int]]]] = [[] for _ in sentences]
    caches: list[dict[str, Tensor]] | None = [] if cached else None
    while sentences:
        length = tokens.shape[1]
        hidden = model.decode(tokens[:, -1:] if cached else tokens, memory, mask, caches)[:, -1]
        following = model.head(hidden).float().log_softmax(-1).unflatten(0, (-1, beam))
        at_limit = limits[sentences] < length
        only_eos = at_limit[:, None, None] & (torch.arange(following.shape[2], device=device) != eos)
        totals = (scores[..., None] + following).masked_fill(only_eos, -torch.inf)
        # Twice the beam, so that a full beam goes on however many candidates end here.
        best, places = totals.flatten(1).topk(2 * beam)
        rows = places // totals.shape[2] + beam * torch.arange(len(sentences), device=device)[:, None]
        chosen = places % totals.shape[2]
        for index, rank in ((chosen == eos) & best.isfinite())[:, :beam].nonzero().tolist():
            score = best[index, rank].item() / length**length_penalty
            ended[sentences[index]].append((score, tokens[rows[index, rank], 1:].tolist()))

        going = ~at_limit & torch.tensor(
            [len(ended[sentence]) < beam for sentence in sentences], device=device
        )
        scores, ranks = best.masked_fill(chosen == eos, -torch.inf)[going].topk(beam)
        rows = rows[going].gather(1, ranks).flatten()
        tokens = torch.cat([tokens[rows], chosen[going].gather(1, ranks).view(-1, 1)], 1)
        shrunk = len(rows) < len(memory)
        for cache in caches or ():
            cache["self"] = cache["self"][:, rows]
            if shrunk:
                cache["memory"] = cache["memory"][:, rows]
        if shrunk:
            memory, mask = memory[rows], mask[rows]
        sentences = [sentence for sentence, goes in zip(sentences, going.tolist(), strict=True) if goes]
    # Nothing ends if the model's outputs are not finite.
    return [max(found, default=(0.0, []))[1] for found in ended]


def generated(
    model: Any,
    source: Tensor,
    mask: Tensor,
    eos: int,
    limits: Tensor,
    beam: int = 1,
    length_penalty: float = 1.0,
) -> list[list[int]]:
    """Returns what `beam_search` does, for a transformers model, by that model's own search."""
    positions = getattr(model.config, "max_position_embeddings", 2**31)
    search = {"num_beams": beam, **({"length_penalty": length_penalty} if beam > 1 else {})}
    outputs = generate(model, source, mask.long(), min(int(limits.max()), positions - 1), **search)
    rows = (row[1 : 1 + limit] for row, limit in zip(outputs.tolist(), limits.tolist(), strict=True))
    return [row[: row.index(eos)] if eos in row else row for row in rows]


def generate(model: Any, tokens: Tensor, mask: Tensor, new_tokens: int, **settings: Any) -> Tensor:
    """Calls transformers' `generate` for one output a row, of at most `new_tokens` more tokens.

    Whatever is not passed here comes from the model's own generation config, so each limit is spelt out.
    """
    return model.generate(
        input_ids=tokens,
        attention_mask=mask,
        max_new_tokens=new_tokens,
        max_length=None,
        max_time=None,
        min_new_tokens=None,
        min_length=0,
        do_sample=False,
        num_return_sequences=1,
        return_dict_in_generate=False,
        synced_gpus=False,  # under FSDP the weights have been gathered already
        **settings,
    )
