"""The base class of the language models, and the layers that they share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from steadytrain.errors import UsageError
from steadytrain.hardware.devices import has_fast_bfloat16
from steadytrain.hardware.torch_private import forward_hooks_of
from steadytrain.kernels import AdaptiveSoftmax, Linear, dropout
from steadytrain.kernels.lstm import is_worthwhile, wide_lstm

# Dropped weights are new tensors at every step, so cuDNN has to gather them; there is nothing to fix.
warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous")


class Features(NamedTuple):
    """What a language model computes before its output layer."""

    hidden: Tensor  # (batch, time, width), for `head`
    state: Any = None  # carried to the next window; None if the model is not recurrent
    penalties: Mapping[str, Tensor] = {}  # means that are optimised but not reported


class LanguageModel(nn.Module, ABC):
    """A model made of `features` and then `head`. They are apart so that the task can fuse the head with the loss."""

    domain = "text"
    head: nn.Linear  # or any module, such as an adapter around one
    is_whole_in_forward = (
        False  # true if `features` gives no state and no penalties, so that any wrapper will do
    )

    @abstractmethod
    def features(self, tokens: Tensor, state: Any = None) -> Features:
        """Returns the hidden states for (batch, time) tokens. `state` is the one that the last window returned."""

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the logits for (batch, time) tokens, from an empty state."""
        return self.head(self.features(tokens).hidden)

    @torch.no_grad()
    def _start_at_unigram(self, token_counts: Tensor | None) -> None:
        """Sets the head's bias to the tokens' log-frequencies, which would take many steps to learn."""
        if token_counts is None:
            raise ValueError("unigram_bias needs token_counts.")
        smoothed = token_counts.double() + 1
        self.head.bias.copy_((smoothed / smoothed.sum()).log())


def refuse_hooked_forward(model: nn.Module, called: str) -> None:
    """Refuses a hook or a patch on the `forward` of a model whose task calls another method and `head` instead."""
    if forward_hooks_of(model) or "forward" in vars(model):
        raise UsageError(
            f"The task calls `{called}` and `head` of {type(model).__name__}, so a hook on the whole model would never "
            "run. Put it on a layer, as in: model.head.register_forward_hook(...)"
        )


def output_layer(
    width: int, vocab_size: int, cutoffs: Sequence[int] | None, token_counts: Tensor | None
) -> nn.Linear:
    """Returns a language model's head: a linear layer, or an adaptive softmax if there are `cutoffs`."""
    if cutoffs is None:
        return Linear(width, vocab_size)
    if token_counts is None:
        raise ValueError("adaptive_cutoffs needs token_counts.")
    return AdaptiveSoftmax(width, token_counts, cutoffs)


def _has_cpu_lstm(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and has_fast_bfloat16()


def run_lstm(
    layer: nn.LSTM, inputs: Tensor, state: Any, weight_dropout: float = 0.0
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Runs one layer over (time, batch, width), with DropConnect on its recurrent weights.

    It returns the outputs and the last state, which is detached so that no gradient flows between windows.
    """
    if (
        inputs.is_cpu
        and torch.is_autocast_enabled("cpu")
        and not _has_cpu_lstm(torch.get_autocast_dtype("cpu"))
    ):
        with torch.autocast("cpu", enabled=False):
            return run_lstm(layer, inputs.float(), state, weight_dropout)
    if is_worthwhile(layer, inputs, state):
        weight = dropout(layer.get_parameter("weight_hh_l0"), weight_dropout)
        outputs, (hidden, cell) = wide_lstm(layer, weight, inputs, state)
    elif weight_dropout:
        if "weight_hh_l0" not in dict(layer.named_parameters()):
            raise UsageError(
                "Weight dropout cannot go with a pruned or parametrised weight_hh_l0. Set model.weight_dropout=0."
            )
        dropped = {"weight_hh_l0": dropout(layer.get_parameter("weight_hh_l0"), weight_dropout)}
        outputs, (hidden, cell) = functional_call(layer, dropped, (inputs, state), tie_weights=False)
    else:
        outputs, (hidden, cell) = layer(inputs, state)
    return outputs, (hidden.detach().to(inputs.dtype), cell.detach().to(inputs.dtype))
