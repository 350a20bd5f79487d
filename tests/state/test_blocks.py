"""A slice of a flattened shard is the boxes of the dense tensor that it claims to be."""

from types import SimpleNamespace

import numpy as np
import paddle

from paddle_tp.comm.placement import Placement
from paddle_tp.state.blocks import blocks_of, from_shard, region, to_shard
from paddle_tp.state.entries import Entry


def test_random_slices_of_packed_shards_cover_exactly_their_entries():
    rng, first_of_two = np.random.default_rng(0), SimpleNamespace(rank=0, nranks=2)
    for _ in range(200):
        shape = (*rng.integers(1, 4, rng.integers(3)).tolist(), 6)
        ranges = [[(0, 1), (3, 5)], [(1, 3), (5, 6)]]
        placement = Placement.of_ranges(shape, len(shape) - 1, first_of_two, ranges)
        dense = np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape)
        padded = np.pad(dense[..., [0, 3, 4]].ravel(), (0, 3))
        start, stop = sorted(rng.choice(padded.size + 1, 2, replace=False).tolist())
        entry = Entry(paddle.to_tensor(padded[start:stop]), placement, start)
        shard, found = to_shard(entry), []
        for block in blocks_of(entry):
            values = dense[region(block.dense_offset, block.shape)]
            np.testing.assert_array_equal(shard[region(block.offset, block.shape)], values)
            found += values.ravel().tolist()
        assert sorted(found) == [x for x in padded[start:stop] if x]
        np.testing.assert_array_equal(from_shard(entry, shard), padded[start:stop])
