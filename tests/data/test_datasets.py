import pytest
import torch
from torch.utils.data import Subset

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
