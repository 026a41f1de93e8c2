"""Held-out fractions, folds and samplers."""

from collections import Counter

import pytest
import torch
from torch.utils.data import Dataset, Subset, TensorDataset

import steadytrain
from helpers import COMMON, POINTS, SIGNALLER, refused, stop_and_resume, tensorboard_media, train, values
from steadytrain.contracts import Shard
from steadytrain.data import Datasets
from steadytrain.data.labels import class_labels, sample_weights
from steadytrain.errors import UsageError
from steadytrain.tasks import Classification
from toys import Stream

LABELS = torch.tensor([0] * 160 + [1] * 30 + [2] * 9 + [3])


class Unannounced(Dataset):
    """Its classes show only in its samples, each of which draws a number."""

    def __init__(self, noise=1.0):
        self.noise = noise

    def __len__(self):
        return len(LABELS)

    def __getitem__(self, index):
        return index + self.noise * torch.rand(()), int(LABELS[index])


def one_pass(split, dataset=None, seed=0, **settings):
    data = Datasets(train=dataset or TensorDataset(torch.arange(200.0), LABELS), **settings)
    data.prepare()
    return list(data.stream(split, seed, Shard()).one_pass())


def samples(*arguments, **settings):
    return [sample for batch in one_pass(*arguments, **settings) for sample in batch.samples]


@pytest.mark.parametrize("dataset", [None, Unannounced(noise=0)])
def test_a_fraction_is_stratified_and_follows_its_own_seed(dataset):
    held_out = samples("valid", dataset, valid_fraction=0.3)
    assert sorted(held_out + samples("train", dataset, valid_fraction=0.3)) == list(range(200))
    assert Counter(LABELS[held_out].tolist()) == pytest.approx({0: 48, 1: 9, 2: 2.7}, rel=0.2, abs=1)
    assert set(samples("valid", dataset, seed=1, valid_fraction=0.3)) == set(held_out)
    assert set(samples("valid", dataset, valid_fraction=0.3, split_seed=1)) != set(held_out)
    assert len(set(LABELS[held_out[:16]].tolist())) > 1


def test_folds_hold_out_each_sample_once():
    folds = [samples("valid", folds=5, fold=fold) for fold in range(5)]
    assert sorted(sample for fold in folds for sample in fold) == list(range(200))
    assert [Counter(LABELS[fold].tolist())[1] for fold in folds] == [6] * 5
    assert not set(folds[2]) & set(samples("train", folds=5, fold=2))


def test_samplers_draw_training_samples_as_weighted():
    drawn = [
        sample
        for seed in range(20)
        for sample in samples("train", seed=seed, sampler="balanced", valid_fraction=0.3)
    ]
    assert not set(drawn) & set(samples("valid", valid_fraction=0.3))
    assert [count / len(drawn) for count in Counter(LABELS[drawn].tolist()).values()] == pytest.approx(
        [0.25] * 4, abs=0.03
    )
    dataset = Unannounced()
    dataset.weights = [3, 1] + [0] * 198
    batches = one_pass("train", dataset, sampler="weighted")
    assert Counter(sample for batch in batches for sample in batch.samples) == pytest.approx(
        {0: 150, 1: 50}, abs=20
    )
    assert len(torch.cat([batch.data[0] for batch in batches]).unique()) == 200  # repeats are augmented anew


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"valid_fraction": 0.2, "folds": 3}, "exclude each other"),
        ({"fold": 3, "folds": 3}, "counts from 0"),
        ({"fold": 0}, "needs data.folds"),
        ({"valid_fraction": 0.001}, "Too little data"),
        ({"valid_fraction": 0.2, "valid": Unannounced()}, "would have no effect"),
        ({"sampler": "weighted"}, "`weights` attribute"),
        ({"sampler": "balanced", "shuffle": False}, "data.shuffle=true"),
        ({"sampler": "balanced", "dataset": TensorDataset(torch.ones(9), torch.ones(9))}, "needs a class"),
        ({"folds": 3, "dataset": Stream(9)}, "IterableDataset"),
        ({"group": "tensors"}, "needs data.valid_fraction or data.folds"),
        ({"folds": 3, "group": "patients"}, "no attribute or field 'patients'"),
        ({"folds": 3, "group": "tensors"}, "a value for each of the 200 samples"),
        ({"folds": 3, "time": "days", "split_seed": 1}, "data.split_seed would have no effect"),
        ({"held_out": Unannounced()}, "needs data.valid_fraction or data.folds"),
        ({"folds": 3, "held_out": [(1, 1)]}, "it has 1 samples, not 200"),
        ({"folds": 3, "held_out": TensorDataset(torch.arange(200.0), LABELS.roll(100))}, "classes differ"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(settings, said):
    with pytest.raises(UsageError, match=said):
        one_pass("train", **settings)


@pytest.mark.many_runs
def test_a_cut_dataset_validates_and_resumes(monkeypatch):
    overrides = [one for one in POINTS if "data.valid" not in one] + [
        SIGNALLER,
        "data.sampler=balanced",
        "+data.train.jitter=0.1",
        "+data.held_out={_target_:toys.Points,size:90,seed:0}",
    ]
    train(*overrides, "data.folds=3", "data.fold=1", "run_dir=straight")
    assert len(values("straight", "val/accuracy")) == 2
    stop_and_resume(monkeypatch, 5, *overrides, "data.folds=3", "data.fold=1", like="straight")
    assert "cannot change data.fold" in refused("train", "resume=stopped", "data.fold=2")


@pytest.mark.many_runs
def test_the_class_is_the_field_that_the_task_takes():
    samples = [{"x": torch.ones(2) * at, "y": int(at < 8), "label": at % 2} for at in range(100)]
    settings = ("data.valid_fraction=0.5", "trainer.max_epochs=1", *COMMON)
    task = Classification(target_key="y", input_key="x")
    for seed in range(3):
        objects = {"model": torch.nn.Linear(2, 2), "train": samples, "task": task}
        steadytrain.fit(*settings, f"data.split_seed={seed}", f"run_dir={seed}", **objects)
        ((_, matrix),) = tensorboard_media(str(seed))["val/confusion_matrix"]
        assert sum(map(int, matrix.splitlines()[-1].split()[1:])) == 4


def test_an_index_is_no_class_and_a_subset_keeps_its_weights():
    indexed = [(torch.ones(1), at % 2, at) for at in range(100)]
    assert class_labels(indexed) is None
    whole = TensorDataset(torch.arange(4))
    whole.weights = [1, 2, 3, 4]
    assert sample_weights(Subset(whole, [3, 1])).tolist() == [4, 2]
