"""Packs a batch's rows into one, without padding, and with each opening that rows share kept only once.

In a causal model a token's hidden state depends only on the tokens before it, so rows that begin alike begin with the
same hidden states. The packed tokens form a tree. Every layer but attention treats each token by itself, and can take
them as they are. Attention lets each token see just its own path through the tree.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from steadytrain.hardware.torch_private import tensor_without_values

# Short rows attend together, under a mask, up to so many tokens. Apart, the calls would cost more than the work.
_BLOCK_TOKENS = 128


class _Row(NamedTuple):
    """The packed indices of a row's tokens, of which the first `shared` were there before it."""

    path: np.ndarray
    shared: int


class _Block(NamedTuple):
    """One call of attention: its query and key tokens, and how many of the last queries' results are wanted."""

    queries: np.ndarray
    keys: np.ndarray
    mask: Tensor | None  # None for plain causal attention
    results: int


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Returns the length of the opening that two sequences share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(one), len(other)))


def pack(
    rows: list[list[int]], device: torch.device, multiple: int = 1
) -> tuple[dict[str, Tensor], list[np.ndarray]]:
    """Returns the inputs for a model of transformers', and for each row of ids the packed indices of its tokens.

    Spare tokens, which no row sees, round the number of packed tokens up to a `multiple`.
    """
    ids: list[int] = []
    positions: list[int] = []

    def add(tokens: list[int], opening: np.ndarray) -> _Row:
        own = np.arange(len(ids), len(ids) + len(tokens) - len(opening))
        ids.extend(tokens[len(opening) :])
        positions.extend(range(len(opening), len(tokens)))
        return _Row(np.concatenate([opening, own]), len(opening))

    placed: dict[int, _Row] = {}
    previous, path = list[int](), np.arange(0)
    # In sorted order, no earlier row shares more with a row than the one just before it.
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        placed[index] = add(rows[index], path[: shared_length(previous, rows[index])])
        previous, path = rows[index], placed[index].path
    spare = add([ids[0]] * (-len(ids) % multiple), np.arange(0))
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": torch.tensor([positions], device=device),
        "attention_mask": _TreeMask.of(_blocks([*placed.values(), spare], device), len(ids), device),
    }
    return inputs, [placed[index].path for index in range(len(rows))]


def _blocks(rows: list[_Row], device: torch.device) -> list[_Block]:
    groups: list[list[_Row]] = []
    size = _BLOCK_TOKENS
    for row in rows:
        if own := len(row.path) - row.shared:
            if size + own > _BLOCK_TOKENS:
                groups.append([])
                size = 0
            groups[-1].append(row)
            size += own
    return [_block(group, device) for group in groups]


def _block(rows: list[_Row], device: torch.device) -> _Block:
    queries = np.concatenate([row.path[row.shared :] for row in rows])
    if len(rows) == 1 and rows[0].shared <= len(queries):
        # The kernels without a mask are so much faster that it pays to repeat the shared queries.
        return _Block(rows[0].path, rows[0].path, None, len(queries))
    keys = np.unique(np.concatenate([row.path for row in rows]))
    # A token sees those on its row's path that come no later than itself.
    mask = np.concatenate([np.isin(keys, row.path) & (keys <= row.path[row.shared :, None]) for row in rows])
    return _Block(queries, keys, torch.from_numpy(mask).to(device), len(queries))


class _TreeMask(Tensor):
    """Stands in for the (1, 1, tokens, tokens) mask, and carries out the attention that it is passed to.

    transformers hands a mask of four dimensions on as it is, so the model need not change, and no mask of that size is
    ever made. torch's own `CausalBias` works in the same way. The mask has no values, so nothing else may compute with it.
    """

    blocks: list[_Block]
    queries: Tensor  # those of all blocks, one after another
    keys: Tensor

    @classmethod
    def of(cls, blocks: list[_Block], tokens: int, device: torch.device) -> "_TreeMask":
        mask = tensor_without_values(cls, (1, 1, tokens, tokens), dtype=torch.bool, device=device)
        mask.blocks = blocks
        mask.queries = torch.from_numpy(np.concatenate([block.queries for block in blocks])).to(device)
        mask.keys = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(device)
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return _attend(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError("This model computes with its attention mask, and so cannot take packed rows.")


def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: _TreeMask, is_causal: bool = False, **settings: Any
) -> Tensor:
    """Returns `scaled_dot_product_attention` of (1, heads, tokens, width) tensors, block by block."""
    blocks, dtype = attn_mask.blocks, value.dtype

    def by_block(tensor: Tensor, indices: Tensor, sizes: list[int]) -> list[Tensor]:
        chosen = tensor.transpose(1, 2).index_select(1, indices)
        # In 16 bits the CPU's kernel is several times slower.
        wide = torch.promote_types(dtype, torch.float32) if tensor.is_cpu else dtype
        return [part.transpose(1, 2) for part in chosen.to(wide).split(sizes, 1)]

    queries = by_block(query, attn_mask.queries, [len(block.queries) for block in blocks])
    keys, values = (
        by_block(part, attn_mask.keys, [len(block.keys) for block in blocks]) for part in (key, value)
    )
    with torch.autocast("cpu", enabled=False):
        results = [
            F.scaled_dot_product_attention(
                query, key, value, block.mask, is_causal=block.mask is None, **settings
            )
            for block, query, key, value in zip(blocks, queries, keys, values, strict=True)
        ]
    wanted = [
        result.transpose(1, 2)[:, -block.results :] for block, result in zip(blocks, results, strict=True)
    ]
    return torch.cat(wanted, 1).to(dtype).transpose(1, 2)
