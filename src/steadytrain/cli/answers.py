"""Turns a model's raw outputs into answers: probabilities, or regression targets in their own units."""

import copy
from collections.abc import Sequence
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
            _refuse_changed_inputs(run)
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


def _refuse_changed_inputs(run: SavedRun) -> None:
    """Refuses a task that alters a batch before the model sees it, since new rows and images go straight to the model."""
    try:
        run.check_split("valid")
    except UsageError:  # Predicting needs no labelled data, so there may be none to try.
        return
    with closing(run.data.stream("valid", run.config["seed"], Shard())) as stream:
        batch = to_device(next(stream).data, next(run.model.parameters()).device)
    if not isinstance(batch, tuple | list):
        return
    read, given = batch[0].flatten().clone(), list[Tensor]()
    hook = run.model.register_forward_pre_hook(lambda _, inputs: given.extend(tensors_in(inputs[:1])))
    with hook, torch.no_grad(), preserved(run.objects), generators_preserved():
        run.task.step(run.model, batch)
    if given and not any(inputs.flatten().equal(read.to(inputs.dtype)) for inputs in given):
        raise UsageError(
            f"{type(run.task).__name__} changes the inputs before it calls the model, and new data would not get that "
            "change. Move it into the model's forward. The saved weights still fit."
        )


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
