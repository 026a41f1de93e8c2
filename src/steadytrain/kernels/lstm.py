"""Trains a wide LSTM layer on the CPU. Each product that needs no earlier step is taken once for the whole window."""

from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.hardware.devices import has_fast_bfloat16
from steadytrain.hardware.torch_private import onednn_linear_adding
from steadytrain.kernels.linear import is_plain, prefers_onednn, product

# With fewer weights or steps than these, torch's own layer is faster.
_WIDE, _LONG = 2**21, 8
_aten = torch.ops.aten


def _dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32


def is_worthwhile(layer: Any, inputs: Tensor, state: Any) -> bool:
    """Returns whether `wide_lstm` can stand in for this call of the layer, and is faster."""
    if not (inputs.is_cpu and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return False
    if not is_plain(layer, nn.LSTM) or any(part.requires_grad for part in state or ()):
        return False
    weight = layer.weight_hh_l0
    return (
        (layer.num_layers, layer.bias, layer.batch_first, layer.bidirectional, layer.proj_size)
        == (1, True, False, False, 0)
        and weight.numel() + layer.weight_ih_l0.numel() >= _WIDE
        and inputs.ndim == 3
        and len(inputs) >= _LONG
        and weight.dtype == torch.float32
        and (
            has_fast_bfloat16()
            if _dtype() == torch.bfloat16
            else _dtype() == weight.dtype and prefers_onednn(inputs, weight)
        )
    )


def wide_lstm(
    layer: Any, hidden_weight: Tensor, inputs: Tensor, state: Any
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns `layer(inputs, state)`, with `hidden_weight` as the recurrent weight. Ask `is_worthwhile` first.

    The last cell state has no gradient.
    """
    hidden, cell = state or torch.zeros(2, 1, inputs.shape[1], layer.hidden_size)
    weights, dtype = (layer.weight_ih_l0, hidden_weight, layer.bias_ih_l0 + layer.bias_hh_l0), _dtype()
    with torch.autocast("cpu", enabled=False):
        outputs, cell = _Window.apply(
            *(tensor.to(dtype) for tensor in (inputs, *weights, hidden[0])), cell[0].float()
        )
    return outputs, (outputs[-1:].clone(), cell[None])


class _Window(torch.autograd.Function):
    """An LSTM layer over a whole window. Products are in the inputs' dtype, and the gates and the cell in float32."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        input_weight: Tensor,
        hidden_weight: Tensor,
        bias: Tensor,
        hidden: Tensor,
        cell: Tensor,
    ) -> tuple[Tensor, Tensor]:
        (length, rows), width = inputs.shape[:2], hidden.shape[1]
        inputs = inputs.flatten(0, 1)
        from_inputs = product(inputs, input_weight, bias).view(length, rows, -1)
        hiddens = inputs.new_empty(length + 1, rows, width)
        hiddens[0] = hidden
        # In the usual terms, `admit` is the input gate, `keep` the forget gate and `show` the output gate.
        recur, activations = onednn_linear_adding(hidden_weight, rows), []
        for at in range(length):
            gates = recur(hiddens[at], from_inputs[at]).float()
            candidate = gates[:, 2 * width : 3 * width].tanh()
            admit, keep, _, show = gates.sigmoid_().chunk(4, 1)
            earlier, cell = cell, torch.addcmul(keep * cell, admit, candidate)
            torch.mul(show, squashed := cell.tanh(), out=hiddens[at + 1])
            activations += [gates, candidate, earlier, squashed]
        ctx.save_for_backward(inputs, input_weight, hidden_weight, hiddens, *activations)
        ctx.mark_non_differentiable(cell)
        return hiddens[1:].clone(), cell

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, output_grads: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, input_weight, hidden_weight, hiddens, *activations = ctx.saved_tensors
        grads = _gate_grads(output_grads.contiguous(), hidden_weight, activations).flatten(0, 1)
        by_gate = grads.t().contiguous() if prefers_onednn(grads, inputs.t()) else grads.t()
        for_inputs, for_input_weight, for_hidden_weight, for_bias, *_unused = ctx.needs_input_grad
        return (
            product(grads, input_weight.t()).unflatten(0, output_grads.shape[:2]) if for_inputs else None,
            product(by_gate, inputs.t()) if for_input_weight else None,
            product(by_gate, hiddens[:-1].flatten(0, 1).t()) if for_hidden_weight else None,
            grads.sum(0) if for_bias else None,
            None,
            None,
        )


def _gate_grads(output_grads: Tensor, hidden_weight: Tensor, activations: list[Tensor]) -> Tensor:
    """Returns the gradients of every step's four gates, before their sigmoid or tanh."""
    length, rows, width = output_grads.shape
    grads = output_grads.new_empty(length, rows, 4 * width)
    recur = onednn_linear_adding(hidden_weight.t(), rows)
    cell_grad, step_grad = torch.zeros(rows, width), torch.zeros(rows, 4 * width)
    admit_grad, keep_grad, candidate_grad, show_grad = step_grad.chunk(4, 1)
    for at in reversed(range(length)):
        gates, candidate, earlier, squashed = activations[4 * at : 4 * at + 4]
        admit, keep, _, show = gates.chunk(4, 1)
        hidden_grad = output_grads[at] if at == length - 1 else recur(grads[at + 1], output_grads[at])
        hidden_grad = hidden_grad.float()
        cell_grad += _aten.tanh_backward(hidden_grad * show, squashed)
        torch.mul(cell_grad, candidate, out=admit_grad)
        torch.mul(cell_grad, earlier, out=keep_grad)
        torch.mul(hidden_grad, squashed, out=show_grad)
        _aten.sigmoid_backward(step_grad, gates, grad_input=step_grad)
        _aten.tanh_backward(cell_grad * admit, candidate, grad_input=candidate_grad)
        grads[at] = step_grad
        cell_grad *= keep
    return grads
