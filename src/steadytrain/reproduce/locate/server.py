"""What a side does on request: it traces steps, goes back, turns to float64, and takes over the other side's values."""

from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from steadytrain.contracts import State
from steadytrain.engine.lifecycle import finish_policies, start_policies
from steadytrain.hardware.processes import Processes
from steadytrain.launch.context import Builder, ScratchRun
from steadytrain.reproduce.comparing import take_up
from steadytrain.reproduce.history import History
from steadytrain.reproduce.locate.float64 import Float64Run, widened_state
from steadytrain.reproduce.locate.summaries import NEAR, Summary
from steadytrain.reproduce.locate.tracing import Trace, Tracer, epsilon_of, random_state, weights_of
from steadytrain.reproduce.rerun import Order, scratch_run
from steadytrain.runs import RunFolder
from steadytrain.runs.folder import step_name
from steadytrain.state.copying import host_copy
from steadytrain.tensors import is_dense, local_part, tensors_in

_CLOSE = 1e-9  # float64's rounding over some steps
_MOST_FUSED = 8  # layers in one
# These only draw and write, and each would do so once more for every step that is taken again.
WITHOUT_DISPLAYS = {"progress": None, "memory": None, "profiler": None}


class Built(NamedTuple):
    """What a side is like before its first step."""

    weights: dict[str, Summary]
    random: int
    epsilon: float
    changed_data: str | None  # names what is not as the run had it


class Server:
    """Holds a trainer for one stretch of a run. Every process of a side calls each method."""

    def __init__(self, order: Order, build: Builder, processes: Processes, checkpoint: Path | None) -> None:
        self._order, self._build = replace(order, additions={"policy": WITHOUT_DISPLAYS}), build
        self._processes, self._checkpoint = processes, checkpoint
        self._open = ExitStack()
        self._batches: list[list[Tensor]] = []

    def build(self, in_float64: bool) -> Built:
        """Builds the run at its checkpoint."""
        self._history = History(RunFolder(self._order.run))
        run = self._start(Float64Run if in_float64 else ScratchRun, self._checkpoint)
        self._remember()
        trainer = self._trainer
        random = random_state(trainer.parallel.device)
        return Built(weights_of(trainer.model), random, epsilon_of(trainer), run.changed_data)

    def _start(self, kind: type[ScratchRun], checkpoint: Path | None) -> ScratchRun:
        order, history = self._order, self._history
        run = scratch_run(order, history, self._processes, self._checkpoint is not None, kind=kind)
        self._trainer = trainer = self._open.enter_context(run.built(self._build))
        stretch = history.stretches[order.stretch]
        resume = stretch.start if stretch.index and stretch.step == order.start else None
        take_up(trainer, history.folder, checkpoint, resume)
        start_policies(trainer)
        self._open.callback(finish_policies, trainer, "paused")
        self._tracer = Tracer(trainer)
        return run

    def _remember(self) -> None:
        self._remembered: State = host_copy(self._trainer.state.state_dict())

    def go_to(self, step: int) -> None:
        """Goes to the end of a step, which must not be before the first of the latest request's steps."""
        trainer = self._trainer
        if trainer.progress.step > step:
            trainer.checkpointer.restore(self._remembered)
        trainer.run_through_pauses(step)

    def trace(
        self, first: int, last: int, in_detail: bool, lent: list[list[list[Tensor]]] | None = None
    ) -> list[Trace]:
        """Returns the traces of these steps. `lent` is what the other side's `batches` gave for them."""
        self.go_to(first - 1)
        self._remember()
        traces, self._batches, own = list[Trace](), [], iter(lent[self._processes.rank] if lent else ())
        while len(traces) <= last - first and not (traces and traces[-1].is_last):
            traces.append(self._tracer.next_step(in_detail, next(own, None)))
            self._batches.append(self._tracer.batches)
        return traces

    def batches(self) -> list[list[Tensor]]:
        """Returns the tensors of each step that the latest request has traced."""
        return self._batches

    def logged_at(self, step: int, back_to: int) -> dict[str, float]:
        """Runs on to a step and returns what is logged there. Afterwards it can still go to `back_to`."""
        self.go_to(back_to)
        self._remember()
        self.go_to(step - 1)
        return self._tracer.next_step(False).logged

    def use_float64(self, step: int) -> None:
        """Builds the run again in float64, with the state at the end of this step."""
        self.go_to(step)
        state = host_copy(self._trainer.state.state_dict())
        self._open.close()  # The device may not hold both.
        del self._trainer, self._tracer
        self._start(Float64Run, None)
        self._trainer.checkpointer.restore(widened_state(state))
        self._remember()

    def save(self, step: int) -> Path:
        """Saves the state at the end of a step, for a side of the run's next stretch to start from."""
        self.go_to(step)
        self._trainer.checkpointer.save_now()
        return self._trainer.checkpoints.folder.checkpoints / step_name(step)

    def values(self, step: int) -> list[Tensor]:
        """Returns this process's weights, buffers and optimizers' state at the end of a step."""
        self.go_to(step)
        return [tensor.cpu().clone() for tensor in self._state()]

    def adopt(self, step: int, values: list[list[Tensor]]) -> None:
        """Takes over those of the other side's `values` that differ from its own only in rounding.

        They are found by value, so names do not matter, and a real difference in an optimizer's state is not erased.
        """
        self.go_to(step)
        theirs, ours = values[self._processes.rank], self._state()
        is_alike = [tensor.shape for tensor in theirs] == [tensor.shape for tensor in ours]
        for index, own in enumerate(ours):
            flat = own.to("cpu", copy=True).reshape(-1)
            # Young layer norms all lie near 1, so where places say nothing, the closest are tried first.
            for candidates, share in (
                (theirs[index : index + is_alike], NEAR),
                (theirs, _CLOSE),
                (theirs, NEAR),
            ):
                counts = (_copy_near(other.reshape(-1).to(flat.dtype), flat, share) for other in candidates)
                if any(copied >= len(flat) for copied in accumulate(counts)):
                    break
            own.copy_(flat.view(own.shape))

    def _state(self) -> list[Tensor]:
        trainer = self._trainer
        slots = [dict(scheduled.optimizer.state) for scheduled in trainer.optimizers.values()]
        tensors = (
            *trainer.model.parameters(),
            *trainer.model.buffers(),
            *tensors_in([list(of.values()) for of in slots]),
        )
        moving = (
            tensor for tensor in tensors if not trainer.frozen.holds(tensor) and tensor.is_floating_point()
        )
        parts = (local_part(tensor.detach()) for tensor in moving if is_dense(tensor))
        return [part for part in parts if part.numel() and 0 not in part.stride()]


def _copy_near(source: Tensor, target: Tensor, share: float) -> int:
    """Copies from one vector to the other where they agree to within a share, and returns how many elements that was.

    One may be a few times as long as the other, as when three layers were fused into one.
    """

    def is_near(ours: Tensor, theirs: Tensor, share: float) -> bool:
        return bool(torch.dist(ours, theirs) <= share * theirs.norm())

    width, copied = min(len(source), len(target)), 0
    if max(len(source), len(target)) in range(width, _MOST_FUSED * width + 1, width):
        for ours, theirs in product(target.view(-1, width), source.view(-1, width)):
            if is_near(ours[:16], theirs[:16], 0.01) and is_near(ours, theirs, share):  # The first is quick.
                ours.copy_(theirs)
                copied += width
    return copied
