import pytest
import torch
from torch.utils.data import Subset, default_collate

from helpers import comparable
from steadytrain.contracts import Shard
from steadytrain.data import Datasets, Spirals


@pytest.mark.parametrize("shard", [Shard(), Shard(0, 2), Shard(1, 2)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_tensor_datasets_fast_path_gives_the_plain_batches(shard, drop_last):
    dataset = Spirals(1201, seed=0)
    fast, plain = (
        Datasets(train=one, batch_size=4, drop_last=drop_last).stream("train", 0, shard)
        for one in (dataset, Subset(dataset, range(1201)))
    )
    assert type(fast) is not type(plain)
    for stream in (fast, plain):
        stream.load_state_dict({"pass": 3, "index": 30})
    for _ in range(310):
        one, other = (
            (batch.data, batch.samples, batch.last, batch.filler) for batch in (next(fast), next(plain))
        )
        assert comparable(one) == comparable(other)
        assert torch.equal(one[0][0], dataset.tensors[0][one[1]])


@pytest.mark.parametrize(
    "sample",
    [
        lambda at: (torch.full((2, 3), at / 2), torch.tensor(at)),
        lambda at: (torch.tensor(at if at else 0.5),),
        lambda at: (torch.ones(2), at, "text"),
        lambda at: (),
        lambda at: (torch.ones(at),),
        lambda at: (torch.ones(1),) * (at + 1),
    ],
)
def test_samples_are_collated_or_refused_as_by_torch(sample):
    def outcome(collate):
        try:
            return comparable(collate())
        except RuntimeError as error:
            return str(error)

    samples = list(map(sample, range(4)))
    stream = Datasets(train=samples, batch_size=4, shuffle=False).stream("train", 0, Shard())
    assert outcome(lambda: next(stream).data) == outcome(lambda: default_collate(samples))
