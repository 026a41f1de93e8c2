"""Samples get the numbers of their own seeds, although generators are seeded only once a dataset uses them."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from helpers import comparable
from steadytrain.contracts import Shard
from steadytrain.data import Datasets
from steadytrain.hardware.randomness import Generators, derive_seed, generators_preserved

SIZE, BATCH = 40, 4


def forked():
    with torch.random.fork_rng():
        return torch.rand(()).item()


def put_back(get_state, set_state, draw):
    state, number = get_state(), draw()
    set_state(state)
    return number


DRAWS = {
    "python": random.random,
    "python's spare normal": lambda: random.gauss(0, 1),
    "python, put back": lambda: put_back(random.getstate, random.setstate, random.random),
    "numpy": np.random.rand,
    "numpy's spare normal": np.random.normal,
    "numpy, put back": lambda: put_back(np.random.get_state, np.random.set_state, np.random.rand),
    "torch": lambda: torch.rand(()).item(),
    "torch's spare normal": lambda: torch.randn((), dtype=torch.float64).item(),
    "torch, forked": forked,
    "torch's seed": lambda: np.random.default_rng(torch.initial_seed()).random(),
    "one decides on another": lambda: np.random.rand() if random.random() < 0.5 else torch.rand(()).item(),
}


class Drawing:
    def __init__(self, draw, at):
        self.draw, self.at, self.reads = draw, at, Counter()

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads[index] += 1
        return self.draw() if index in self.at else 0.0


def stream_of(dataset, **settings):
    return Datasets(train=dataset, batch_size=BATCH, shuffle=False, **settings).stream("train", 0, Shard())


def plainly(dataset, pass_index, index):
    seed = derive_seed(derive_seed(0, "train"), pass_index, index)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    return dataset[index]


def draw_as_training_might():
    """Every other call leaves each generator holding a spare normal number."""
    return random.gauss(0, 1), np.random.normal(), torch.randn((), dtype=torch.float64)


@pytest.mark.parametrize("at", [range(SIZE), [1], [17], [22, 39]], ids=str)
@pytest.mark.parametrize("name", DRAWS)
def test_every_way_to_draw_gives_the_plain_numbers_and_leaves_trainings_alone(name, at):
    dataset = Drawing(DRAWS[name], at)
    expected = [plainly(dataset, pass_index, index) for pass_index in range(2) for index in range(SIZE)]
    stream, found = stream_of(dataset), []
    draw_as_training_might()
    while len(found) < len(expected):
        before = comparable(Generators().state_dict())
        found += next(stream).data.tolist()
        assert comparable(Generators().state_dict()) == before
        draw_as_training_might()
    assert found == expected


def test_a_collating_function_goes_on_from_the_last_samples_seed():
    def collate(samples):
        return random.random() if any(samples) else 0.0

    dataset = Drawing(lambda: 1.0, [13])
    found = [batch.data for batch in stream_of(dataset, collate=collate).one_pass()]
    plainly(dataset, 0, 15)
    assert found == [0, 0, 0, random.random(), *[0] * 6]


@pytest.mark.parametrize(
    ("at", "twice"), [((), []), (range(SIZE), []), ([2, 30], []), ([9, 30], [8, 9, 10, 11])]
)
def test_only_the_batch_of_a_first_late_draw_is_read_twice(at, twice):
    dataset = Drawing(random.random, at)
    list(stream_of(dataset).one_pass())
    assert dataset.reads == Counter([*range(SIZE), *twice])


def test_an_error_counts_only_if_the_samples_own_numbers_cause_it():
    wanted = plainly(Drawing(random.random, [9]), 0, 9)

    def picky():
        if random.random() != wanted:
            raise ValueError("unlucky")
        return 1.0

    stream, getstate = stream_of(Drawing(picky, [9, 13])), random.getstate
    assert [next(stream).data.sum() for _ in range(3)] == [0, 0, 1]
    before = getstate()
    with pytest.raises(ValueError, match="unlucky"):
        next(stream)
    assert (random.getstate, getstate(), torch.random.default_generator) == (
        getstate,
        before,
        torch.default_generator,
    )


@pytest.mark.parametrize("name", DRAWS)
def test_preserved_generators_come_back_whatever_was_drawn(name):
    for _ in range(2):
        draw_as_training_might()
        before = comparable(Generators().state_dict())
        with generators_preserved():
            DRAWS[name]()
        assert comparable(Generators().state_dict()) == before
