"""A slice of a flattened shard is the boxes of the dense tensor that it claims to be."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from paddle_tp._paddle.checkpoints import StoredBlock, write_metadata
from paddle_tp.comm.placement import Placement
from paddle_tp.state import shards
from paddle_tp.state.entries import Entry
from paddle_tp.state.shards import check_whole, dense_tensors, listing, plan_files


def region(offset, shape):
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


def test_random_slices_of_packed_shards_are_read_from_a_dense_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 50)
    rng, first_of_two = np.random.default_rng(0), SimpleNamespace(rank=0, nranks=2)
    for _ in range(100):
        shape = (*rng.integers(1, 4, rng.integers(3)).tolist(), 6)
        ranges = [[(0, 1), (3, 5)], [(1, 3), (5, 6)]]
        placement = Placement.of_ranges(shape, len(shape) - 1, first_of_two, ranges)
        dense = np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape)
        padded = np.pad(dense[..., [0, 3, 4]].ravel(), (0, 3))
        start, stop = sorted(rng.choice(padded.size + 1, 2, replace=False).tolist())
        entry = Entry(paddle.to_tensor(padded[start:stop]), placement, start)
        found = [dense[region(b.dense_offset, b.shape)].ravel() for b in shards.blocks_of(entry)]
        assert sorted(np.concatenate([[], *found])) == [x for x in padded[start:stop] if x]
        whole = {"x": Entry(paddle.to_tensor(dense), Placement(shape, ()))}
        blocks, tensors = [StoredBlock("x", (0,) * len(shape), shape)], {"x": [shape, "float32"]}
        shards.write_file(tmp_path / "0_0.distcp", blocks, whole)
        write_metadata(tmp_path / shards.METADATA, {"0_0.distcp": blocks}, tensors)
        index = {"sha256": None, "tensors": tensors, "files": ["0_0.distcp"]}
        values = shards.Reader(tmp_path, index, {"x": entry}).read("x")
        np.testing.assert_array_equal(values.numpy(), padded[start:stop])


def test_copies_that_are_sliced_in_different_places_are_stored_once():
    """As a tied embedding's moments are on two pipeline stages, under `split_param`."""
    rng, whole = np.random.default_rng(0), Placement((3, 4), ())
    for _ in range(50):
        bounds = [[0, *sorted(rng.integers(15, size=2).tolist()), 14] for _ in range(3)]
        listings = [
            listing({"moment": Entry(paddle.zeros([own[i + 1] - own[i]]), whole, own[i])})
            for i in range(3)
            for own in bounds
        ]
        files, stored = plan_files(listings), np.zeros((3, 4))
        check_whole(files, dense_tensors(listings))
        for file in files.values():
            (block,) = file.blocks
            assert [block.offset, block.shape] in listings[file.writer]["moment"]["blocks"]
            stored[region(block.offset, block.shape)] += 1
        assert (stored == 1).all()
    listings = [listing({"moment": Entry(paddle.zeros([5]), whole, 0)})]
    with pytest.raises(ValueError, match="parts of moment have 5 entries"):
        check_whole(plan_files(listings), dense_tensors(listings))
