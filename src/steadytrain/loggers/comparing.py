"""Where two accounts of a run first part: two folders, or a folder and a rerun."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from steadytrain.boundary.media import apart, to_plain
from steadytrain.contracts import Values
from steadytrain.loggers.media import read_records
from steadytrain.loggers.metrics import MetricsLog, read_metrics, tags_of
from steadytrain.runs.folder import RunFolder

# They are of the machine, not of the run.
MEASURED = ("time/", "speed/", "memory/")

_Line = dict[str, Any]


class Difference(NamedTuple):
    """The first that was found."""

    step: int
    what: list[str]
    last_same: int | None = None  # the latest step before it at which values were compared


def differing(
    one: Mapping[str, Any], other: Mapping[str, Any], ignored: tuple[str, ...] = MEASURED
) -> list[str]:
    """The tags of `one` that have other bits in `other`, or are not there."""
    return [tag for tag in one if not tag.startswith(ignored) and _bits(one[tag]) != _bits(other.get(tag))]


def _bits(value: Any) -> Any:
    """So that NaN is itself, and media are as JSON gives them back."""
    if isinstance(value, Mapping):
        return {key: _bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_bits(item) for item in value]
    return repr(float(value)) if isinstance(value, int | float) else value


def shown(value: Any) -> str:
    return "nothing" if value is None else "other media" if isinstance(value, Mapping) else repr(float(value))


def values_of(line: _Line) -> dict[str, Any]:
    """Of metrics.jsonl or of media.jsonl."""
    return line["values"] if isinstance(line.get("values"), dict) else tags_of(line)


def first_difference(one: RunFolder, other: RunFolder) -> tuple[Difference | None, int | None]:
    """Over what both have logged at the same steps. Also returns the last step that was compared."""
    last_same, theirs = None, _by_step(other)
    at, their_values = next(theirs, (None, {}))
    for step, values in _by_step(one):
        while at is not None and at < step:
            at, their_values = next(theirs, (None, {}))
        shared = {tag: value for tag, value in values.items() if tag in their_values} if at == step else {}
        if tags := differing(shared, their_values):
            what = [f"{tag}: {shown(values[tag])} and {shown(their_values[tag])}" for tag in tags]
            return Difference(step, what, last_same), step
        last_same = step if shared else last_same
    return None, last_same


def _by_step(folder: RunFolder) -> Iterator[tuple[int, dict[str, float]]]:
    step, values = -1, dict[str, float]()
    for line in read_metrics(folder.metrics):
        if line["step"] != step and values:
            yield step, values
            values = {}
        step, values = line["step"], values | tags_of(line)
    if values:
        yield step, values


class RecordCheck(MetricsLog):
    """Stands in for a rerun's log. It writes nothing, and holds each line against the next of the record."""

    def __init__(self, record: RunFolder, is_past: Callable[[_Line], bool], is_whole: bool) -> None:
        """`is_past` tells the lines from before the rerun. A record that is not whole may end anywhere."""
        super().__init__(record, {})
        self._files_ahead = [
            _Ahead(line for line in read(path) if not is_past(line))
            for path, read in ((record.metrics, read_metrics), (record.media, read_records))
        ]
        self._is_whole = is_whole
        self.ignored: tuple[str, ...] = MEASURED
        self.optional: set[str] = set()  # tags that a start adds, and so a resume
        self.difference: Difference | None = None
        self.on_difference: Callable[[], None] = lambda: None
        self.compared = 0  # values
        self.same_steps: deque[int] = deque(maxlen=2)  # the latest at which values were the same

    @property
    def next_step(self) -> int | None:
        """Of the first line that has not been compared."""
        return min((ahead.line["step"] for ahead in self._files_ahead if ahead.line), default=None)

    def write(self, axis: str, step: int, epoch: int, values: Values) -> None:
        if self.difference or not (self._is_whole or self._files_ahead[0].line):
            return
        scalars, media = apart(values)
        of_scalars, of_media = self._files_ahead
        if scalars:
            self._compare(of_scalars, (step, axis, epoch), scalars)
        # An older release logged no media, and new tags are free.
        if media and of_media.line and of_media.line["step"] <= step:
            is_elsewhere = of_media.line["step"] == step and not media.keys() & of_media.line["values"].keys()
            if not is_elsewhere:
                self._compare(of_media, (step, axis, epoch), to_plain(media))

    def _compare(self, ahead: "_Ahead", place: tuple[int, str, int], values: Mapping[str, Any]) -> None:
        line, (step, axis, _) = ahead.line, place
        if line and line["step"] < step:
            self._miss(line)
        elif not line or (line["step"], line["axis"], line["epoch"]) != place:
            self.differ(step, f"the rerun logs a line for this {axis}, which the record lacks")
        else:
            recorded = {
                tag: value
                for tag, value in values_of(line).items()
                if tag in values or tag not in self.optional
            }
            self.hold(step, recorded, values)
            ahead.advance()

    def hold(self, step: int, recorded: Mapping[str, Any], rerun: Mapping[str, Any]) -> None:
        if tags := differing(recorded, rerun, self.ignored):
            told = (f"{tag}: recorded {shown(recorded[tag])}, rerun {shown(rerun.get(tag))}" for tag in tags)
            self.differ(step, *told)
        elif not self.difference:
            self.compared += sum(not tag.startswith(self.ignored) for tag in recorded)
            if step not in self.same_steps:
                self.same_steps.append(step)

    def expect_no_more(self, is_due: Callable[[_Line], bool]) -> None:
        for ahead in self._files_ahead:
            if ahead.line and is_due(ahead.line):
                self._miss(ahead.line)

    def _miss(self, line: _Line) -> None:
        self.differ(
            line["step"], f"the record has a line for this {line['axis']}, which the rerun does not log"
        )

    def differ(self, step: int, *what: str) -> None:
        if self.difference is None:
            last_same = max((one for one in self.same_steps if one < step), default=None)
            self.difference = Difference(step, list(what), last_same)
            self.on_difference()


class _Ahead:
    """A file's lines, with the next one in view."""

    def __init__(self, lines: Iterator[_Line]) -> None:
        self._lines = lines
        self.advance()

    def advance(self) -> None:
        self.line = next(self._lines, None)
