"""run.json as a typed record. `RunFolder.record` reads it, and `RunFolder.update` changes some of its fields.

The fields' names are the file's keys, and so part of the disk format, which docs/resuming.md describes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypedDict

from steadytrain.runs import migrate

FINISHED = ("completed", "stopped")
ENDED = (*FINISHED, "diverged")  # the statuses from which the same command does not go on

Changes = dict[str, dict[str, Any]]  # the values "from" and "to", by the dotted key of each changed setting


class Best(TypedDict):
    """The best value of `checkpoint.metric` so far, and the step whose weights gave it."""

    metric: str
    value: float
    step: int


@dataclass(frozen=True, kw_only=True)
class Start:
    """One process that has trained the run: the first, or a resume. None stands for what was not recorded."""

    time: str
    command: str | None = None
    working_folder: str | None = None
    git_commit: str | None = None
    git_dirty: bool | None = None
    chdir: bool = False  # it trained with the run's folder as the working folder

    # What decides the bits, besides the config
    versions: dict[str, str]
    device: str
    gpu: str | None = None
    tf32: dict[str, bool] | None = None
    instructions: str | None = None  # the processor's, such as AVX2
    threads: int
    processes: int
    code: int | None = None  # its source is kept in code/N/

    # Of the first start only
    data_checksums: dict[str, Any] | None = None
    pretrained: dict[str, str] | None = None  # the name and revision of model=hf
    initial_weights: str | None = None  # where `init_from` led

    # Of a resume only
    step: int = 0  # of the checkpoint that it resumed from
    validation_due: bool = False  # a signal had cut off that step's validation
    changes: Changes = field(default_factory=dict)
    moved: Changes | None = None  # settings that only say where the data lies now
    code_changes: list[str] | None = None  # the files that were edited since the start before
    best: Best | None = None  # the best so far when it began
    knows_best: bool = False  # without this, a `best` of None says nothing
    withdrawn: Best | None = None  # the former best, which the edited code did not reproduce

    def as_json(self, is_resume: bool) -> dict[str, Any]:
        """Returns its entry in run.json, where what is unknown or does not apply is left out."""
        may_be_null = {"command", "git_commit", "git_dirty", "gpu", *(["best"] if self.knows_best else [])}
        left_out = {"knows_best", *(() if is_resume else ("step", "validation_due", "changes"))}
        return {
            name: value
            for name, value in vars(self).items()
            if name not in left_out and (value is not None or name in may_be_null)
        }


@dataclass(frozen=True)
class Branch:
    """Where a branch came from."""

    parent: str
    step: int
    time: str
    inherited_resumes: int  # how many of the record's resumes were the parent's


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """Where a run stands, and how it got there. Before a run has begun, every field has its default."""

    format_version: int | None = None
    status: str | None = None  # running, completed, stopped, paused, interrupted, diverged or failed
    reason: str | None = None
    step: int = 0
    epoch: int = 0
    total_steps: int | None = None

    best: Best | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the latest validation's, and the test's
    tested_step: int | None = None  # whose weights the test scored
    metric_modes: dict[str, Any] = field(default_factory=dict)  # the task's: which way each metric is better
    # The best score so far at each step where a sweep paused the run.
    scores: dict[int, float | None] = field(default_factory=dict)

    provenance: Start | None = None  # the first start
    resumes: list[Start] = field(default_factory=list)
    branch: Branch | None = None

    # What a repeat or a resume compares, and what tells of damage
    fingerprint: dict[str, Any] | None = None
    nondeterministic: list[str] = field(default_factory=list)  # operations without a deterministic kernel
    # The attributes of a caller's objects, before value policies set them.
    undriven: dict[str, float] = field(default_factory=dict)
    checkpoints: list[dict[str, Any]] = field(default_factory=list)  # each one's step, epoch and metrics
    origins: list[str] = field(default_factory=list)  # each start's random id, which its checkpoints carry
    log_sizes: dict[str, int] | None = None  # in bytes, when the run last ended
    log_checksum: str | None = None  # the SHA-256 of metrics.jsonl then

    id: str | None = None  # in the run's trackers
    id_used_in: str | None = None  # the folder that last used that id

    @property
    def exists(self) -> bool:
        """Whether there is a run.json at all."""
        return self.format_version is not None

    @property
    def starts(self) -> list[Start]:
        """The first start and then the resumes. It is empty if the run has never got through start-up."""
        return [self.provenance, *self.resumes] if self.provenance else []

    @property
    def has_begun(self) -> bool:
        """Whether the run has had a start of its own. The starts that a branch has inherited do not count."""
        return len(self.resumes) > self.branch.inherited_resumes if self.branch else bool(self.provenance)

    @property
    def has_ended(self) -> bool:
        """Whether repeating the run's command would find nothing to do."""
        return self.status in ENDED

    @property
    def data_checksums(self) -> dict[str, Any] | None:
        """The checksums of the data that the run began with, by part."""
        return self.provenance.data_checksums if self.provenance else None

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "RunRecord":
        """Reads the contents of any release's run.json. A wrong shape raises a lookup, type or value error."""
        known = _fields_of(cls, migrate.upgraded_record(saved))
        readers: dict[str, Any] = {
            "step": int,
            "best": lambda best: Best(
                metric=str(best["metric"]), value=float(best["value"]), step=int(best["step"])
            ),
            # JSON has no NaN or infinity, so those are text.
            "metrics": lambda metrics: {tag: float(value) for tag, value in metrics.items()},
            "scores": lambda scores: {int(at): score and float(score) for at, score in scores.items()},
            "provenance": _start_from,
            "resumes": lambda resumes: list(map(_start_from, resumes)),
            "branch": lambda branch: Branch(**_fields_of(Branch, branch)),
        }
        return cls(**known | {name: read(known[name]) for name, read in readers.items() if name in known})


def as_json(changed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns some of a record's fields as run.json holds them. A name that is no field raises `TypeError`."""
    record = RunRecord(**changed)
    plain = {name: vars(value) if is_dataclass(value) else value for name, value in changed.items()}
    if record.provenance:
        plain["provenance"] = record.provenance.as_json(is_resume=False)
    if record.resumes:
        plain["resumes"] = [resume.as_json(is_resume=True) for resume in record.resumes]
    return plain


def _start_from(saved: Mapping[str, Any]) -> Start:
    return replace(Start(**_fields_of(Start, saved)), knows_best="best" in saved)


def _fields_of(kind: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    return {known.name: saved[known.name] for known in fields(kind) if saved.get(known.name) is not None}
