import numpy as np
import pytest
import torch

from dist_gemm import shard_range


@pytest.mark.parametrize("world_size", range(1, 10))
def test_shards_are_torchs_chunks(world_size):
    for size in range(40):
        chunks = [chunk.tolist() for chunk in torch.arange(size).chunk(world_size)]
        chunks += [[]] * (world_size - len(chunks))
        assert [list(shard_range(size, rank, world_size)) for rank in range(world_size)] == chunks


def test_numpys_integers_are_integers():
    assert shard_range(*np.array([10, 3, 4])) == range(9, 10)


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((-1, 0, 2), ValueError, "size"),
        ((4, -1, 2), ValueError, "rank"),
        ((4, 2, 2), ValueError, "rank"),
        ((4, 0, 0), ValueError, "world_size"),
        ((4.0, 0, 2), TypeError, "size"),
        ((4, True, 2), TypeError, "rank"),
    ],
)
def test_bad_argument_is_named(arguments, error, name):
    with pytest.raises(error, match=f"^{name} must"):
        shard_range(*arguments)
