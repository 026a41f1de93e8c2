"""Turns a model's raw outputs into answers: probabilities, or regression targets in their own units."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from steadytrain.boundary.outputs import logits_of
from steadytrain.boundary.torch_losses import Watching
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
        self.kind: Kind = "targets" if isinstance(task, Regression) else "outputs"
        self.names: Sequence[str] = facts.get("target_names", ())
        self._width: int | None = facts["output_size"] if facts.keys() & _SIZED else None
        if "label_names" in facts:
            self.kind, self.names = "labels", facts["label_names"]
        elif "class_names" in facts or _learns_softmax(task):
            of_dataset = getattr(getattr(run.data, "train", None), "classes", ())
            names = facts.get("class_names") or getattr(task, "class_names", None) or of_dataset
            self.kind, self.names = "classes", list(map(str, names)) if isinstance(names, Sequence) else ()
        if isinstance(run.data, Predictable) and not task.step.__module__.startswith("steadytrain.tasks."):
            self._refuse_other_answers(run)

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
        return self._in_own_units(outputs)

    def _in_own_units(self, numbers: Tensor) -> Tensor:
        return self._task.in_own_units(numbers) if isinstance(self._task, Regression) else numbers

    def _refuse_other_answers(self, run: SavedRun) -> None:
        """Refuses a task whose `step` scores other answers than these, since new data goes straight to the model."""
        try:
            run.check_split("valid")
        except UsageError:  # Predicting needs no labelled data, so there may be none to try.
            return
        with closing(run.data.stream("valid", run.config["seed"], Shard())) as stream:
            batch = to_device(next(stream).data, next(run.model.parameters()).device)
        if not isinstance(batch, tuple | list):
            return
        step = f"{type(run.task).__name__}.step"
        given, scored = _watch_step(run, batch)
        if given and not any(inputs.flatten().equal(batch[0].flatten().to(inputs.dtype)) for inputs in given):
            raise UsageError(
                f"{step} changes the inputs, and new data would not get that change. "
                "Move it into the model's forward. The saved weights still fit."
            )
        with _leaving_no_trace(run):
            answers = self(batch[0])
        # One loss of the answers is enough, since a task may add others, such as one at a temperature.
        verdicts = {self._agrees(answers, batch[-1], *pair) for pair in scored}
        if False in verdicts and True not in verdicts:
            raise UsageError(
                f"{step} changes or rescales the model's outputs or the targets, so a prediction would not be what the "
                "run has scored. Move a change of the outputs into the model's forward. For a loss of your own, "
                "keep task=classification or task=regression, and give it as task.loss."
            )

    def _agrees(self, answers: Tensor, targets: Tensor, prediction: Tensor, against: Tensor) -> bool | None:
        """Returns whether a loss of `prediction` against `against` scores the answers, or None if it is of another thing."""
        if prediction.numel() != answers.numel() or against.numel() != targets.numel():
            return None
        prediction = prediction.reshape(answers.shape)
        if self.kind in ("classes", "labels"):
            if not _close(against, targets):
                return None
            probabilities = prediction.softmax(1) if self.kind == "classes" else prediction.sigmoid()
            return _close(probabilities, answers) or _close(prediction, answers)
        # A task may score in the targets' own units, or in standardised ones.
        return any(
            _close(units(prediction), answers) and _close(units(against.reshape(answers.shape)), targets)
            for units in (torch.clone, self._in_own_units)
        )


def _watch_step(run: SavedRun, batch: Sequence[Any]) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Runs the task's `step`. Returns the inputs that the model got, and each prediction and target that was scored."""
    given: list[Tensor] = []

    def record(model: nn.Module, inputs: tuple[Any, ...]) -> None:
        given.extend(tensor.clone() for tensor in tensors_in(inputs[:1]))

    # First of all hooks, since a user's own may change the inputs, and does so for new data too.
    with (
        run.model.register_forward_pre_hook(record, prepend=True),
        _leaving_no_trace(run),
        Watching() as losses,
    ):
        arrays = getattr(run.task.step(run.model, copy.deepcopy(batch)), "arrays", {})
    scored = [(call.input, call.target) for call in losses.calls]
    scored.append((arrays.get("logits", arrays.get("prediction")), arrays.get("target")))
    return given, [pair for pair in scored if all(isinstance(part, Tensor) for part in pair)]


@contextmanager
def _leaving_no_trace(run: SavedRun) -> Iterator[None]:
    with torch.no_grad(), preserved(run.objects), generators_preserved():
        yield


def _close(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.flatten().double(), expected.flatten().double()
    return found.allclose(
        expected, rtol=0, atol=1e-4 * float(expected.nan_to_num(0).abs().max()), equal_nan=True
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
