"""Predicting the next token."""

from typing import Any

import torch
from torch import Tensor, nn

from steadytrain.boundary.outputs import is_from_transformers, logits_of
from steadytrain.contracts import Output, State, Task
from steadytrain.contracts.data import Tokenizer
from steadytrain.errors import UsageError
from steadytrain.kernels import TokenLosses, head_loss
from steadytrain.models import LanguageModel
from steadytrain.models.language_model import refuse_hooked_forward
from steadytrain.tasks.sampling import sample
from steadytrain.tensors import map_tensors

_PROMPT_TOKENS, _SAMPLED_TOKENS = 8, 24


class Language(Task):
    """Next-token prediction, with a `LanguageModel` or any module from (batch, time) tokens to logits."""

    domain = "text"
    counts_tokens = True
    untracked = ("_carried", "tokenizer")

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._carried: Any = None
        self._device = torch.device("cpu")

    def step(self, model: Any, batch: dict[str, Any]) -> Output:
        inputs, targets, count = batch["input"], batch["target"], batch["count"]
        parts: dict[str, Tensor] = {}
        if isinstance(model, LanguageModel):
            hidden, self._carried, penalties = model.features(inputs, self._carried)
            tokens = head_loss(model.head, hidden.flatten(0, 1), targets.flatten())
            parts = {name: penalty * count for name, penalty in penalties.items()}
        else:
            tokens = TokenLosses.of(self._logits(model, inputs).flatten(0, 1), targets.flatten())
        losses, predictions = tokens.losses.view_as(targets), tokens.predictions.view_as(targets)
        return Output(
            loss=losses.sum(1),
            count=count,
            objective=sum(parts.values(), tokens.objective),
            parts=parts,
            metrics={"accuracy": (predictions == targets).sum()},
            arrays={"loss": losses, "prediction": predictions, "target": targets},
        )

    def check_model(self, model: nn.Module, configured: nn.Module) -> None:
        if isinstance(model, LanguageModel):
            refuse_hooked_forward(model, "features")
        elif isinstance(configured, LanguageModel) and not configured.is_whole_in_forward:
            name = type(configured).__name__
            raise UsageError(
                f"build_model wraps {name}, whose `forward` carries no state between windows and gives no penalties.\n"
                f"Make the wrapper a LanguageModel that passes on `features` and `head`, or subclass {name}."
            )

    def _logits(self, model: Any, inputs: Tensor) -> Tensor:
        if is_from_transformers(model):  # whose output layer may have spare rows
            return model(input_ids=inputs, use_cache=False).logits
        logits, expected = logits_of(model(inputs)), (*inputs.shape, len(self.tokenizer))
        if getattr(logits, "shape", None) != expected:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UsageError(
                f"The model does not fit task=language: it returned {found}, not logits {expected}."
            )
        return logits

    def reset(self) -> None:
        self._carried = None

    def describe(self, batch: dict[str, Any]) -> list[str]:
        return [self.tokenizer.decode(row) for row in batch["input"].tolist()]

    def examples_to_log(self, model: Any, batch: dict[str, Any], count: int) -> list[str]:
        """Returns the text that the model samples after the first tokens of each row, which are in brackets."""
        window, texts = batch["input"].shape[1], []
        for seed, prompt in enumerate(batch["input"][:count, :_PROMPT_TOKENS].tolist()):
            following = sample(model, prompt, _SAMPLED_TOKENS, window=window, seed=seed)
            start = self.tokenizer.decode(prompt)
            texts.append(f"[{start}]{self.tokenizer.decode(prompt + following)[len(start) :]}")
        return texts

    def to(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> State:
        return {"carried": self._carried}

    def load_state_dict(self, state: State) -> None:
        self._carried = map_tensors(lambda tensor: tensor.to(self._device), state["carried"])
