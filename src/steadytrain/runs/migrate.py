"""All that is needed only to read the run folders of earlier releases. Nothing here rewrites a folder.

Each function takes what an earlier release saved, and returns what today's would have saved in its place. The few that
need NumPy or torch import it themselves, since `steadytrain runs` reads records without them.
"""

import copy
import pickle
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

# Configs

# A run that saved no `mode` beside a `metric` took lower values to be better.
UNSAVED_MODE = "min"


# A config without these has their defaults. They are not written into it, since the run's kept code would refuse them.
UNSAVED_SETTINGS = {"checkpoint.keep_spaced": 4, "checkpoint.spaced_megabytes": 1024}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with the settings that came later, at the values that stand for what the run did.

    A new setting needs a line here unless its default is null. Otherwise an old folder would count as another config.
    """
    trainer = {**config["trainer"], "log_samples": config["trainer"].get("log_samples", 3)}
    return {
        **config,
        "trainer": trainer,
        "update": config.get("update") or {"_target_": "steadytrain.contracts.Update"},
    }


def config_before(config: dict[str, Any], changes: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the config before a resume's changes, for a run without configs/. A key with no old value was null."""
    config = copy.deepcopy(config)
    for key, change in changes.items():
        *parents, last = key.split(".")
        node = config
        for name in parents:
            node[name] = node[name] if isinstance(node.get(name), dict) else {}
            node = node[name]
        leaf: Any = int(last) if last.isdigit() else last  # an epoch, in a schedule
        node[leaf] = float(change["from"]) if change["from"] in ("inf", "-inf") else change["from"]
    return _without_additions(config, "", changes)


def _without_additions(node: Any, prefix: str, changes: Mapping[str, Any]) -> Any:
    """Removes what a resume must have added: a changed map that holds only nulls, and a null in a schedule."""
    if not isinstance(node, dict) or not node:
        return node
    node = {name: _without_additions(child, f"{prefix}{name}.", changes) for name, child in node.items()}
    node = {name: child for name, child in node.items() if not (isinstance(name, int) and child is None)}
    was_touched = any(key.startswith(prefix) for key in changes)
    return None if was_touched and all(child is None for child in node.values()) else node


# run.json


_SHIPPED_MODES = {
    **dict.fromkeys(("macro_f1", "mcc", "auroc", "exact_match", "bleu", "chrf"), "max"),
    **dict.fromkeys(("mae", "rmse"), "min"),
}


def upgraded_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record with `metric_modes` and `tested_step`. The test took the best checkpoint, or else the last."""
    record = {"metric_modes": _SHIPPED_MODES, **record}
    if "tested_step" in record or not any(tag.startswith("test/") for tag in record.get("metrics", ())):
        return dict(record)
    best, kept = (
        (record.get("best") or {}).get("step"),
        [entry["step"] for entry in record.get("checkpoints", ())],
    )
    return {**record, "tested_step": best if best in kept else record.get("step")}


def paused_with_inherited_scores(origins: Collection[str]) -> bool:
    """Returns whether a sweep's job may have put a score from before a change of its settings among its `scores`."""
    return not origins


def hides_its_best(knows_best: bool, changed_keys: Collection[str]) -> bool:
    """Returns whether a resume chose a best checkpoint by a new criterion, and did not record which."""
    return not knows_best and bool({"checkpoint.metric", "checkpoint.mode"} & set(changed_keys))


# Kept code


def rerun_worker_among(kept_files: Collection[str]) -> str:
    """Returns the module of a run's kept package that reruns steps in a process of its own."""
    former = "steadytrain/app/rerun_worker.py" in kept_files
    return "steadytrain.app.rerun_worker" if former else "steadytrain.reproduce.worker"


# Data


def was_held_out(
    settings: Mapping[str, Any],
    had_valid: bool,
    size: int,
    labels: Callable[[], "np.ndarray | None"],
    usual_fraction: float,
) -> "np.ndarray":
    """Returns which rows a run without data/cut.npz held out. It dealt them out by index, class by class."""
    import numpy as np

    from steadytrain.hardware.randomness import derive_seed

    fraction = usual_fraction if settings.get("valid_fraction") is None else settings["valid_fraction"]
    if had_valid or not (fraction or settings.get("folds")):
        return np.zeros(size, bool)
    order = np.random.default_rng(derive_seed(settings.get("split_seed") or 0, "split")).permutation(size)
    if (classes := labels()) is not None:
        order = order[np.argsort(classes[order], kind="stable")]
    if settings.get("folds"):
        is_held = np.arange(size) % settings["folds"] == (settings.get("fold") or 0)
    else:
        is_held = np.diff(np.floor(np.arange(size + 1) * fraction + 0.5)) > 0
        if classes is not None:
            _, inverse, counts = np.unique(classes[order], return_inverse=True, return_counts=True)
            is_held &= counts[inverse] > 1
    return np.isin(np.arange(size), order[is_held])


def read_json_as_text(saved_corpus: Mapping[str, Any], checksums: Mapping[str, Any]) -> bool:
    """Returns whether the run began on these very files before JSON Lines were read by their `text_field`."""
    return checksums.items() <= saved_corpus.get("checksums", {}).items() and "text_field" not in saved_corpus


def upgraded_stream(
    state: dict[str, Any], batch_size: int, as_built: dict[str, Any], cut_among: Any
) -> dict[str, Any]:
    """Converts an `IterableStream`'s old state, which held a count of batches and the dataset's state there."""
    if "start" in state:
        return state
    taken, own = state["index"] * batch_size, state["dataset"]
    start = {"dataset": own} if own is not None and not taken else as_built
    start = start | {key: state[key] for key in state.keys() & {"attributes"}}
    begun = {"rows": (taken,), "divided": False, "marks": {0: {"row": taken, "state": own, "keys": None}}}
    upgraded = {"pass": state["pass"], "cut_among": cut_among, "seeks": None, "start": start}
    return upgraded | begun if taken else upgraded


# Checkpoints


def load_pickled(path: Path) -> Any:
    """Reads a checkpoint's .pt file, in which NumPy values, deques and paths may be pickled as they were.

    Their own constructors would let a stranger's file forge pointers, so each has a stand-in that gives its packed form.
    """
    import numpy as np
    import torch

    from steadytrain.state.packing import MARK

    stand_ins: dict[str, Any] = {
        "numpy.dtype": _Dtype,
        "numpy.ndarray": _Array,
        "builtins.bytes": lambda: b"",
        "builtins.frozenset": frozenset,
        # The pickle appends the items.
        "collections.deque": lambda items=(), maxlen=None: [MARK, "deque", maxlen],
    }
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        stand_ins[f"{module}._reconstruct"] = lambda *_: _Array()
        stand_ins[f"{module}.scalar"] = lambda dtype, data: np.frombuffer(data, dtype.code)[0]
    for module in ("pathlib", "pathlib._local"):
        stand_ins |= {f"{module}.PosixPath": Path, f"{module}.PurePosixPath": PurePosixPath}
    with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()]):
        return torch.load(path, map_location="cpu", weights_only=True)


class _Dtype:
    """Stands in for `numpy.dtype` while unpickling, and allows only numbers, booleans and strings."""

    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self.code[0] not in "biufcSU":
            raise pickle.UnpicklingError(f"an array of {self.code} is not allowed")
        self.code = state[1] + self.code  # the byte order


class _Array(list[Any]):
    """Stands in for `numpy.ndarray` while unpickling, and becomes the array's packed form."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        import numpy as np

        from steadytrain.state.packing import pack

        _, shape, dtype, by_column, data = state
        self[:] = pack(np.frombuffer(data, dtype.code).reshape(shape, order="F" if by_column else "C"), "")
