"""What a report says first: what has won or gone wrong, how sure that is, and what to do next."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steadytrain.hardware.devices import DEFAULT_THREADS
from steadytrain.loggers.curves import Curve
from steadytrain.ranking.leaderboard import Leaderboard
from steadytrain.ranking.results import Result
from steadytrain.recorder.incidents import read_steps
from steadytrain.report.comparison import Comparison
from steadytrain.runs.settings import can_matter, in_words

_STANDS_OUT = 10  # times the loss of the batch's fifth highest
_LONGEST_SAMPLE = 10_000  # A sample's loss is a sum over its tokens, and the step's is a mean.


@dataclass
class Answer:
    """A headline, the findings behind it, and what to do. Each of those steps is a sentence and perhaps a command."""

    headline: str
    findings: list[str] = field(default_factory=list)
    steps: list[tuple[str, str]] = field(default_factory=list)
    is_bad: bool = False

    def __str__(self) -> str:
        steps = [text + (f"\n  {command}" if command else "") for text, command in self.steps]
        return "\n".join([self.headline, *self.findings, *steps])


# One run


def about_run(result: Result, curves: Mapping[str, Curve], incidents: Sequence[Mapping[str, Any]]) -> Answer:
    """Returns the answer for a single run."""
    record, best, status = result.record, result.best_so_far, result.status
    resume = _train(f"resume={result.folder.path}")
    if status == "diverged":
        return _about_divergence(result, curves, incidents)
    if status == "failed":
        reason = str(record.reason).splitlines()[0]
        step = ("Mend the cause, which train.log tells in full, and go on:", resume)
        return Answer(f"The run failed: {reason}", steps=[step], is_bad=True)
    state = {"running": "is at", "completed": "completed at", "stopped": "stopped at"}.get(
        status, f"was {status} at"
    )
    answer = Answer(f"The run {state} step {record.step:,}." if record.exists else "The run has not started.")
    if best:
        answer.headline += f" Its best {best['metric']} is {best['value']:.5g}, at step {best['step']:,}."
    if result.changes:
        answer.findings.append(f"It had {in_words(result.changes)}. Only its scores after that count here.")
        if (before := record.best) and before != result.best:
            answer.findings.append(f"It has not beaten its {before['value']:.5g} from before the change.")
    if incidents:
        answer.findings.append(
            f"It had {count_of(result, incidents)}, the first at step {incidents[0]['step']:,}."
        )
        if suspects := dict(suspect for incident in incidents for suspect in suspects_of(incident)):
            answer.findings[-1] += f" In their batches, {_samples(list(suspects.items()))} stood out."
            answer.steps.append(
                ("Look at those samples under Incidents, and mend or remove any that are wrong.", "")
            )
    if status in ("paused", "interrupted", "killed"):
        answer.steps.append(("Go on from its last checkpoint:", resume))
    if result.has_finished and best:
        _judge_learning(answer, result, curves)
        answer.findings.append("One run cannot tell how much of a score is its seed's luck.")
        answer.steps += [] if answer.is_bad else [("To measure the luck, train it with -m seed=0,1,2.", "")]
    return answer


def _judge_learning(answer: Answer, result: Result, curves: Mapping[str, Curve]) -> None:
    assert result.best
    losses, last, best_step = curves.get("train/loss"), result.record.step, result.best["step"]
    has_stalled = (
        losses is not None and len(losses.values) > 2 and not losses.values[1:].min() < losses.values[0]
    )
    is_guessing = result.scores.get("val/mcc", 1) <= 0
    if is_guessing or (has_stalled and not result.config.get("optimizers")):  # A GAN's losses need not fall.
        answer.is_bad = True
        told = (
            "its predictions are no better than guessing" if is_guessing else "its training loss never fell"
        )
        answer.findings.insert(0, f"It has not learnt: {told}.{_rate_in_words(curves, last)}")
        answer.steps += _other_rates(result, "Try other learning rates:", (2, 1, -1, -2, -3, -4))
        answer.steps.append(
            ("If none helps, look for a bug with `steadytrain check` and the same overrides.", "")
        )
    elif best_step == last:
        answer.findings.append("Its last score was its best, so a longer run may do better.")
        answer.steps.append((f"Train it again for longer, with {_twice_as_long(result)}.", ""))
    elif losses and best_step <= last / 2 and losses.values[-1] < np.interp(best_step, *losses):
        answer.findings.append("In its second half the training loss fell, but the score did not improve.")
        answer.steps.append(
            ("Against such overfitting, try more dropout, weight decay or data, or +policy=early_stop.", "")
        )


def _about_divergence(
    result: Result, curves: Mapping[str, Curve], incidents: Sequence[Mapping[str, Any]]
) -> Answer:
    record, last = result.record, incidents[-1] if incidents else {}
    answer = Answer(f"The run diverged: {record.reason}.", is_bad=True)
    replay = (
        [("Replay it, to see in which module it began:", _train(f"replay={last['path']}"))]
        if "path" in last
        else []
    )
    suspects = suspects_of(last) if last.get("diverged") else []
    if suspects or not record.step:
        if suspects:
            answer.findings.append(
                f"The steps before were ordinary, and in this one {_samples(suspects)} stood out."
            )
        else:
            answer.findings.append(
                "No update had been made, so the cause is in the data, the loss or the first weights."
            )
        answer.steps += [
            ("Look at the batch under Incidents, and mend or remove what is wrong in it.", ""),
            *replay,
        ]
        answer.steps.append(
            (
                "Or have such batches skipped:",
                _train(f"resume={result.folder.path}", "policy.spike.action=skip"),
            )
        )
        return answer
    losses = curves.get("train/loss_step")
    if losses is not None and len((finite := losses.where(np.isfinite(losses.values))).steps) > 1:
        (low_step, low), (step, loss) = (
            (int(finite.steps[at]), finite.values[at]) for at in (finite.values[:-1].argmin(), -1)
        )
        if loss > 2 * abs(low):
            answer.findings.append(
                f"The loss rose from {low:.3g} at step {low_step:,} to {loss:.3g} at step {step:,}."
            )
    rate = _rate_in_words(curves, record.step) or f" It had optimizer.lr={result.values.get('optimizer.lr')}."
    answer.findings.append(f"{rate.strip()} Too high a rate is the usual cause.")
    if last.get("diverged"):
        answer.findings.append("No sample of the batch is to blame by itself.")
    answer.steps += _other_rates(result, "Try lower rates:", range(-1, -40, -1))
    if result.values.get("trainer.clip_norm") is None:
        answer.steps.append(("Or clip the gradients, with trainer.clip_norm=1.", ""))
    if result.values.get("trainer.precision") == "fp16":
        answer.steps.append(("Or use trainer.precision=bf16, which has a far wider range.", ""))
    answer.steps += replay
    return answer


def suspects_of(incident: Mapping[str, Any]) -> list[tuple[int, float]]:
    """Returns the samples that caused an incident, with their losses; or none, if the model was at fault.

    Every batch has a highest loss. It means something only if it is far above the others, in a model that was sound.
    """
    losses = [(int(entry["sample"]), float(entry["loss"])) for entry in incident.get("highest_losses", ())]
    if len(losses) < 2:
        return []
    before = [abs(line.loss) for line in read_steps(incident["path"]) if line.step < incident["step"]]
    ordinary = abs(losses[-1][1])
    was_sound = not before or (
        before[-1] <= 2 * before[0] and ordinary <= _LONGEST_SAMPLE * max(before[0], 1)
    )
    if not (was_sound and math.isfinite(ordinary)):
        return []
    return [
        (sample, loss) for sample, loss in losses if not loss <= _STANDS_OUT * max([ordinary, *before[-1:]])
    ]


def count_of(result: Result, incidents: Sequence[Mapping[str, Any]]) -> str:
    """Returns "3 incidents". A run without incidents.jsonl has recorded no more than it kept the evidence of."""
    limit = result.values.get("policy.spike.max_incidents", math.inf)
    is_capped = not result.folder.incident_list.exists() and len(incidents) >= limit > 0
    return f"{'at least ' * is_capped}{len(incidents):,} incident{'s' * (len(incidents) != 1)}"


def _samples(suspects: Sequence[tuple[int, float]]) -> str:
    return f"sample{'s' * bool(suspects[1:])} " + ", ".join(str(sample) for sample, _ in suspects)


def _rate_in_words(curves: Mapping[str, Curve], last: int) -> str:
    rates = curves.get("train/lr")
    if rates is None or not (rates := rates.where(rates.values > 0)).steps.size:
        return ""
    top, told = (
        rates.values.argmax(),
        f" The learning rate was {rates.values[-1]:.3g} at step {int(rates.steps[-1]):,}",
    )
    if f"{rates.values[top]:.3g}" == f"{rates.values[-1]:.3g}":
        return f"{told}."
    return f"{told}, and {rates.values[top]:.3g} at its highest."


def _other_rates(result: Result, text: str, powers: Sequence[int]) -> list[tuple[str, str]]:
    """Returns a sweep over up to four of the rate's multiples by these powers of ten, within the range of real use."""
    rate = result.values.get("optimizer.lr")
    multiples = [rate * 10.0**power for power in powers] if isinstance(rate, int | float) else []
    if not (tried := [multiple for multiple in multiples if 1e-7 < multiple < 1.001][:4]):
        return [(text.replace(":", "."), "")]
    rates = "optimizer.lr=" + ",".join(f"{multiple:.3g}" for multiple in tried)
    if str(result.record.starts[0].command).startswith(
        "steadytrain.fit"
    ):  # The command line lacks its objects.
        return [(f"{text} {rates}.", "")]
    return [(text, _train("-m", f"branch={result.folder.path}@0", rates))]


def _twice_as_long(result: Result) -> str:
    if result.values.get("trainer.max_steps") == result.record.step:
        return f"trainer.max_steps={2 * result.record.step}"
    return f"trainer.max_epochs={2 * (result.record.epoch + 1)}"


def _train(*words: str) -> str:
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
                answer.steps.append(
                    (
                        f"See why a run {status}:",
                        f"steadytrain report {shlex.quote(str(lost[0].folder.path))}",
                    )
                )
    if waiting := [
        job
        for job in board.jobs
        if job.status in ("paused", "interrupted", "killed") and job.dropped_at is None
    ]:
        way = (
            "repeat the sweep's command, without any `until`" if comparison.is_one_sweep else "use resume=RUN"
        )
        answer.steps.append(
            (f"{len(waiting)} of {len(board.jobs)} runs are unfinished. To go on, {way}.", "")
        )
    if not board.rows:
        return answer
    answer.steps += [(text, "") for text in _edges(board)]
    winners = board.rows[0].repeats
    if board.rows[0].step is None and all(job.scored_step == job.record.step for job in winners):
        answer.steps.append(
            (f"The winner's last score was its best, so try {_twice_as_long(winners[0])}.", "")
        )
    if not all(difference.is_clear for difference in board.differences):
        seeds = ",".join(map(str, range(max(3, 2 * len({job.repeat.seed for job in winners})))))
        way = "Repeat the command with" if comparison.is_one_sweep else "Train each setting with"
        answer.steps.append((f"{way} seed={seeds}, to tell more settings apart.", ""))
    answer.steps.append(
        (
            "For the paper:",
            f"steadytrain table {shlex.join(map(str, folders[:3]))}{' ...' * bool(folders[3:])} --format latex",
        )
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
