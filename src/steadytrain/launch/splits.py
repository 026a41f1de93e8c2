"""Keeps trained rows out of the held-out ones: across the datasets that a config builds, and across runs."""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from hydra.utils import instantiate
from torch.utils.data import IterableDataset

from steadytrain.config import live
from steadytrain.config.components import Config, entries
from steadytrain.data import Datasets
from steadytrain.data.earlier_run import EarlierRun
from steadytrain.data.overlap import Sampled, glanced_at, is_leak, sampled, shared_part
from steadytrain.data.splitting import Splitting
from steadytrain.errors import UsageError
from steadytrain.hardware.processes import Processes
from steadytrain.hardware.randomness import Generators, derive_seed, generators_preserved, seed_everything
from steadytrain.runs import RunFolder, migrate
from steadytrain.state.train_state import dataset_key
from steadytrain.tensors import map_tensors

log = logging.getLogger(__name__)

_GROSS = 0.25  # an overlap that no few repeated rows explain


def settle_splits(
    data: Any, config: Config, processes: Processes, earlier: RunFolder | None, is_own: bool, refuses: bool
) -> None:
    """Tells the data how an earlier run was split, and keeps training samples out of its held-out datasets.

    Call it right after `data` is built: it reads the random generators to see whether building drew from them.
    `earlier` is the run whose split applies: this run as it began, if `is_own`, or else the run of `init_from`.
    `refuses` says whether datasets that overlap are refused, as they are before a new run.
    """
    if isinstance(data, Splitting) and earlier and earlier.config.exists():
        data.earlier = _described(earlier, is_own, config)
    if not isinstance(data, Datasets):
        return
    data.target_key, data.processes = live.described(config["task"]).get("target_key"), processes
    after_building = _position()
    with generators_preserved():
        seed_everything(config["seed"])
        has_drawn = _position() != after_building
        data.check_settings()
        refuses = refuses and data.is_new_run and not data.allow_overlap
        if has_drawn:
            with processes.failing_together():
                _settle_random_datasets(data, config, refuses)
        elif refuses:
            processes.on_main(lambda: _glance(data))


def _described(run: RunFolder, is_own: bool, config: Config) -> EarlierRun:
    """Returns what the data needs to know about an earlier run in order to keep to its split."""
    settings, checksums = run.settings()["data"], run.record().data_checksums or {}
    before, now = _train_node(settings), _train_node(live.described(config["data"]))
    # A class of torch's or Python's holds anything, and so only its description can tell.
    is_container = now.get("_live_") in ("TensorDataset", "Subset", "list")
    return EarlierRun(
        run.data,
        is_own,
        settings,
        checksums.get("train"),
        has_same_class=all(
            before.get(key) == now.get(key) for key in (now if is_container else ("_target_", "_live_"))
        ),
        has_same_arguments="_target_" in now and before == now,
        was_held_out=partial(migrate.was_held_out, settings, "valid" in checksums),
    )


def _train_node(data: Config) -> Config:
    return data["train"] if isinstance(data.get("train"), dict) else {}


def _position() -> Any:
    """Returns the state of the random generators, in a form that `==` can compare."""
    return map_tensors(lambda tensor: tensor.numpy().tobytes(), Generators().state_dict())


def _settle_random_datasets(data: Datasets, config: Config, refuses: bool) -> None:
    """Rebuilds a held-out dataset from the training set's seed, if it then shares fewer samples with the others.

    Datasets are built one after another, so each draws other random numbers. That is right for one that generates its
    samples, but datasets that split the same table at random must all draw the same.
    """
    nodes = {name: config["data"].get(name) for name in ("train", "valid", "test", "held_out")}
    nodes |= {f"valid_{name}": node for name, node in entries(config["data"], "valid_sets").items()}
    nodes = {
        name: node for name, node in nodes.items() if isinstance(node, dict) and live.content_of(node) is None
    }

    def rebuilt(name: str, seed: int = config["seed"]) -> Any:
        """Builds a dataset again from a seed, and returns it, or None if that drew no random number."""
        seed_everything(seed)
        start, dataset = _position(), data.as_read(instantiate(nodes[name], _convert_="all"))
        return None if _position() == start else dataset

    if "held_out" in nodes and (dataset := rebuilt("held_out")) is not None:
        data.held_out = dataset
    if not (names := [name for name in data.every_dataset if name not in ("train", "held_out")]):
        return
    read = partial(sampled, largest=0 if isinstance(data.train, IterableDataset) else len(data.train))
    settled = {"train": read(data.train, "train")}

    @cache
    def is_train_cut() -> bool:
        other = rebuilt("train", derive_seed(config["seed"], "another cut")) if "train" in nodes else None
        return other is not None and 0 < shared_part(read(other, "train again"), settled["train"]) < 1

    for name in names:
        first = read(data.every_dataset[name], name)
        if name in nodes and (dataset := rebuilt(name)) is not None:
            second = read(dataset, f"{name} again")
            if _is_better(second, first, list(settled.values()), is_train_cut):
                log.info(
                    "%s cuts a table at random, so it draws the same numbers as data.train.",
                    dataset_key(name),
                )
                data.replace(name, dataset)
                first = second
        settled[name] = first
        if refuses and name in ("valid", "test"):
            _refuse_leak(data, name, first, settled["train"])


def _is_better(
    from_seed: Sampled, as_built: Sampled, others: list[Sampled], is_train_cut: Callable[[], bool]
) -> bool:
    """Returns whether the dataset that was rebuilt from the seed should replace the one that was first built."""
    now, before = (sum(shared_part(dataset, other) for other in others) for dataset in (from_seed, as_built))
    if now < before / 2 or now > _GROSS:
        return now < before / 2
    # Augmentation may hide every copy. But two builds of one dataset are read alike, and share rows only if it has a table.
    return shared_part(from_seed, as_built) > 0 or is_train_cut()


def _glance(data: Datasets) -> None:
    """Refuses a gross overlap, judged from a few samples, when building the datasets drew no random number.

    They may still have been split by generators of their own, or before `fit` was given them.
    """
    train = cache(lambda: glanced_at(data.train, "train"))
    for name in ("valid", "test"):
        dataset = data.every_dataset.get(name, data.train)
        held_out = dataset is not data.train and train() and glanced_at(dataset, name)
        # To score nothing but training rows is a choice, as in a test of overfitting.
        if held_out and (trained := train()) and _GROSS < shared_part(held_out, trained) < 0.97:
            _refuse_leak(data, name, held_out, trained)


def _refuse_leak(data: Datasets, name: str, held_out: Sampled, train: Sampled) -> None:
    share = shared_part(held_out, train)
    if is_leak(share, held_out, data.train, train.size):
        raise UsageError(
            f"About {share:.0%} of the samples of data.{name} are also in data.train, so its scores would be too good.\n"
            "Make the same cut for each split, with a generator that has a fixed seed, and oversample only after it. Or "
            "give the whole table as data.train, with data.valid_fraction=0.2 and, to oversample, data.sampler=balanced.\n"
            "To score rows that were trained on all the same, add data.allow_overlap=true."
        )
