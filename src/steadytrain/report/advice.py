"""What a report says first: what has won or gone wrong, how sure that is, and what to do next."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from steadytrain.hardware.devices import DEFAULT_THREADS
from steadytrain.loggers.curves import Curve
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.ranking.results import Result
from steadytrain.report.comparison import Comparison
from steadytrain.report.curves import skipped_so_far
from steadytrain.report.diagnosis import (
    Incident,
    count_of,
    fatal_incident,
    rate_in_words,
    rise_of,
    suspects_of,
)
from steadytrain.runs.settings import can_matter, in_words


@dataclass
class Answer:
    """A headline, the findings behind it, and what to do. Each of those steps is a sentence and perhaps a command."""

    headline: str
    findings: list[str] = field(default_factory=list)
    steps: list[tuple[str, str]] = field(default_factory=list)
    is_bad: bool = False

    def advise(self, text: str, command: str = "") -> None:
        """Adds something to do next."""
        self.steps.append((text, command))

    def __str__(self) -> str:
        steps = [text + (f"\n  {command}" if command else "") for text, command in self.steps]
        return "\n".join([self.headline, *self.findings, *steps])


# One run


def about_run(result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]) -> Answer:
    """Returns the answer for a single run."""
    record, best, status = result.record, result.best_so_far, result.status
    if status == "diverged":
        return _about_divergence(result, curves, incidents)
    if status == "failed":
        answer = Answer(f"The run failed: {str(record.reason).splitlines()[0]}", is_bad=True)
        answer.advise(
            "Mend the cause, which train.log tells in full, and go on:",
            _train(result, f"resume={result.folder.path}"),
        )
        return answer
    # Of a run that has not ended in order, the log is ahead of the record.
    reached = max(
        [record.step, *(int(curve.steps[-1]) for curve in curves.values() if record.status == "running")]
    )
    state = {"running": "is", "completed": "completed", "stopped": "stopped"}.get(status, f"was {status}")
    answer = Answer(f"The run {state} at step {reached:,}." if record.exists else "The run has not started.")
    if best:
        answer.headline += f" Its best {best['metric']} is {best['value']:.5g}, at step {best['step']:,}."
    scores = curves.get(result.criterion.metric)
    if scores and not math.isfinite(scores.values[-1]):
        answer.is_bad, when = (
            True,
            "At its last validation" if np.isfinite(scores.values).any() else "At every validation",
        )
        answer.findings.append(f"{when}, {result.criterion.metric} was not a finite number.")
        answer.advise("Look for a missing or infinite value among the validation samples.")
    if result.changes:
        answer.findings.append(f"It had {in_words(result.changes)}. Only its scores after that count here.")
        if best and (before := record.best) and before != result.best:
            answer.findings.append(f"It has not beaten its {before['value']:.5g} from before the change.")
    _add_incidents(answer, result, curves, incidents)
    if status in ("paused", "interrupted", "killed"):
        answer.advise("Go on from its last checkpoint:", _train(result, f"resume={result.folder.path}"))
    if result.has_finished and best and not answer.is_bad:
        _judge_learning(answer, result, curves)
    if result.has_finished and not answer.is_bad:
        answer.findings.append("One run cannot tell how much of a score is its seed's luck.")
        answer.advise(
            f"To measure the luck, train {'its parent' if record.branch else 'it'} with -m seed=0,1,2."
        )
    return answer


def _add_incidents(
    answer: Answer, result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]
) -> None:
    if incidents:
        answer.findings.append(
            f"It had {count_of(result, incidents)}, the first at step {incidents[0]['step']:,}."
        )
        answer.findings += _where_it_began(incidents[0])
    if skipped := skipped_so_far(curves, result.record.step):
        answer.findings.append(
            f"{int(skipped.values[-1]):,} of its {result.record.step:,} steps were skipped."
        )
    if suspects := {sample: loss for incident in incidents for sample, loss in suspects_of(incident).items()}:
        answer.findings.append(f"In the incidents whose evidence is kept, {_samples(suspects)} stood out.")
        answer.advise(
            "Look at the samples under Incidents, and mend or remove them and any others like them."
        )


def _judge_learning(answer: Answer, result: Result, curves: Mapping[str, Curve]) -> None:
    last, best_step = result.record.step, result.scored_step or 0
    losses = curves.get("train/loss", Curve(np.empty(0), np.empty(0)))
    # A GAN's losses need not fall, and neither need those of a run that had converged before a change.
    must_fall = len(losses.values) > 2 and not (result.config.get("optimizers") or result.changes)
    is_guessing = result.scores.get("val/mcc", 1) <= 0
    if is_guessing or (
        must_fall and losses.values[1:].min() >= losses.values[0] - abs(losses.values[0]) / 100
    ):
        answer.is_bad = True
        told = (
            "its predictions are no better than guessing"
            if is_guessing
            else "its training loss has hardly fallen"
        )
        opening = "Since the change," if result.changes else "It has not learnt:"
        answer.findings += [f"{opening} {told}.", rate_in_words(result, curves)]
        _advise_rates(answer, result, "Try other learning rates", (2, 1, -1, -2, -3, -4))
        if not result.changes:
            answer.advise("If none helps, look for a bug with `steadytrain check` and the same overrides.")
    elif result.best != result.record.best:
        answer.advise("Keep the earlier settings, or branch again with a smaller change.")
    elif best_step == last:
        answer.findings.append("Its last score was its best, so a longer run may do better.")
        answer.advise(f"Train it again for longer, with {_twice_as_long(result)}.")
    elif (
        must_fall
        and (losses.steps > best_step).sum() > 2
        and losses.values[-1] < 0.8 * np.interp(best_step, *losses)
    ):
        answer.findings.append(
            "After its best step the training loss went on falling, but the score did not improve."
        )
        answer.advise(
            "Against such overfitting, try more dropout, weight decay or data, or +policy=early_stop."
        )


def _about_divergence(result: Result, curves: Mapping[str, Curve], incidents: Sequence[Incident]) -> Answer:
    record, rise = result.record, rise_of(curves.get("train/loss_step"))
    answer, incident = (
        Answer(f"The run diverged: {record.reason}.", is_bad=True),
        fatal_incident(incidents, rise),
    )
    skipped = skipped_so_far(curves, record.step)
    if rise:
        ends = (f"{loss:.3g} at step {int(step):,}" for step, loss in zip(*rise, strict=True))
        answer.findings.append(f"The loss rose from {' to '.join(ends)}.")
    answer.findings += _where_it_began(incident)
    if suspects := suspects_of(incident):
        step = incident["step"]
        answer.findings.append(
            f"The loss was ordinary until step {step:,}, in which {_samples(suspects)} stood out."
        )
        answer.advise("Look at that batch under Incidents, and mend or remove what is wrong in it.")
        if incident["action"] == "record":
            skipping = _train(result, f"branch={result.folder.path}@{step - 1}", "policy.spike.action=skip")
            answer.advise("Or have such batches skipped:", skipping)
    elif record.step == (skipped.values[-1] if skipped else 0):
        answer.findings.append(
            "No update had been made, so the cause is in the data, the loss or the first weights."
        )
        answer.advise(
            "Look for missing or infinite values in the data. Under Incidents is the first batch that failed."
        )
    else:
        cause = (
            "Too high a rate is the usual cause."
            if rise
            else "The loss was not seen to rise, so the cause may also be in the data or the loss."
        )
        answer.findings.append(f"{rate_in_words(result, curves)} {cause}")
        answer.findings += ["No sample of the batch stands out as the cause."] if "path" in incident else []
        _advise_rates(answer, result, "Try lower rates", range(-1, -40, -1))
        if result.values.get("trainer.precision") == "fp16":
            answer.advise("Or use trainer.precision=bf16, which has a far wider range.")
    if rise and result.values.get("trainer.clip_norm") is None:
        answer.advise("Or clip the gradients, with trainer.clip_norm=1.")
    if "path" in (shown := incident or (incidents[-1] if incidents else {})) and not _was_by_fit(result):
        answer.advise(
            "Replay it, to see in which module it began:", _train(result, f"replay={shown['path']}")
        )
    return answer


def _where_it_began(incident: Incident) -> list[str]:
    layer = incident.get("layer")
    return [f"The spike at step {incident['step']:,} began in the layer {layer}."] if layer else []


def _samples(suspects: Mapping[int, float]) -> str:
    return f"sample{'s' * (len(suspects) > 1)} {', '.join(map(str, suspects))}"


def _advise_rates(answer: Answer, result: Result, text: str, powers: Sequence[int]) -> None:
    """Advises a sweep over up to four multiples of the rate by these powers of ten, within the range of real use."""
    rate = result.values.get("optimizer.lr")
    multiples = [rate * 10.0**power for power in powers] if isinstance(rate, int | float) else []
    rates = ",".join([f"{multiple:.3g}" for multiple in multiples if 1e-7 < multiple < 1.001][:4])
    if rates and not _was_by_fit(result):
        start = f"branch={result.folder.path}@{result.changed_at}"
        answer.advise(f"{text}:", _train(result, "-m", start, f"optimizer.lr={rates}"))
    else:
        answer.advise(f"{text}, such as {rates}." if rates else f"{text}.")


def _was_by_fit(result: Result) -> bool:
    """Returns whether the run has objects of a notebook's, which the command line cannot build."""
    return any(key.endswith("._live_") for key in result.values)


def _twice_as_long(result: Result) -> str:
    if result.values.get("trainer.max_steps") == result.record.step:
        return f"trainer.max_steps={2 * result.record.step}"
    return f"trainer.max_epochs={2 * (result.record.epoch + 1)}"


def _train(result: Result, *words: str) -> str:
    if _was_by_fit(result):
        return f"steadytrain.fit({', '.join(map(repr, words))}, THE SAME OBJECTS)"
    return f"steadytrain train {shlex.join(words)}"


# Several


def about_board(board: Leaderboard, comparison: Comparison, folders: Sequence[Path]) -> Answer:
    """Returns the answer for settings that can be compared. `folders` are those that the command was given."""
    headline, *of_winner = board.winner(DEFAULT_THREADS)
    answer = Answer(headline, [*board.verdict(), *of_winner], is_bad=not board.rows)
    for status in ("diverged", "failed"):
        if lost := [job for job in board.jobs if job.status == status]:
            names = "; ".join(map(comparison.name_of, lost[:3])) + ("; and more" if lost[3:] else "")
            answer.findings.append(f"{len(lost)} of {len(board.jobs)} runs {status}: {names}.")
            if lost[0].record.exists:
                answer.advise(
                    f"See why a run {status}:",
                    f"steadytrain report {shlex.quote(str(lost[0].folder.path))}",
                )
    if waiting := [
        job
        for job in board.jobs
        if job.status in ("paused", "interrupted", "killed") and job.dropped_at is None
    ]:
        way = (
            "repeat the sweep's command, without any `until`" if comparison.is_one_sweep else "use resume=RUN"
        )
        answer.advise(f"{len(waiting)} of {len(board.jobs)} runs are unfinished. To go on, {way}.")
    if not board.rows:
        if any(row.repeats for row in board.best_first):
            answer.headline = (
                f"No run has a {board.metric}, so none is ranked. The table has their last scores."
            )
        return answer
    answer.steps += [(text, "") for text in _edges(board)]
    winners = board.rows[0].repeats
    if board.rows[0].step is None and all(job.scored_step == job.record.step for job in winners):
        answer.advise(f"The winner's last score was its best, so try {_twice_as_long(winners[0])}.")
    if not all(difference.is_clear for difference in board.differences):
        seeds = ",".join(map(str, range(max(3, 2 * len({job.repeat.seed for job in winners})))))
        way = "Repeat the command with" if comparison.is_one_sweep else "Train each setting with"
        way = "Branch in the same way from parents with" if board.has_branches else way
        answer.advise(f"{way} seed={seeds}, to tell more settings apart.")
    answer.advise(
        "For the paper:",
        f"steadytrain table {shlex.join(map(str, folders[:3]))}{' ...' * bool(folders[3:])} --format latex",
    )
    return answer


def _edges(board: Leaderboard) -> list[str]:
    """Returns a sentence for each numeric key in which the winner has the lowest or the highest value that was tried."""
    sentences = []
    for key in filter(can_matter, board.columns):
        won, *tried = (job.values.get(key) for job in (board.rows[0].jobs[0], *board.jobs) if job.config)
        if all(type(value) in (int, float) for value in tried) and len(set(tried)) > 2 and won:
            for edge, beyond, pick in ("lowest", "lower", min), ("highest", "higher", max):
                if won == pick(tried):  # type: ignore[type-var]
                    sentences.append(
                        f"The winner has the {edge} {key} that was tried, so try {beyond} values too."
                    )
    return sentences
