"""Checks on real batches that a task's sums are sums, and measures what its bare losses are.

Each value must come out the same from a batch and from its two pieces. If it does not, it would also depend on the
batch size, on accumulation and on the number of processes.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from steadytrain.boundary.losses import Form, has_our_step
from steadytrain.contracts import Batch, BatchStream, Data, Loss, State, Task
from steadytrain.engine.evaluation import Evaluator
from steadytrain.engine.probe_trials import NOTHING, Claim, Comparison, Cut, Trials, collated_apart, sliced
from steadytrain.errors import UsageError

_BATCHES = 2  # of each split
_FAR_OFF = 0.25  # half the gap between a mean and a sum


def _is_users_code(task: Task, loss: Loss | None = None) -> bool:
    return loss is not None or not has_our_step(task) or getattr(task, "loss", None) is not None


class Probe:
    """Runs the checks. Its findings are saved, so that a resume of the same code cannot come to different ones."""

    def __init__(self, evaluator: Evaluator, data: Data, seed: int) -> None:
        self._evaluator, self._data, self._seed = evaluator, data, seed
        self._parallel, self._processes = evaluator.parallel, evaluator.parallel.processes
        self._forms: dict[str, Form] = {}
        vars(self._parallel.task)["loss_forms"] = self._forms
        self._unproven: set[str] = set()  # values that were 0, which is what a mean and a sum would both be
        self._is_done = self._is_distrusted = False
        self._refusals: list[Exception] | None = None

    def finish(self) -> None:
        """Ends the checks before the first step. The findings now stand, whatever state is loaded later."""
        self._is_done = True

    def distrust_saved_findings(self) -> None:
        """Has the checks made again, since the code or the config is not that of the state which will be loaded."""
        self._is_distrusted = True

    def collect_refusals(self, refusals: list[Exception]) -> None:
        """Adds each refusal to this list instead of raising it, so that `check` can report it among its findings."""
        self._refusals = refusals

    def _refuse(self, refusal: UsageError) -> None:
        if self._refusals is None:
            raise refusal
        self._refusals.append(refusal)

    def state_dict(self) -> State:
        return {"forms": dict(self._forms), "unproven": sorted(self._unproven)}

    def load_state_dict(self, state: State) -> None:
        """Takes over saved findings, unless they are distrusted or this probe has made its own."""
        if not (self._is_done or self._is_distrusted):
            self._forms |= state["forms"]
            self._unproven, self._is_done = set(state["unproven"]), True

    def check_training(self, stream: BatchStream, losses: Iterable[Loss | None], steps_are_cut: bool) -> None:
        """Checks the losses that the update trains on, with the model in eval mode and then in training mode.

        Training mode may mix a batch's samples, as batch norm does, so only gross faults are looked for in it.
        """
        losses = [loss for loss in losses if _is_users_code(self._parallel.task, loss) and not self._is_done]
        batches = list(islice(self._read(stream), _BATCHES)) if losses else []
        for loss in losses:
            for is_training in (False, True):
                with Trials(self._evaluator, loss, is_training, True, steps_are_cut).running() as trials:
                    self._check(trials, "train", batches[:1] if is_training else batches)

    def check_evaluation(self, split: str, rewound: Callable[[], BatchStream]) -> None:
        """Checks the task's step on a split, before its first evaluation. `rewound` gives its stream at the start."""
        if not _is_users_code(self._parallel.task):
            return
        with self._evaluator.leaving_attributes():
            self._evaluator.meet_metrics(next(rewound()))
            batches = [] if self._is_done else list(islice(self._read(rewound()), _BATCHES))
        with Trials(self._evaluator, None).running() as trials:
            self._check(trials, split, batches)

    def check_unproven(
        self, split: str, rewound: Callable[[], BatchStream], scores: dict[str, float]
    ) -> None:
        """Checks the values that were 0 at start-up, which proved nothing, once a split's `scores` show otherwise."""
        moved = {
            tag.partition("/")[2].replace("loss/", "parts/", 1) for tag, value in scores.items() if value
        }
        if not (due := self._unproven & moved):
            return
        with Trials(self._evaluator, None).running() as trials:
            for batch in self._read(rewound()):
                self._check(trials, split, [batch], only=due)
                if self._unproven.isdisjoint(due):
                    break
        self._unproven -= due

    def _read(self, stream: BatchStream) -> Iterator[tuple[State, Batch]]:
        """Yields a pass's batches with their positions. It leaves an unreadable batch for the run to report."""
        while True:
            position, batch = stream.position(), None
            with suppress(Exception):
                batch = next(stream)
            if self._processes.any(batch is None) or batch is None:
                return
            yield position, batch
            if self._processes.any(batch.last):
                return

    def _check(
        self, trials: Trials, split: str, batches: list[tuple[State, Batch]], only: set[str] | None = None
    ) -> None:
        failed: dict[Claim, Comparison] = {}
        gaps: dict[Claim, float] = {}  # each claim's widest gap; -1 for a value that was always 0
        for position, batch in batches:
            compared, failing = self._compare(trials, split, position, batch)
            failed = {claim: compared[claim] for claim in failing} | failed
            for claim, comparison in compared.items():
                is_nothing = abs(comparison.means[0]) <= NOTHING
                gaps[claim] = max(-1.0 if is_nothing else comparison.gap, gaps.get(claim, -1.0))
        for name, forms in trials.claims.items():
            if only is None or name in only:
                self._settle(trials, name, forms, failed, gaps)

    def _compare(
        self, trials: Trials, split: str, position: State, batch: Batch
    ) -> tuple[dict[Claim, Comparison], set[Claim]]:
        """Returns each claim's comparison, and the failing claims. If slicing fails, it collates two pieces anew."""

        def collated() -> Cut:
            pieces = list(collated_apart(self._data, split, self._seed, self._processes.shard, position))
            samples = [sample for piece in pieces if not piece.filler for sample in piece.samples]
            if samples != list(batch.samples):
                raise ValueError("The data does not share its batches out.")
            return batch, [piece for piece in pieces if not piece.filler]

        tolerance = None if trials.is_training else trials.tolerance
        compared, failing = trials.compare(partial(sliced, batch), tolerance)
        if compared and not trials.refuted(failing):
            return compared, failing
        again, still_failing = trials.compare(collated, tolerance)
        if compared:
            return compared, failing & still_failing if again else failing
        # Collating may draw random numbers or pad otherwise, so on its own it shows only a gross fault in
        # a stated sum. A bare number has stated nothing, and is held to the same tolerance.
        return again, {
            (name, form) for name, form in still_failing if form or not again[name, form].holds(None)
        }

    def _settle(
        self,
        trials: Trials,
        name: str,
        forms: list[Any],
        failed: dict[Claim, Comparison],
        gaps: dict[Claim, float],
    ) -> None:
        """Refuses a value if none of its forms holds, and notes the form that fits a bare value best."""
        holding = [form for form in forms if (name, form) not in failed]
        if not holding and name not in trials.excused:
            self._refuse(_refusal(self._parallel.task, trials.loss, name, *failed[name, forms[0]].means))
        if not trials.is_training and trials.loss is None:
            (self._unproven.add if gaps.get((name, None)) == -1 else self._unproven.discard)(name)
        if forms == [None]:
            return
        earlier = self._forms.get(trials.keys[name].replace("train/", "eval/", 1))
        # A `Mean`, which cannot be a sum, is over the samples unless something else is seen to hold.
        ranked = sorted(holding or (forms if "sum" in forms else forms[:1]), key=lambda form: form != earlier)
        # Noise may let the likeliest hold though it is far off, and the nearest is then the true one.
        gap_of = {form: gaps.get((name, form), 0.0) for form in ranked}
        form = ranked[0] if gap_of[ranked[0]] < _FAR_OFF else min(ranked, key=gap_of.__getitem__)
        self._forms[trials.keys[name]] = form


def _refusal(task: Task, loss: Loss | None, name: str, whole: float, pieces: float) -> UsageError:
    is_given = loss is None and has_our_step(task)
    source = "task.loss" if is_given else getattr(loss or task.step, "__qualname__", "a loss of the update")
    if name in ("loss", "objective"):
        what, value = f"The {name}", name
        line = "return Output({}, ...)" if name == "loss" else "objective={}"
        line = "return {}" if is_given and name == "loss" else line
    else:
        kind, key = ("part", name.removeprefix("parts/")) if name.startswith("parts/") else ("metric", name)
        what, value, line = f"The {kind} '{key}'", "value", f'"{key}": {{}}'
    choices = {
        f"Mean({value}, over=mask.sum())": "a mean over some of the items; `over` is their number",
        f"Mean({value})": "a mean over the samples, or a value of the whole batch, as a contrastive or Dice loss is",
    }
    lines = [f"  {line.format(mean)}  # {meaning}" for mean, meaning in choices.items()]
    if what.startswith("The metric"):
        lines.append(
            f"  {line.format('self.metric')}  # a score of the whole split, as F1 is: a torchmetrics object"
        )
    return UsageError(
        f"{what} of {source} is {whole:.6g} for a batch, and {pieces:.6g} if that batch is cut in two. So it would "
        "depend on the batch size. Say what it is, with the names from steadytrain.contracts:\n"
        + "\n".join(lines)
        + "\nIf no sample should affect another, the model may be mixing them. `steadytrain check` shows where."
    )
