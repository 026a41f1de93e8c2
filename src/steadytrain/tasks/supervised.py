"""Classification and regression on (input, target) pairs or dict batches."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steadytrain.contracts import Output, Task
from steadytrain.errors import UsageError, suggest
from steadytrain.values import Fraction, import_function


@dataclass(kw_only=True)
class _Supervised(Task):
    """Feeds the inputs to the model, and scores its prediction against the target."""

    loss: Any = None  # a module, a function or its dotted path: (prediction, target) to loss
    input_key: str | None = None  # of a dict batch; None passes every other field
    target_key: str = "target"

    domain = "samples"

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            self.loss = import_function(self.loss, "task.loss")
        if self.loss is not None and not callable(self.loss):
            raise UsageError("task.loss must be callable, as in {_target_: torch.nn.L1Loss}.")
        if any(weight.requires_grad for weight in getattr(self.loss, "parameters", list)()):
            raise UsageError(
                "task.loss has parameters, which would not be trained. Move them into the model."
            )

    @abstractmethod
    def _score(self, prediction: Tensor, target: Tensor) -> Output: ...

    def step(self, model: Any, batch: Any) -> Output:
        if isinstance(batch, (tuple, list)) and len(batch) >= 2:
            return self._score(model(*batch[:-1]), batch[-1])
        if isinstance(batch, Mapping):
            for key, field in (("target_key", self.target_key), ("input_key", self.input_key)):
                if field is not None and field not in batch:
                    raise UsageError(f"task.{key}: the batch has no field '{field}'. {suggest(field, batch)}")
            inputs = {key: value for key, value in batch.items() if key != self.target_key}
            if self.input_key or len(inputs) == 1:
                return self._score(
                    model(inputs[self.input_key or next(iter(inputs))]), batch[self.target_key]
                )
            return self._score(model(**inputs), batch[self.target_key])
        raise UsageError("The data does not fit the task: samples must be (input, target) pairs or dicts.")

    def _custom_loss(self, prediction: Tensor, target: Tensor) -> Output:
        """The loss may give a mean, a value per sample or element, or a dict of such parts to add up."""
        result, count = self.loss(prediction, target), len(target)

        def per_sample(values: Tensor) -> Tensor:
            if values.ndim:
                return values.reshape(count, -1).mean(1)
            return (values / count if getattr(self.loss, "reduction", None) == "sum" else values).expand(
                count
            )

        if not isinstance(result, Mapping):
            return Output(per_sample(result), count)
        first, *rest = parts = [per_sample(part) for part in result.values()]
        return Output(
            sum(rest, first),
            count,
            parts={name: part.sum() for name, part in zip(result, parts, strict=True)},
        )


@dataclass(kw_only=True)
class Classification(_Supervised):
    """Cross-entropy on class labels, with accuracy."""

    label_smoothing: Fraction = 0.0  # optimised, but kept out of the reported loss

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss is not None and self.label_smoothing:
            raise UsageError(
                "task.label_smoothing applies to the built-in loss only; set it on your task.loss."
            )

    def _score(self, prediction: Tensor, target: Tensor) -> Output:
        shape, kind = prediction.shape, target.dtype
        classes = len(shape) == 2 and target.shape == (shape[0],) and not kind.is_floating_point
        if self.loss is not None:
            output = self._custom_loss(prediction, target)
        elif not classes:
            raise UsageError(
                f"The model or data does not fit task=classification: it needs (batch, classes) logits and "
                f"integer targets, not {tuple(prediction.shape)} and {target.dtype} {tuple(target.shape)}."
                + (
                    " For targets that are quantities, use task=regression."
                    if target.is_floating_point()
                    else ""
                )
            )
        else:
            target = target if kind is torch.long else target.long()
            output = Output(F.cross_entropy(prediction, target, reduction="none"), shape[0])
            if self.label_smoothing:
                output.objective = F.cross_entropy(
                    prediction, target, reduction="sum", label_smoothing=self.label_smoothing
                )
        output.arrays = {"logits": prediction, "target": target}
        if classes:
            output.arrays["prediction"] = likeliest = prediction.argmax(1)
            output.metrics = {"accuracy": likeliest == target}
        return output


@dataclass(kw_only=True)
class Regression(_Supervised):
    """The default loss is each sample's mean squared error."""

    def _score(self, prediction: Tensor, target: Tensor) -> Output:
        # (batch, 1) against (batch,) would broadcast to a square and train on nonsense.
        matches = prediction.squeeze().shape == target.squeeze().shape
        if matches:
            prediction, target = prediction.reshape(target.shape).float(), target.float()
        if self.loss is not None:
            output = self._custom_loss(prediction, target)
        elif matches:
            output = Output((prediction - target).square().reshape(len(target), -1).mean(1), len(target))
        else:
            raise UsageError(
                f"The model does not fit task=regression: it predicts {tuple(prediction.shape)} "
                f"for targets of {tuple(target.shape)}."
            )
        output.arrays = {"prediction": prediction, "target": target}
        return output
