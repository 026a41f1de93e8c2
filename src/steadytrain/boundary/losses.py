"""Brings whatever a task or a loss returns to sums and their counts, which is all that the engine deals in.

A `Mean` says what it is, and so does a sum with its count. A bare number does not. It is optimised as it is, and the
start-up probe measures its form, which decides how it joins the numbers of other batches.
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

# A mean over what one of torch's losses inside it counts, a mean over the samples, or a sum.
Form = Literal["counted", "mean", "sum"]
_OUR_TASKS = {f"steadytrain.tasks.{name}" for name in ("supervised", "language", "translation")}


class Bare(NamedTuple):
    """A number that does not say what it is."""

    value: Tensor
    divisor: Tensor | int | None  # of the torch loss that it comes from
    forms: tuple[Form, ...]  # those that it may have, the likeliest first
    is_excused: bool  # it may depend on the cut: it is that loss's own result, or a `Mean`
    key: str  # of its form among the task's


@dataclass(slots=True)
class Sums(Output):
    """An `Output` without a `Mean`. A part's own count is in `metric_counts`, as parts/NAME."""

    is_undivided: bool = False  # the gradient is that of the sum itself
    adds_its_parts: bool = False  # the loss of several batches is the sum of their parts' means
    declared: set[str] = field(default_factory=set)  # the names of the values that were a `Mean`
    bare: dict[str, Bare] = field(default_factory=dict)


_NOTHING_NOTED = Sums(None)


def notes_on(output: Output) -> Sums:
    """Returns what was noted while it was read. A plain `Output` has only sums, and needed no reading."""
    return output if type(output) is Sums else _NOTHING_NOTED


def has_our_step(task: Task) -> bool:
    """Returns whether its step is that of a shipped task, which gives sums by construction."""
    return type(task).step.__module__ in _OUR_TASKS and "step" not in vars(task)


def forms_of(task: Task) -> dict[str, Form]:
    """Returns what the probe has measured, by `form_key`. They lie on the task, where its own step finds them."""
    return vars(task).get("loss_forms", {})


def form_key(name: str, is_training: bool) -> str:
    """A loss may take another form in evaluation. The name of one of its values is added to this."""
    return f"{'train' if is_training else 'eval'}/{name}/"


def _name_of(loss: Any) -> str:
    function = getattr(loss, "func", loss)
    name = getattr(function, "__name__", type(function).__name__)
    return f"{name}:{function.__code__.co_firstlineno}" if name == "<lambda>" else name


def run_loss(
    loss: Callable[..., Any] | None, task: Task, model: Any, data: Any, samples: int, watches: bool = False
) -> Output:
    """Calls `loss`, or else the task's step, and returns sums. It watches torch's losses only where that is needed."""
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
    """Takes a loss, an `Output`, or a dict of parts to add up. `calls` are those that were made for it."""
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
    sums.parts = {name: reader.beside_loss(f"parts/{name}", one, count) for name, one in given.parts.items()}
    sums.metrics = {name: reader.beside_loss(name, one, count) for name, one in given.metrics.items()}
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
        """Returns its sum and its count."""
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
        """Returns whether it is the mean from one of torch's losses, or a loss that may be made of those on labels."""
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
        """An incident can name the samples of a loss that has one sum for each."""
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
        """The loss is the parts' sum as the user would write it. Each part is reported by its own count."""
        sums, terms = self.sums, []
        for name, part in parts.items():
            sums.parts[name], sums.metric_counts[f"parts/{name}"] = self.read(f"parts/{name}", part)
            value = getattr(part, "value", part)
            terms.append(value.mean() if isinstance(value, Tensor) else value)
        total = sum(terms[1:], terms[0])
        if sums.declared:
            counts = [sums.metric_counts[f"parts/{name}"] for name in parts]
            total = Mean(total, max(counts) if all(type(one) is int for one in counts) else self.samples)
        sums.loss, sums.count = self.read("loss", total)
        sums.adds_its_parts = True


def in_form(bare: Bare, form: Form, samples: int) -> tuple[Any, Any]:
    """Returns the sum and the count that it stands for in that form. A sum is reported for each sample."""
    if form == "sum":
        return bare.value.reshape(()), samples
    count = bare.divisor if form == "counted" and bare.divisor is not None else samples
    return _times(bare.value.reshape(()), count), count


def _number(value: Any, name: str) -> Any:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise UsageError(f"The Mean for '{name}' must hold one number, not a tensor of {tuple(value.shape)}.")
    return value.reshape(()) if isinstance(value, Tensor) else value


def _times(mean: Any, count: Any) -> Any:
    """In float64, so that dividing by the count again gives the mean's own gradient, bit for bit."""
    if not isinstance(mean, Tensor):
        return mean * count
    is_wide = mean.is_cpu or mean.is_cuda or has_float64(mean.device)
    return mean.to(torch.float64 if is_wide else torch.float32) * (
        count.detach() if isinstance(count, Tensor) else count
    )
