"""Scores the labelled tokens of a padded batch with a causal model of transformers', by the shortest way that is sound.

There are two shortcuts. "packing" leaves out the padding, and computes a shared opening once. "head" goes from the last
hidden states straight to the losses, for the labelled tokens alone. `sound_shortcuts` says which a model may take.
"""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.boundary.outputs import is_from_transformers, logits_of
from steadytrain.hardware.torch_private import hooks_of
from steadytrain.kernels import Linear, TokenLosses, output_loss
from steadytrain.kernels.linear import ROW_MULTIPLE, is_plain
from steadytrain.kernels.packing import pack
from steadytrain.state import modes

# The kinds of model that may be packed. A test compares each with its padded batch, so to add one, add its name.
PACKED_MODELS = (
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_LIBRARIES = ("torch.", "transformers.", "peft.", f"{Linear.__module__}.")


def token_losses(model: Any, batch: Mapping[str, Any], shortcuts: Collection[str]) -> TokenLosses:
    """Returns the losses of the batch's labelled tokens, row by row. Its rows must be padded on the right."""
    ids, labels = batch["input_ids"], batch["labels"]
    predicts = F.pad(labels[:, 1:] >= 0, (0, 1))  # whether the next token has a label
    targets = labels[:, 1:][predicts[:, :-1]]
    if "packing" in shortcuts and ids.shape[1] <= _window(model) and not torch.compiler.is_compiling():
        inputs, wanted = _packed(ids, batch["attention_mask"].sum(1), predicts)
        if "head" not in shortcuts:
            return TokenLosses.of(model(**inputs, use_cache=False, logits_to_keep=wanted).logits[0], targets)
    else:
        inputs = {"input_ids": ids, "attention_mask": batch["attention_mask"]}
        wanted = predicts.flatten().nonzero()[:, 0]
        if "head" not in shortcuts:
            return _plain_losses(model, inputs, wanted, targets)
    head, hidden = model.get_output_embeddings(), _hidden_states(model, inputs)
    return output_loss(hidden.flatten(0, 1).index_select(0, wanted), head.weight, head.bias, targets)


def _packed(ids: Tensor, lengths: Tensor, predicts: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the model's inputs for the packed batch, and the indices there of the tokens that predict a label."""
    columns = [np.flatnonzero(row) for row in predicts.cpu().numpy()]
    # A row's last token predicts nothing, but stays: some rotary embeddings depend on the highest position.
    rows = [row[:length] for row, length in zip(ids.tolist(), lengths.tolist(), strict=True)]
    inputs, paths = pack(rows, ids.device, ROW_MULTIPLE if ids.is_cpu else 1)
    wanted = np.concatenate([path[at] for path, at in zip(paths, columns, strict=True)])
    return inputs, torch.from_numpy(wanted).to(ids.device)


def _plain_losses(model: Any, inputs: dict[str, Tensor], wanted: Tensor, targets: Tensor) -> TokenLosses:
    result = model(**inputs, use_cache=False)
    logits = logits_of(result)[:, -inputs["input_ids"].shape[1] :]  # Prompt tuning adds tokens in front.
    tokens = TokenLosses.of(logits.flatten(0, 1).index_select(0, wanted), targets)
    if not balances_experts(model):
        return tokens
    penalty = model.config.router_aux_loss_coef * result.aux_loss
    return tokens._replace(objective=tokens.objective + penalty * len(targets))


def _hidden_states(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    unwrapped = model.get_base_model() if hasattr(model, "peft_config") else model
    return unwrapped.base_model(**inputs, use_cache=False).last_hidden_state


def _window(model: Any) -> float:
    """Returns the length up to which a token attends to all before it. Packing knows no sliding window."""
    return getattr(model.config, "sliding_window", None) or math.inf


def balances_experts(model: Any) -> bool:
    """Returns whether the model's own loss has a term for the balance of its experts."""
    return getattr(getattr(model, "config", None), "output_router_logits", False)


def sound_shortcuts(model: Any, tokens: list[int]) -> list[str]:
    """Returns the shortcuts that give this model's own results on a small batch, which is made of 17 `tokens`."""
    if not (is_from_transformers(model) and _is_as_published(model)):
        return []
    # Two rows share an opening, one shares nothing, and each has another length.
    rows = [torch.tensor(row) for row in (tokens[:9], tokens[:4] + tokens[9:12], tokens[12:17])]
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(model.device)
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
    sound = []
    with modes.evaluating(model):
        for name, is_sound in ("packing", _packs_alike), ("head", _has_plain_head):
            with suppress(Exception):  # A model that cannot take a shortcut may raise anything.
                sound += [name] * is_sound(model, batch)
    return sound


def _is_as_published(model: Any) -> bool:
    """Returns whether a trial can vouch for the model. A user's hook or layer may act only in training, for example."""
    adapters = getattr(model, "peft_config", {}).values()
    if balances_experts(model) or any(
        getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters
    ):
        return False
    code = [part for layer in model.modules() for part in (type(layer), layer.forward, *hooks_of(layer))]
    return all(f"{getattr(part, '__module__', '')}.".startswith(_LIBRARIES) for part in code)


@torch.enable_grad()
def _packs_alike(model: Any, batch: dict[str, Tensor]) -> bool:
    if model.config.model_type not in PACKED_MODELS:
        return False
    # The gradients of the first weights have passed through all later layers.
    weights = [weight for weight in model.parameters() if weight.requires_grad][:2]

    def results(shortcuts: list[str]) -> list[Tensor]:
        tokens = token_losses(model, batch, shortcuts)
        return [tokens.losses, *torch.autograd.grad(tokens.objective, weights, materialize_grads=True)]

    rounding = 1e-3 if model.dtype.itemsize >= 4 else 0.15
    pairs = zip(results(["packing"]), results([]), strict=True)
    return all((packed - padded).norm() <= rounding * padded.norm() for packed, padded in pairs)


@torch.no_grad()
def _has_plain_head(model: Any, batch: dict[str, Tensor]) -> bool:
    """The logits must be the head's to the last bit, since those that a model squashes may still be close to them."""
    head, inputs = model.get_output_embeddings(), {"input_ids": batch["input_ids"][:1]}
    return is_plain(head, nn.Linear, Linear) and torch.equal(
        head(_hidden_states(model, inputs)).float(), model(**inputs, use_cache=False).logits.float()
    )
