"""Converts whatever a task or a loss returns to sums and their counts, which is all that the engine works with.

A `Mean` says how it combines across batches, and so does a sum with its count. A bare number does not. It is
optimised as it is, and the start-up probe measures its form (mean or sum), which decides how batches combine.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from steadytrain.boundary.torch_losses import Call, Watching
from steadytrain.contracts import Mean, Output, Task
from steadytrain.errors import UsageError
from steadytrain.tensors import has_float64

# What a bare number is: a mean over the items that a torch loss inside it counts, a mean over the samples, or a sum.
Form = Literal["counted", "mean", "sum"]
_OUR_TASKS = {f"steadytrain.tasks.{name}" for name in ("supervised", "language", "translation", "chat")}


class Bare(NamedTuple):
    """A number that came without a count, so that the probe must measure whether it is a mean or a sum."""

    value: Tensor
    divisor: Tensor | int | None  # what the torch loss behind it divided by
    forms: tuple[Form, ...]  # the forms that it may have, the likeliest first
    is_excused: bool  # it may depend on the batching, being a torch loss's own result or a `Mean`
    key: str  # under which `forms_of` has its form


@dataclass(slots=True)
class Sums(Output):
    """An `Output` whose values are all converted to sums. A part's own count is in `metric_counts`, as parts/NAME."""

    is_undivided: bool = False  # the gradient is that of the sum itself
    adds_its_parts: bool = False  # the loss of several batches is the sum of their parts' means
    declared: set[str] = field(default_factory=set)  # the names of the values that were a `Mean`
    bare: dict[str, Bare] = field(default_factory=dict)


_NOTHING_NOTED = Sums(None)


def notes_on(output: Output) -> Sums:
    """Returns what `as_sums` noted about an output, or blank notes for a plain `Output` that needed no converting."""
    return output if type(output) is Sums else _NOTHING_NOTED


def has_our_step(task: Task) -> bool:
    """Returns whether the task's `step` is that of a shipped task, which gives sums by construction."""
    return type(task).step.__module__ in _OUR_TASKS and "step" not in vars(task)


def forms_of(task: Task) -> dict[str, Form]:
    """Returns the forms that the probe has measured, by `form_key`. The task holds them, for its step to find."""
    return vars(task).get("loss_forms", {})


def form_key(name: str, is_training: bool) -> str:
    """Returns the prefix of the keys of a loss's forms. It names the mode, since a form may differ in evaluation."""
    return f"{'train' if is_training else 'eval'}/{name}/"


def _name_of(loss: Any) -> str:
    function = getattr(loss, "func", loss)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}:{function.__code__.co_firstlineno}" if name == "<lambda>" else name


def run_loss(
    loss: Callable[..., Any] | None, task: Task, model: Any, data: Any, samples: int, watches: bool = False
) -> Output:
    """Calls `loss`, or else the task's step, and returns sums. It watches torch's losses only where needed."""
    forms, calls = forms_of(task), list[Call]()
    key = form_key(_name_of(loss) if loss else "step", model.training)
    if watches or (forms and "counted" in [form for name, form in forms.items() if name.startswith(key)]):
        with Watching() as watching:
            result = (loss or task.step)(model, data)
        calls = watching.calls
    else:
        result = (loss or task.step)(model, data)
    if isinstance(result, Output) and _has_only_sums(result):
        return result
    if isinstance(result, Mapping):
        if not hasattr(result, "to_tuple"):  # which marks transformers' ModelOutput
            raise UsageError(
                "The task's step returned a dict. Return the loss, or to log more: "
                "Output(Mean(loss), metrics={'accuracy': Mean(accuracy)})."
            )
        if result.get("loss") is None:
            raise UsageError(
                f"The task's step returned a {type(result).__name__} without a loss. Pass the model `labels`."
            )
        result = result["loss"]
    return as_sums(result, samples, calls, forms, key)


def _has_only_sums(output: Output) -> bool:
    values = (output.loss, output.objective, *output.parts.values(), *output.metrics.values())
    return output.count is not None and Mean not in map(type, values)


def as_sums(result: Any, samples: int, calls: Sequence[Call], forms: Mapping[str, Form], key: str) -> Sums:
    """Converts a loss, an `Output` or a dict of parts to sums. `calls` are the calls of torch's losses behind it."""
    given = result if isinstance(result, Output) else Output(result)
    sums = Sums(None, None, None, {}, {}, given.arrays, dict(given.metric_counts))
    reader = _Reader(sums, samples, calls, forms, key)
    if isinstance(result, Mapping):
        reader.add_up(result)
        return sums
    if isinstance(given.loss, Mean) or given.count is None:
        sums.loss, sums.count = reader.read("loss", given.loss, given.count)
    else:
        sums.loss, sums.count = given.loss, given.count
    if (objective := given.objective) is not None:
        is_mean = isinstance(given.loss, Mean) or given.count is None
        if isinstance(objective, Mean) or (is_mean and not objective.ndim and not sums.is_undivided):
            is_declared = isinstance(objective, Mean) or "loss" in sums.declared
            sums.declared.update(["objective"] if is_declared else [])
            objective = _times(_number(getattr(objective, "value", objective), "objective"), sums.count)
        sums.objective = objective
    count = getattr(given.loss, "over", None) if given.count is None else given.count
    sums.parts = {
        name: reader.beside_loss(f"parts/{name}", part, count) for name, part in given.parts.items()
    }
    sums.metrics = {name: reader.beside_loss(name, metric, count) for name, metric in given.metrics.items()}
    return sums


@dataclass
class _Reader:
    """Reads the values of one result, and notes in `sums` what each of them was."""

    sums: Any
    samples: int
    calls: Sequence[Call]
    forms: Mapping[str, Form]
    key: str

    def read(self, name: str, value: Any, over: Any = None) -> tuple[Any, Any]:
        """Returns the value as a sum and a count."""
        if is_mean := isinstance(value, Mean):
            self.sums.declared.add(name)
            if not (over is None and value.over is None and self._may_be_counted(name, value.value)):
                return self._read_mean(name, value, over)
            value = value.value
        if not isinstance(value, Tensor):
            raise UsageError(f"A loss must be a tensor, a Mean or an Output, not a {type(value).__name__}.")
        if value.numel() != 1:  # a value for each sample or element
            return self._by_sample(value), value.numel()
        self.sums.bare[name] = bare = self._as_bare(value, self.key + name, is_mean)
        form = self.forms.get(bare.key) or bare.forms[0]
        if name == "loss":
            self.sums.is_undivided = form == "sum"
        total, count = in_form(bare, form, self.samples)
        call = next((call for call in self.calls if call.result is value), None)
        if call and call.terms is not None and form == bare.forms[0]:
            return self._by_sample(call.terms), count
        return total, count

    def _may_be_counted(self, name: str, value: Any) -> bool:
        """Returns whether the value is a torch loss's mean, or a loss that may be made of such means on labels."""
        is_loss = name.partition("/")[0] in ("loss", "parts") and isinstance(value, Tensor) and not value.ndim
        means = (call for call in self.calls if call.reduction == "mean")
        return any(call.result is value or (is_loss and call.ignored is not None) for call in means)

    def _read_mean(self, name: str, mean: Mean, over: Any) -> tuple[Any, Any]:
        value, over = mean.value, over if mean.over is None else mean.over
        if isinstance(value, Tensor) and value.numel() != 1 and over is None:
            return self._by_sample(value), value.numel()
        over = self.samples if over is None else over
        return _times(_number(value, name), over), over

    def _by_sample(self, values: Tensor) -> Tensor:
        """Returns one sum per sample if the shape allows, so that an incident can name samples; else the total."""
        fits = values.shape[:1] == (self.samples,) and values.numel()
        return values.reshape(self.samples, -1).sum(1) if fits else values.sum()

    def _as_bare(self, value: Tensor, key: str, is_mean: bool) -> Bare:
        reduced = [call for call in self.calls if call.reduction != "none"]
        own = [call for call in reduced if call.result is value]
        means = [call for call in own or reduced if call.reduction == "mean"]
        forms: tuple[Form, ...] = ("sum", "mean") if reduced else ("mean", "sum")
        if means:
            forms = ("mean", "counted") if is_mean and not own else ("counted", "mean", "sum")
        on_labels = [call for call in means if call.ignored is not None]
        divisor = (on_labels or means)[0].divisor if means else None
        return Bare(value, divisor, forms[:1] if own else forms, is_mean or bool(own), key)

    def beside_loss(self, name: str, value: Any, count: Any) -> Any:
        """Returns a part or a metric as a sum. `count` is the one that the user has given for sums, if any."""
        if isinstance(value, Mean):
            value, self.sums.metric_counts[name] = self.read(name, value)
        elif count is not self.sums.count and (isinstance(value, Tensor) or hasattr(value, "__float__")):
            unstated = value.numel() if isinstance(value, Tensor) and value.numel() != 1 else self.samples
            self.sums.metric_counts.setdefault(name, unstated if count is None else count)
        return value

    def add_up(self, parts: Mapping[str, Any]) -> None:
        """Makes the loss the sum of the parts, as the user would write it. Each part is reported by its own count."""
        sums, terms = self.sums, []
        for name, part in parts.items():
            sums.parts[name], sums.metric_counts[f"parts/{name}"] = self.read(f"parts/{name}", part)
            value = getattr(part, "value", part)
            terms.append(value.mean() if isinstance(value, Tensor) else value)
        total = sum(terms[1:], terms[0])
        if sums.declared:
            counts = [sums.metric_counts[f"parts/{name}"] for name in parts]
            total = Mean(total, max(counts) if all(type(count) is int for count in counts) else self.samples)
        sums.loss, sums.count = self.read("loss", total)
        sums.adds_its_parts = True


def in_form(bare: Bare, form: Form, samples: int) -> tuple[Any, Any]:
    """Returns the sum and count that a bare number stands for in this form. A sum is reported per sample."""
    if form == "sum":
        return bare.value.reshape(()), samples
    count = bare.divisor if form == "counted" and bare.divisor is not None else samples
    return _times(bare.value.reshape(()), count), count


def _number(value: Any, name: str) -> Any:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise UsageError(f"The Mean for '{name}' must hold one number, not a tensor of {tuple(value.shape)}.")
    return value.reshape(()) if isinstance(value, Tensor) else value


def _times(mean: Any, count: Any) -> Any:
    """Multiplies in float64, so that dividing by the count again gives the mean's own gradient, bit for bit."""
    if not isinstance(mean, Tensor):
        return mean * count
    is_wide = mean.is_cpu or mean.is_cuda or has_float64(mean.device)
    return mean.to(torch.float64 if is_wide else torch.float32) * (
        count.detach() if isinstance(count, Tensor) else count
    )
