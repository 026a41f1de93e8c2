"""Turns a model's raw outputs into answers: probabilities, or regression targets in their own units."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from steadytrain.boundary.outputs import logits_of
from steadytrain.contracts import Shard
from steadytrain.data.predicting import Predictable
from steadytrain.errors import UsageError
from steadytrain.hardware.randomness import generators_preserved
from steadytrain.launch.saved_run import SavedRun
from steadytrain.state.snapshot import preserved
from steadytrain.tasks import Classification, Regression
from steadytrain.tensors import tensors_in, to_device

Kind = Literal["classes", "labels", "targets", "outputs"]
_SIZED = {"class_names", "label_names", "target_scaling"}  # only a table or images have these facts


class Answers(nn.Module):
    """Wraps a run's model so that it returns what `predict` prints. An unknown task gets the model's own outputs.

    `kind` says what the outputs mean, and `names` names their columns.
    """

    def __init__(self, run: SavedRun) -> None:
        super().__init__()
        self.model, task, facts = run.model, run.task, run.data.facts()
        self._task = task
        if isinstance(run.data, Predictable) and not task.step.__module__.startswith("steadytrain.tasks."):
            _refuse_other_answers(run)
        self.kind: Kind = "targets" if isinstance(task, Regression) else "outputs"
        self.names: Sequence[str] = facts.get("target_names", ())
        self._width: int | None = facts["output_size"] if facts.keys() & _SIZED else None
        if "label_names" in facts:
            self.kind, self.names = "labels", facts["label_names"]
        elif "class_names" in facts or _learns_softmax(task):
            of_dataset = getattr(getattr(run.data, "train", None), "classes", ())
            names = facts.get("class_names") or getattr(task, "class_names", None) or of_dataset
            self.kind, self.names = "classes", list(map(str, names)) if isinstance(names, Sequence) else ()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        outputs = logits_of(self.model(*inputs, **named))
        if self._width:
            if not isinstance(outputs, Tensor) or outputs.numel() != self._width * outputs.shape[0]:
                found = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
                raise UsageError(
                    f"The model must give {self._width} numbers for each row, and it returns {found}."
                )
            outputs = outputs.reshape(-1, self._width).float()
        if self.kind == "classes":
            return outputs.softmax(1)
        if self.kind == "labels":
            return outputs.sigmoid()
        return self._task.in_own_units(outputs) if isinstance(self._task, Regression) else outputs


def _refuse_other_answers(run: SavedRun) -> None:
    """Refuses a task whose `step` does more than call the model, since new rows and images go straight to the model."""
    try:
        run.check_split("valid")
    except UsageError:  # Predicting needs no labelled data, so there may be none to try.
        return
    with closing(run.data.stream("valid", run.config["seed"], Shard())) as stream:
        batch = to_device(next(stream).data, next(run.model.parameters()).device)
    if isinstance(batch, tuple | list) and (changed := _changed_by_step(run, batch)):
        advice = (
            "Change the targets in task.loss, and let the model predict them in their own units."
            if changed == "targets"
            else "Move it into the model's forward. The saved weights still fit."
        )
        raise UsageError(
            f"{type(run.task).__name__}.step changes the {changed}, and new data would not get that change. {advice}"
        )


def _changed_by_step(run: SavedRun, batch: Sequence[Any]) -> str | None:
    """Returns what the task's `step` alters on a batch's way through the model, in words for a message."""

    def scored_by(step: Callable[..., Any]) -> Mapping[str, Any]:
        with torch.no_grad(), preserved(run.objects), generators_preserved():
            return getattr(step(run.model, copy.deepcopy(batch)), "arrays", {})

    given: list[Tensor] = []

    def record(model: nn.Module, inputs: tuple[Any, ...]) -> None:
        given.extend(tensor.clone() for tensor in tensors_in(inputs[:1]))

    # First of all hooks, since a user's own may change the inputs, and does so for new data too.
    with run.model.register_forward_pre_hook(record, prepend=True):
        scored = scored_by(run.task.step)
    if given and not any(inputs.flatten().equal(batch[0].flatten().to(inputs.dtype)) for inputs in given):
        return "inputs"
    if isinstance(run.task, Regression):
        base, parts = Regression.step, {"target": "targets", "prediction": "model's outputs"}
    elif isinstance(run.task, Classification):
        base, parts = Classification.step, {"logits": "model's outputs"}
    else:
        return None
    try:
        plain = scored_by(partial(base, run.task))
    except (
        Exception
    ):  # The step may adapt a model that the built-in one cannot call. `Answers` then says why.
        return None
    return next((part for name, part in parts.items() if _differ(scored.get(name), plain[name])), None)


def _differ(found: Any, expected: Any) -> bool:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor) and found.numel() == expected.numel()):
        return False
    return not found.flatten().double().allclose(expected.flatten().double(), 1e-4, 1e-6, equal_nan=True)


def _learns_softmax(task: Any) -> bool:
    return isinstance(task, Classification) and isinstance(task.loss, nn.CrossEntropyLoss | nn.NLLLoss | None)


def _turn_back(task: Regression, module: nn.Module, inputs: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        return task.in_own_units(result)
    result.logits = task.in_own_units(result.logits)
    return result


def in_own_units(model: nn.Module, task: Any) -> nn.Module:
    """Returns the model, or if it predicts a standardised target, a twin that shares its weights and undoes that."""
    if not (isinstance(task, Regression) and task.target_scaling):
        return model
    twin = copy.copy(model)
    vars(twin).update({name: copy.copy(value) for name, value in vars(model).items() if "hooks" in name})
    twin.register_forward_hook(partial(_turn_back, task))
    vars(twin)["twin_of"] = model  # assigned in the usual way, it would become a submodule
    return twin


def as_trained(model: Any) -> Any:
    """Undoes `in_own_units`, for a model that is to train on or to take a checkpoint."""
    return getattr(model, "twin_of", model)
