"""Exports a whole model as .pt2 or .onnx, which need none of the run's code.

Each export is run, and its outputs are compared with the model's, before it is written.
"""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from steadytrain.cli.answers import Answers
from steadytrain.contracts import Shard
from steadytrain.data.onnx_graphs import OPSET
from steadytrain.data.predicting import Intake, Predictable
from steadytrain.errors import UsageError, describe_error, import_extra
from steadytrain.launch.saved_run import SavedRun
from steadytrain.tensors import map_tensors

ENDINGS = (".onnx", ".pt2")
_ABOUT = "steadytrain"  # the key of the metadata, or the name of the extra file
_OUTPUT_NAMES = {"classes": "probabilities", "labels": "probabilities", "targets": "prediction"}
_TOLERANCE = 1e-4  # of an output's largest value. Another order of additions stays well within it.
_BATCHES = 4  # how many batches of a user's dataset are read to see which axes vary


class _Trial(NamedTuple):
    """Some samples as the export takes them, and the run's answer."""

    inputs: list[Tensor]
    answer: list[Tensor]
    text: np.ndarray | None = None  # for ONNX, in the place of `inputs`

    def first(self) -> "_Trial":
        """Returns the first sample alone, since tracing takes a size of 1 for a special case."""
        return _Trial(
            [tensor[:1] for tensor in self.inputs],
            [tensor[:1] for tensor in self.answer],
            None if self.text is None else self.text[:1],
        )


class _Program(nn.Module):
    """The module that is exported. It takes tensors by position, and passes the last ones on by `keywords`."""

    def __init__(self, answers: Answers, intake: Intake | None, keywords: list[str]) -> None:
        super().__init__()
        self.answers, self.intake, self._keywords = answers, intake.module if intake else None, keywords

    def forward(self, *inputs: Tensor) -> Any:
        if self.intake is not None:
            return self.answers(self.intake(*inputs))
        unnamed = len(inputs) - len(self._keywords)
        return self.answers(*inputs[:unnamed], **dict(zip(self._keywords, inputs[unnamed:], strict=True)))


def exported(run: SavedRun, ending: str) -> bytes:
    """Returns the file's content, for a run on the CPU that has loaded its weights."""
    for module in ("onnxscript", "onnxruntime") if ending == ".onnx" else ():
        import_extra(module, "export", "An .onnx file")
    answers, intake = Answers(run), run.data.intake() if isinstance(run.data, Predictable) else None
    with torch.no_grad():
        if intake:
            keywords, names, free = list[str](), [intake.name], [range(intake.free_axes)]
            trials = [_Trial([intake.raw], _tensors_in(answers(intake.inputs)), intake.text)]
        else:
            keywords, names, trials = _trials_from_batches(run, answers)
            free = _free_axes(trials)
        if all(len(tensor) == len(trials[0].inputs[0]) for tensor in trials[0].answer if tensor.ndim):
            first = trials[0].first()
            trials.append(first if intake else _answered(answers, keywords, first.inputs))
    about = {"output": _OUTPUT_NAMES.get(answers.kind, "output"), "names": list(answers.names)}
    about |= intake.about if intake else {}
    example = tuple(torch.cat([tensor, tensor])[: max(2, len(tensor))] for tensor in trials[0].inputs)
    with _quietly(f"The model cannot be exported to {ending}"):
        shapes = (tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in free),)
        program = torch.export.export(_Program(answers, intake, keywords), example, dynamic_shapes=shapes)
        content, answer = (
            _as_onnx(program, names, about, intake) if ending == ".onnx" else _as_pt2(program, about)
        )
    with _quietly("The export fails on the run's own data, so it was not written"):
        for trial in trials:
            _compare(answer(trial), trial.answer)
    return content


def _trials_from_batches(run: SavedRun, answers: Answers) -> tuple[list[str], list[str], list[_Trial]]:
    """Records how the task calls the model. Returns the keywords it uses, a name for each input, and the trials."""
    run.check_split(split := "valid" if "valid" in run.data.splits else "train")
    calls: list[tuple[Any, Any]] = []
    # First of all hooks, since a user's own may change the inputs, and is exported with the model.
    hook = run.model.register_forward_pre_hook(
        lambda _, *given: calls.append(given), with_kwargs=True, prepend=True
    )
    with hook, closing(run.data.stream(split, run.config["seed"], Shard())) as stream:
        for batch in islice(stream.one_pass(), _BATCHES):
            run.task.reset()
            run.task.step(run.model, batch.data)
    given = [[*inputs, *named.values()] for inputs, named in calls[:_BATCHES]]
    if not given or not all(isinstance(value, Tensor) and value.ndim for inputs in given for value in inputs):
        raise UsageError(
            "An .onnx or .pt2 file needs a task that calls the model itself, with nothing but batches of tensors. "
            "Export this run's weights to a .pt file."
        )
    unnamed, keywords = len(calls[0][0]), list(calls[0][1])
    names = ["input"] if unnamed == 1 else [f"input_{at}" for at in range(unnamed)]
    return keywords, names + keywords, [_answered(answers, keywords, inputs) for inputs in given]


def _answered(answers: Answers, keywords: list[str], inputs: list[Tensor]) -> _Trial:
    return _Trial(inputs, _tensors_in(_Program(answers, None, keywords)(*inputs)))


def _free_axes(trials: list[_Trial]) -> list[Any]:
    """Returns for each input the batch's axis, and any other whose size differs between the trials."""
    sizes = (
        np.array([tensor.shape for tensor in alike])
        for alike in zip(*(trial.inputs for trial in trials), strict=True)
    )
    return [{0, *np.flatnonzero(np.ptp(shapes, axis=0)).tolist()} for shapes in sizes]


def _tensors_in(result: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, result)
    return found


def _as_pt2(program: Any, about: dict[str, Any]) -> tuple[bytes, Callable[[_Trial], Any]]:
    """Returns the .pt2 file's content, and a function that runs a trial through that content."""
    # Neither the user's rows nor the paths of their source files belong in a file that is handed on.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO(), extra_files={_ABOUT: json.dumps(about)})
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda trial: [
        tensor.detach().numpy() for tensor in _tensors_in(module(*trial.inputs))
    ]


def _as_onnx(
    program: Any, names: list[str], about: dict[str, Any], intake: Intake | None
) -> tuple[bytes, Callable[[_Trial], Any]]:
    """Returns the .onnx file's content, and a function that runs a trial through that content."""
    import onnx
    import onnxruntime

    reading = intake.reading_graph() if intake and intake.reading_graph else None
    converted: Any = torch.onnx.export(
        program,
        input_names=["raw"] if reading else names,
        output_names=[about["output"]],
        opset_version=OPSET,
        verbose=False,
    )
    model = converted.model_proto
    for part in (model.graph, *model.graph.node):
        del part.metadata_props[:]  # it has the paths of source files
    if reading:
        reading.ir_version = model.ir_version
        model = onnx.compose.merge_models(reading, model, [(reading.graph.output[0].name, "raw")])
    onnx.helper.set_model_props(model, {_ABOUT: json.dumps(about)})
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 4  # an error is raised too
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def answer(trial: _Trial) -> Any:
        given = dict(
            zip(names, [trial.text] if reading else (tensor.numpy() for tensor in trial.inputs), strict=True)
        )
        return session.run(
            None, {graph_input.name: given[graph_input.name] for graph_input in session.get_inputs()}
        )

    return content, answer


def _compare(found: list[np.ndarray], expected: list[Tensor]) -> None:
    for theirs, ours in zip(found, (tensor.double().numpy() for tensor in expected), strict=True):
        if theirs.shape != ours.shape:
            raise UsageError(
                f"The export gives {theirs.shape} where the run gives {ours.shape}, so it was not written."
            )
        if not (gap := np.abs(theirs - ours).max()) <= _TOLERANCE * np.abs(ours).max():
            raise UsageError(
                f"The export's outputs differ from the run's by {gap:.3g}, so it was not written. The model may draw "
                "random numbers in eval mode, or change as it runs. Export its weights to a .pt file."
            )


@contextmanager
def _quietly(problem: str) -> Iterator[None]:
    """Silences the exporters' pages of logs, and turns their many kinds of error into a `UsageError`."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UsageError:
        raise
    except Exception as error:
        cause = " ".join(describe_error(error.__cause__ or error).split())[:400]
        raise UsageError(f"{problem}: {cause}") from error
    finally:
        logging.disable(disabled)
