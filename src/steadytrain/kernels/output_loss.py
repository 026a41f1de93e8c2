"""The output layer and cross-entropy as one operation, in chunks, with gradients formed on the way."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steadytrain.kernels.linear import linear, product, spare_rows, weight_gradient

# Logits held at once: in float32, under the 32 MB above which malloc takes fresh pages.
_CHUNK_LOGITS = 7_500_000
_MIN_CHUNK_ROWS = 256


class TokenLosses(NamedTuple):
    """What the output layer gives for a batch of tokens."""

    objective: Tensor  # summed, with label smoothing; the one to differentiate
    losses: Tensor  # per token, without smoothing
    predictions: Tensor  # per token, the likeliest

    @classmethod
    def of(cls, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> "TokenLosses":
        """Returns the losses of whole logits, by torch's own operations. Targets of -100 are ignored."""
        log_probabilities = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        losses = F.nll_loss(log_probabilities, targets, reduction="none")
        objective = losses.sum()
        if smoothing:
            uniform = -(log_probabilities.mean(-1) * (targets >= 0)).sum()
            objective = (1 - smoothing) * objective + smoothing * uniform
        return cls(objective, losses.detach(), logits.argmax(-1))


def output_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> TokenLosses:
    """Returns `TokenLosses.of(F.linear(hidden, weight, bias), targets, smoothing)`, for (rows, width) `hidden`."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if not hidden.is_cpu or torch.compiler.is_compiling() or dtype not in (torch.float32, torch.bfloat16):
        return TokenLosses.of(linear(hidden, weight, bias), targets, smoothing)
    rows, training = len(hidden), torch.is_grad_enabled()
    if spare := spare_rows(hidden, weight):
        hidden, targets = F.pad(hidden, (0, 0, 0, spare)), F.pad(targets, (0, spare), value=-100)
    with torch.autocast("cpu", enabled=False):
        objective, losses, predictions = _Fused.apply(
            hidden, weight, bias, targets, smoothing, dtype, training
        )
    return TokenLosses(objective, losses[:rows], predictions[:rows])


class _Fused(torch.autograd.Function):
    """Forms the gradients in the forward pass, so that the logits are never held whole."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        classes = len(weight)
        chunks = max(1, min(-(-len(hidden) * classes // _CHUNK_LOGITS), len(hidden) // _MIN_CHUNK_ROWS))
        matrix, offsets = weight.to(dtype), None if bias is None else bias.to(dtype)
        objective, losses, predictions, hidden_grads = torch.zeros(()), [], [], []
        weight_grad = bias_grad = None
        for rows, wanted in zip(hidden.to(dtype).chunk(chunks), targets.chunk(chunks), strict=True):
            logits = product(rows, matrix, offsets)
            grad = logits.softmax(-1, dtype=dtype if training else torch.float32)
            likeliest = _argmax_of_probabilities(grad)[:, None]
            # The largest probability cannot underflow, so it gives the normaliser without another pass.
            normaliser = logits.gather(1, likeliest).float() - grad.gather(1, likeliest).float().log()
            counted, wanted = (wanted >= 0)[:, None], wanted.clamp(min=0)[:, None]
            loss = (normaliser - logits.gather(1, wanted)) * counted
            objective += (1 - smoothing) * loss.sum()
            if smoothing:
                objective += (
                    smoothing
                    * ((normaliser - logits.sum(-1, keepdim=True).float() / classes) * counted).sum()
                )
            losses.append(loss[:, 0])
            predictions.append(likeliest[:, 0])
            if not training:
                continue
            # Not scatter or mean, which would first copy all of a bfloat16 tensor to float32.
            grad[torch.arange(len(grad)), wanted[:, 0]] -= 1 - smoothing
            if smoothing:
                grad -= smoothing / classes
            grad.index_fill_(0, (~counted).nonzero()[:, 0], 0.0)
            hidden_grads.append(product(grad, matrix.t()))
            if ctx.needs_input_grad[1]:
                weight_grad = _accumulate(weight_grad, weight_gradient(grad, rows))
            bias_grad = None if bias is None else _accumulate(bias_grad, grad.sum(0))
        if training:
            ctx.save_for_backward(torch.cat(hidden_grads), weight_grad, bias_grad)
        per_token = torch.cat(losses), torch.cat(predictions)
        ctx.mark_non_differentiable(*per_token)
        return objective, *per_token

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        grads = [
            None if grad is None else torch.empty(grad.shape).copy_(grad).mul_(scale)
            for grad in ctx.saved_tensors
        ]
        return *grads, None, None, None, None


def _accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.float().add_(part)


def _argmax_of_probabilities(probabilities: Tensor) -> Tensor:
    # Non-negative floats order as their bits do, and NumPy's integer argmax is vectorised; torch's is not.
    bits = probabilities.view(torch.int16 if probabilities.dtype == torch.bfloat16 else torch.int32)
    return torch.from_numpy(bits.numpy().argmax(1))
