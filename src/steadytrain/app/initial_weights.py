"""`init_from` and `init_skip`: where a new run's weights come from, and which of them it takes."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from steadytrain.app.components import Config
from steadytrain.app.foreign_weights import read_foreign_weights
from steadytrain.app.weights import choose_checkpoint, naming_misfits, read_weights
from steadytrain.boundary import modes
from steadytrain.contracts import State
from steadytrain.errors import UsageError, suggest
from steadytrain.runs import RunFolder

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """A run and one of its checkpoints, or a file."""

    path: Path
    run: RunFolder | None
    checkpoint: str | None = None


def find_origin(config: Config) -> Origin | None:
    if not (given := config.get("init_from")):
        if config.get("init_skip"):
            raise UsageError("init_skip would have no effect without init_from.")
        return None
    given = re.sub(r"/checkpoints/step_0*(\d+)(/|/shared\.pt)?$", r"@\1", given)
    if os.path.isfile(given):
        return Origin(Path(given), None)
    at = None if os.path.exists(given) else re.fullmatch(r"(.+)@(\w+)", given)
    path = Path(at[1] if at else given)
    if not path.exists():
        raise UsageError(f"init_from: {path} is not a run folder or a file: it does not exist.")
    return Origin(path, RunFolder.existing(path, bool(config.get("trust"))), at[2] if at else None)


def load_initial(model: nn.Module, origin: Origin, skip: str | Sequence[str] | None) -> Path:
    """All must fit, but for what `skip` matches. Returns the checkpoint or the file."""
    checkpoint = origin.run and choose_checkpoint(origin.run, origin.checkpoint)
    weights = read_weights(checkpoint) if checkpoint else read_foreign_weights(origin.path, model)
    with modes.as_saved(model):
        own = model.state_dict(keep_vars=True)
        skipped = _matching([skip] if isinstance(skip, str) else skip or (), [*own, *weights])
        for name in weights.keys() & skipped:
            del weights[name]
        # A tied weight is loaded by any of its names.
        loaded = {id(own[name]) for name in own.keys() & weights.keys()}
        fresh = [name for name, value in own.items() if id(value) not in loaded]
        _check_fit(own, weights, [name for name in fresh if name not in skipped], origin)
        with naming_misfits(f"init_from={origin.path}"):
            model.load_state_dict(weights, strict=False)
    log.info("Starting from the weights of %s", checkpoint.path if checkpoint else origin.path)
    unused = [name for name in skipped if name not in own]
    for what, names in ("Not loaded, and so new", fresh), ("Not loaded, and not in this model", unused):
        if names:
            log.info("%s: %s", what, ", ".join(names))
    if tied := [name for name in skipped if name in own and name not in fresh]:
        log.warning(
            "init_skip matches %s, which is loaded all the same: it is tied to another name.", ", ".join(tied)
        )
    return checkpoint.path if checkpoint else origin.path


def _matching(patterns: Sequence[str], names: Sequence[str]) -> dict[str, None]:
    """A module's name matches all that is in it."""
    found: dict[str, None] = {}
    for pattern in patterns:
        matches = [one for one in names if fnmatchcase(one, pattern) or one.startswith(f"{pattern}.")]
        if not matches:
            raise UsageError(f"init_skip: '{pattern}' matches no weight. {suggest(pattern, set(names))}")
        found |= dict.fromkeys(matches)
    return found


def _check_fit(own: State, weights: State, lacking: Collection[str], origin: Origin) -> None:
    problems = [f"{name} is not among them" for name in lacking]
    trained = {name for name, one in own.items() if getattr(one, "requires_grad", False)}
    for name, value in weights.items():
        if name not in own:
            problems.append(f"{name} is not in the model")
        elif isinstance(value, Tensor) and value.shape != getattr(own[name], "shape", value.shape):
            problems.append(
                f"size mismatch: {name} is {tuple(value.shape)}, and the model's is {tuple(own[name].shape)}"
            )
        elif isinstance(value, Tensor) and name in trained and value.isnan().any():
            problems.append(f"{name} holds NaN")
    if problems:
        if len(problems) > 12:
            problems[12:] = [f"and {len(problems) - 12} more"]
        listed = "".join(f"\n  {one}" for one in problems)
        raise UsageError(
            f"The weights of init_from={origin.path} do not fit the model's settings:{listed}\n"
            "To go on without some of them, name those, as in 'init_skip=head.*'."
        )
