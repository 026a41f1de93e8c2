"""A few numbers that stand for a tensor, so that two processes, or a pin and a process, can compare tensors."""

import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadytrain.tensors import is_dense, tensors_in, whole

NEAR = 1e-4  # Two tensors this close are the same one, whatever their names.
GIVEN_ROUNDING = 1e-5  # for what is computed in float32 even in a `Float64Run`: the data, and many metrics
_ROW = 4093  # a prime, so that no layer's width falls into step with it
_PROJECTIONS = 16  # They give the size of a difference to within about a fifth.
_LEAST = 1e-17  # stands for a difference in bits that is too small for the projections to show


@dataclass(frozen=True)
class Summary:
    """Says whether a tensor equals another bit for bit, and if not, about how far apart they are."""

    shape: tuple[int, ...]
    checksum: int
    # The distance between two tensors' random projections is about that between the tensors.
    projections: tuple[float, ...]
    # These three do not depend on the elements' order, so they outlast a transposition or a fusion of layers.
    sum_of_bits: int
    total: float
    norm: float

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


NOTHING = Summary((0,), 0, (), 0, 0.0, 0.0)  # stands for a gradient that did not come, and equals zeros


@functools.lru_cache(maxsize=64)
def _weights(*shape: int) -> np.ndarray:
    """Returns fixed random numbers with a mean square of 1. Unlike `Generator`'s, these never change with NumPy."""
    uniform = np.random.RandomState(0).uniform(-1, 1, shape)
    return (uniform + np.sign(uniform)) / math.sqrt(7 / 3)


def values_in(tensor: Tensor) -> np.ndarray:
    """Returns a tensor's values in float64 on the host. For a sharded one, every process must call this."""
    tensor = whole(tensor.detach())
    if not is_dense(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.cpu().double().numpy()


def summarise(tensor: Tensor | np.ndarray) -> Summary:
    """Returns the summary of a tensor, or of what `values_in` has made of one."""
    values = values_in(tensor) if isinstance(tensor, Tensor) else tensor
    flat = values.reshape(-1) + 0.0  # which turns -0 into 0
    bits = flat.view(np.uint64)
    checksum, sum_of_bits = zlib.crc32(flat.data), int((bits ^ (bits >> np.uint64(31))).sum())
    flat[~np.isfinite(flat)] = 0.0
    with np.errstate(all="ignore"):
        norm = math.sqrt(np.einsum("i,i", flat, flat))
        return Summary(values.shape, checksum, project(flat), sum_of_bits, float(flat.sum()), norm)


def project(flat: np.ndarray) -> tuple[float, ...]:
    """Returns a vector's random projections. A long one is first folded into one row. No BLAS thread is woken."""
    if rows := len(flat) // _ROW:
        folded = np.einsum("i,ij", _weights(rows), flat[: rows * _ROW].reshape(rows, _ROW))
        folded[: len(flat) % _ROW] += flat[rows * _ROW :]
        flat = folded
    return tuple(np.einsum("ij,j", _weights(_PROJECTIONS, _ROW)[:, : len(flat)], flat).tolist())


def summarise_all(tree: Any) -> list[Summary]:
    """Returns a summary of each tensor in nested containers."""
    return [summarise(tensor) for tensor in tensors_in(tree) if not tensor.is_nested]


def pooled(summaries: Iterable[Summary]) -> Summary:
    """Returns the summary of some tensors' elements together, in no particular order."""
    summaries = list(summaries)
    return Summary(
        (sum(summary.count for summary in summaries),),
        0,
        (),
        sum(summary.sum_of_bits for summary in summaries) % 2**64,
        sum(summary.total for summary in summaries),
        math.hypot(*(summary.norm for summary in summaries)),
    )


def distance(old: Summary, new: Summary, least_norm: float = 0.0) -> float:
    """Returns the norm of the difference over the larger norm, or over `least_norm`. It is 0 for the same bits."""
    is_alike = old.shape == new.shape and old.projections and new.projections
    if old.sum_of_bits == new.sum_of_bits and (old.checksum == new.checksum or not is_alike):
        return 0.0
    if is_alike:
        gaps = [ours - theirs for ours, theirs in zip(old.projections, new.projections, strict=False)]
        gap = math.hypot(*gaps) / math.sqrt(len(gaps))
    else:
        gap = min(abs(old.total - new.total), old.norm + new.norm)
    size = max(gap, abs(old.norm - new.norm)) / (max(old.norm, new.norm, least_norm) or 1.0)
    return max(size, _LEAST) if math.isfinite(size) else 1.0


def distance_of_numbers(old: float, new: float, least: float = 0.0) -> float:
    """Returns the relative difference of two numbers. NaN equals itself, and is far from all else."""
    if repr(old) == repr(new) or old == new:
        return 0.0
    size = abs(old - new) / max(abs(old), abs(new), least)
    return size if math.isfinite(size) else 1.0


def distance_of_lists(old: list[Summary], new: list[Summary]) -> float:
    """Returns the largest distance between the old and new fields of a batch, or arguments of a module.

    Their order does not count, and nor does one that only one side has, since it shows later if it matters.
    """
    fewer, more = sorted((old, new), key=len)
    return max((min(distance(one, other) for other in more) for one in fewer), default=0.0)


def pair_up(old: Mapping[str, Summary], new: Mapping[str, Summary]) -> dict[str, tuple[Summary, Summary]]:
    """Pairs two sides' named tensors, by their values where a name has changed. The keys are the new names.

    Tensors that have no partner, such as those of layers that were fused, are pooled under the first one's name.
    """
    pairs, left = {}, dict(old)
    for needs_name, needs_value in (True, True), (False, True), (True, False):
        for name in [name for name in new if name not in pairs]:
            for other in ([name] if name in left else []) if needs_name else left:
                is_near = left[other].count == new[name].count and distance(left[other], new[name]) <= NEAR
                if is_near or not needs_value:
                    pairs[name] = left.pop(other), new[name]
                    break
    if names := [*(unpaired := [name for name in new if name not in pairs]), *left]:
        pairs[names[0]] = pooled(left.values()), pooled(new[name] for name in unpaired)
    return {name: pairs[name] for name in {**new, **pairs} if name in pairs}


def differing_weights(old: Mapping[str, Summary], new: Mapping[str, Summary]) -> dict[str, float]:
    """Returns the distance of each tensor that differs. An added or removed one shows later, if it matters."""
    in_both = (old.keys() & new.keys()) - {""}  # That name is for several tensors that a pin has pooled.
    return {
        name: size
        for name, (ours, theirs) in pair_up(old, new).items()
        if (ours.count == theirs.count or name in in_both) and (size := distance(ours, theirs))
    }
