"""Classification and regression on (input, target) pairs or dict batches."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steadytrain.boundary.losses import as_sums, form_key, forms_of
from steadytrain.boundary.outputs import logits_of
from steadytrain.boundary.torch_losses import Call, Watching
from steadytrain.contracts import Output, State, Task, Text, Values
from steadytrain.contracts.settings import Fraction, Mode, as_tag_name, import_function
from steadytrain.errors import UsageError, suggest
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.state.modules import Buffers
from steadytrain.state.snapshot import preserved
from steadytrain.tasks import labels as several_labels
from steadytrain.tasks import scores


@dataclass(kw_only=True)
class _Supervised(Task):
    """Feeds the inputs to the model, and scores its prediction against the target."""

    loss: Any = None  # a module, a function or its dotted path: (prediction, target) to loss
    input_key: str | None = None  # of a dict batch; None passes every other field
    target_key: str = "target"
    targets_with_gaps: Sequence[str] | None = None  # of a table's several, those that are NaN in some rows

    domain = "samples"

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            self.loss = import_function(self.loss, "task.loss")
        if self.loss is not None and not callable(self.loss):
            raise UsageError("task.loss must be callable, as in {_target_: torch.nn.L1Loss}.")
        if self.targets_with_gaps and getattr(self.loss, "__module__", "").startswith("torch."):
            raise UsageError(
                f"Some rows have no '{self.targets_with_gaps[0]}', and torch's losses cannot pass over those. "
                "Leave out task.loss, or give one of your own that passes over the targets that are NaN."
            )
        if any(weight.requires_grad for weight in getattr(self.loss, "parameters", list)()):
            raise UsageError(
                "task.loss has parameters, which would not be trained. Move them into the model."
            )

    def load_state_dict(self, state: State) -> None:
        if isinstance(self.loss, nn.Module):  # a checkpoint of format 2 has the loss's changed buffers here
            Buffers(self.loss, persistent_too=True).load_state_dict(state)

    @abstractmethod
    def _score(self, prediction: Tensor, target: Tensor, is_training: bool) -> Output: ...

    def step(self, model: Any, batch: Any) -> Output:
        if isinstance(batch, (tuple, list)) and len(batch) >= 2:
            if model.training and self.loss is None and getattr(model, "is_ensemble", False):
                return self._score_members(model(*batch[:-1], by_member=True), batch[-1])
            return self._score(self._as_scored(model(*batch[:-1])), batch[-1], model.training)
        if isinstance(batch, Mapping):
            for key, name in (("target_key", self.target_key), ("input_key", self.input_key)):
                if name is not None and name not in batch:
                    raise UsageError(f"task.{key}: the batch has no field '{name}'. {suggest(name, batch)}")
            inputs = {key: value for key, value in batch.items() if key != self.target_key}
            if self.input_key or len(inputs) == 1:
                prediction = model(inputs[self.input_key or next(iter(inputs))])
            else:
                prediction = model(**inputs)
            return self._score(self._as_scored(prediction), batch[self.target_key], model.training)
        raise UsageError("The data does not fit the task: samples must be (input, target) pairs or dicts.")

    def _score_members(self, predictions: Tensor, target: Tensor) -> Output:
        """Reports the loss of an ensemble's mean prediction, and optimises the mean of its members' own losses."""
        output = self._score(predictions.mean(0), target, True)
        own = self._score(predictions.flatten(0, 1), torch.cat([target] * len(predictions)), True)
        output.objective = (own.loss if own.objective is None else own.objective).sum() / len(predictions)
        return output

    def _as_scored(self, prediction: Any) -> Any:
        """Returns the model's logits. A user's loss gets the whole output, unless transformers has wrapped it."""
        if self.loss is not None and not hasattr(prediction, "to_tuple"):
            return prediction
        return logits_of(prediction)

    def _own_loss(self, prediction: Tensor, target: Tensor, is_training: bool) -> tuple[Output, list[Call]]:
        """Returns the output of the user's loss, and the calls that it made to torch's losses."""
        if torch.compiler.is_compiling():  # which could not follow what is done with the calls
            return torch.compiler.disable(self._own_loss)(prediction, target, is_training)
        with Watching(keeps_terms=True) as watching:
            result = self.loss(prediction, target)
        key = form_key("task.loss", is_training)
        return as_sums(result, len(target), watching.calls, forms_of(self), key), watching.calls

    def _slopes(self, prediction: Tensor, target: Tensor, by: Tensor) -> Tensor:
        """Returns where the user's loss has a gradient by `by`, the prediction or the target. It masks the rest."""
        with torch.enable_grad(), generators_preserved(by.device), preserved({"task.loss": self.loss}):
            loss = self._own_loss(prediction, target, False)[0].loss.sum()
            return torch.autograd.grad(loss, by, materialize_grads=True)[0].nan_to_num(0) != 0


@dataclass(kw_only=True)
class Classification(_Supervised):
    """Cross-entropy on class labels, with accuracy. A whole split also gets macro F1, MCC and AUROC."""

    label_smoothing: Fraction = 0.0  # optimised, but kept out of the reported loss
    class_names: Sequence[str] | None = None  # where the data knows them
    label_names: Sequence[str] | None = None  # instead of classes, where a sample may have several labels

    wants_arrays = ("_labels", "_surprises", "_margin", "_by_label")
    metric_modes: ClassVar[Mapping[str, Mode]] = {"macro_f1": "max", "mcc": "max", "auroc": "max"}
    untracked = ("_counted_classes",)
    _counted_classes = torch.empty(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss is not None and self.label_smoothing:
            raise UsageError(
                "task.label_smoothing applies to the built-in loss only; set it on your task.loss."
            )

    def _score(self, prediction: Tensor, target: Tensor, is_training: bool) -> Output:
        if self.label_names:
            if self.loss is None:
                output = several_labels.loss_of_labels(prediction, target, self.label_smoothing)
            else:
                output = self._own_loss(prediction, target, is_training)[0]
            return several_labels.add_accuracy(output, prediction, target)
        if self.loss is not None:
            return self._score_by_own_loss(prediction, target, is_training)
        shape, kind = prediction.shape, target.dtype
        if len(shape) != 2 or target.shape != (shape[0],) or kind.is_floating_point:
            raise UsageError(
                f"The model or data does not fit task=classification: it needs (batch, classes) logits and "
                f"integer targets, not {tuple(shape)} and {kind} {tuple(target.shape)}."
                + (" For targets that are quantities, use task=regression." if kind.is_floating_point else "")
            )
        target, likeliest = target if kind is torch.long else target.long(), prediction.argmax(1)
        output = Output(
            F.cross_entropy(prediction, target, reduction="none"),
            _labels_in(target),
            metrics={"accuracy": likeliest == target},
            arrays={"logits": prediction, "target": target, "prediction": likeliest},
        )
        if not torch.is_grad_enabled():
            output.arrays = {**output.arrays, **_for_summary(prediction, target)}
        if self.label_smoothing:
            output.objective = F.cross_entropy(
                prediction, target, reduction="sum", label_smoothing=self.label_smoothing
            )
        return output

    def _score_by_own_loss(self, prediction: Tensor, target: Tensor, is_training: bool) -> Output:
        output, calls = self._own_loss(prediction, target, is_training)
        ignored = {call.ignored for call in calls if call.ignored is not None}
        takes_logits = any(call.input is prediction and call.ignored is not None for call in calls)
        shape, output.arrays = prediction.shape, {"logits": prediction, "target": target}
        # Past two axes, the classes may be on another than the second.
        has_classes = len(shape) == 2 or (len(shape) > 2 and takes_logits)
        if not has_classes or target.shape != shape[:1] + shape[2:] or target.is_floating_point():
            return output
        output.arrays["prediction"] = likeliest = prediction.argmax(1)
        if shape[1] > 1 and "accuracy" not in output.metrics:  # one logit has no likeliest class
            labels = target.long()
            if len(self._counted_classes) != shape[1]:
                self._counted_classes = self._find_counted_classes(prediction, target)
            known = labels.clamp(0, shape[1] - 1)
            counted = (known == labels) & self._counted_classes.to(labels.device)[known]
            for label in ignored:
                counted &= labels != label
            output.metrics = {**output.metrics, "accuracy": (likeliest == labels) & counted}
            output.metric_counts = {**output.metric_counts, "accuracy": counted.sum()}
            if len(shape) == 2:
                output.arrays |= _for_summary(prediction, labels.masked_fill(~counted, -1))
        return output

    def _find_counted_classes(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns for each class whether the user's loss learns from it, or masks it as padding or unknown."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._find_counted_classes)(prediction, target)
        classes, places = prediction.shape[1], torch.arange(target.numel(), device=target.device)
        # An undecided prediction is in the domain of any loss, and no loss is flat there.
        undecided = torch.full_like(prediction, 1 / classes, requires_grad=True)
        counted = torch.zeros(classes, dtype=torch.bool, device=target.device)

        def try_labels(labels: Tensor) -> None:
            labels = labels.view(target.shape)
            counted[labels[self._slopes(undecided, labels.to(target.dtype), undecided).any(1)]] = True

        try:
            for first in range(0, classes, len(places)):
                try_labels((places + first) % classes)
            for label in (~counted).nonzero().flatten().tolist():  # alone, for a loss that picks hard samples
                try_labels(torch.full_like(places, label))
        except Exception:  # the loss takes only real labels
            return torch.ones_like(counted)
        return counted if counted.any() else ~counted

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Values:
        if self.label_names:
            return several_labels.summary_of_labels(arrays["_by_label"], self.label_names)
        if "_labels" not in arrays:
            return {}
        counted = arrays["_labels"][:, 0] >= 0
        targets, predictions = arrays["_labels"][counted].T
        summary: dict[str, Any] = {
            "macro_f1": scores.macro_f1(targets, predictions),
            "mcc": scores.matthews_correlation(targets, predictions),
            "confusion_matrix": Text(scores.confusion_matrix(targets, predictions, self.class_names)),
        }
        if "_surprises" in arrays and len(samples) == len(counted):  # Otherwise a sample has several rows.
            named = np.array(samples)[counted], arrays["_labels"][counted], arrays["_surprises"][counted]
            has_logits = isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss | None)
            summary["mistakes"] = Text(scores.worst_mistakes(*named, self.class_names, has_logits))
        return summary | (
            {"auroc": scores.auroc(targets == 1, arrays["_margin"][counted])} if "_margin" in arrays else {}
        )


def _for_summary(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Returns the few numbers per sample that `summarise` needs, since a whole split's logits might not fit."""
    both = torch.stack([labels, logits.argmax(1)], 1)
    arrays = {"_labels": both, "_surprises": -logits.float().log_softmax(1).gather(1, both.clamp(min=0))}
    return arrays | ({"_margin": logits[:, 1].float() - logits[:, 0].float()} if logits.shape[1] == 2 else {})


def _labels_in(target: Tensor) -> Tensor | int:
    """Returns the number of labels that count: torch ignores -100."""
    if target.is_cpu and not torch.compiler.is_compiling():
        return len(labels := target.tolist()) - labels.count(-100)  # quicker than two calls of torch
    return (target != -100).sum()


@dataclass(kw_only=True)
class Regression(_Supervised):
    """Regression, by default on each sample's mean squared error. A whole split also gets `mae` and `rmse`."""

    # A mean and a scale, or a list of each. With them, the model predicts standardised targets.
    target_scaling: tuple[Any, Any] | None = None
    # The names of a table's several targets. A missing value among them is NaN.
    target_names: Sequence[str] | None = None

    wants_arrays = ("_errors",)
    metric_modes: ClassVar[Mapping[str, Mode]] = {"mae": "min", "rmse": "min"}

    def in_own_units(self, prediction: Tensor) -> Tensor:
        """Returns the prediction in the target's own units, by undoing `target_scaling`."""
        if self.target_scaling is None:
            return prediction
        mean, scale = self.target_scaling
        if self.target_names:
            mean, scale = (torch.tensor(values, device=prediction.device) for values in (mean, scale))
        return prediction.float() * scale + mean

    def _score(self, prediction: Tensor, target: Tensor, is_training: bool) -> Output:
        prediction = self.in_own_units(prediction)
        # (batch, 1) against (batch,) would broadcast to a square and train on nonsense.
        matches = prediction.squeeze().shape == target.squeeze().shape
        if matches:
            kind = torch.promote_types(prediction.dtype, torch.float32)
            prediction, target = prediction.reshape(target.shape).to(kind), target.to(kind)
        if matches and self.target_names and self.target_scaling:
            output = self._loss_of_several(prediction, target, is_training)
        elif self.loss is not None:
            output = self._own_loss(prediction, target, is_training)[0]
        elif matches:
            output = Output((prediction - target).square().reshape(len(target), -1).mean(1), len(target))
            if self.target_scaling:  # so that the gradients, and what clips them, do not depend on the unit
                output.objective = output.loss / self.target_scaling[1] ** 2
        else:
            raise UsageError(
                f"The model does not fit task=regression: it predicts {tuple(prediction.shape)} "
                f"for targets of {tuple(target.shape)}."
            )
        output.arrays = {"prediction": prediction, "target": target}
        if matches and not torch.is_grad_enabled():
            errors = (prediction - target).reshape(len(target), -1)
            used = self._targets_in_use(prediction, target).reshape(errors.shape)
            errors = errors.where(used, 0)
            parts = torch.stack([errors.abs(), errors.square(), used.to(errors.dtype)], 1)
            output.arrays["_errors"] = parts if self.target_names else parts.mean(2)
        return output

    def _loss_of_several(self, prediction: Tensor, target: Tensor, is_training: bool) -> Output:
        """Returns the loss on standardised targets, since in their own units the largest would decide alone."""
        mean, scale = map(prediction.new_tensor, self.target_scaling or ())
        prediction, target = (prediction - mean) / scale, (target - mean) / scale
        if self.loss is not None:
            return self._own_loss(prediction, target, is_training)[0]
        is_known = ~target.isnan()
        return Output(((prediction - target.nan_to_num()) * is_known).square().sum(1), is_known.sum())

    def _targets_in_use(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Returns which targets the loss does not mask. If it is flat at the prediction, other points are tried."""
        if self.loss is None:
            return ~target.isnan()
        used = torch.zeros_like(target, dtype=torch.bool)
        given, far = target.clone().requires_grad_(), 100 * (1 + target.nan_to_num(0).abs())
        for trial in (prediction, target + 1e-3 * (1 + target.abs()), target + far, target - far):
            with suppress(Exception):  # the point may lie outside its domain
                used |= self._slopes(trial.nan_to_num(0), given, given)
            if used.all():
                break
        return used

    def summarise(self, split: str, samples: Sequence[int], arrays: Mapping[str, Any]) -> Values:
        if "_errors" not in arrays:
            return {}
        means = arrays["_errors"].astype(float).mean(0).reshape(3, -1)
        by_prefix = {f"{as_tag_name(name)}/": means[:, at] for at, name in enumerate(self.target_names or ())}
        return {
            f"{prefix}{name}": value
            for prefix, (absolute, squared, used) in {"": means.mean(1), **by_prefix}.items()
            if used
            for name, value in {"mae": absolute / used, "rmse": (squared / used) ** 0.5}.items()
        }
