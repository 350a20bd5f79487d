"""Which boxes of a dense tensor an entry holds, also when it is a slice of a flattened shard."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from paddle_tp.comm.placement import Block
from paddle_tp.state.entries import Entry

Box: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and a shape


def blocks_of(entry: Entry) -> list[Block]:
    """Those that are not empty. Their `offset` is in the whole shard."""
    blocks = [block for block in entry.placement.blocks if all(block.shape)]
    if entry.flat_offset is None:
        return blocks
    return [
        Block(common[1], moved(common[0], block.offset, block.dense_offset), common[0])
        for box in _boxes(entry.placement.shape, *flat_span(entry))
        for block in blocks
        if (common := overlap(box, (block.offset, block.shape)))
    ]


def to_shard(entry: Entry) -> np.ndarray:
    """The entry's values on the host, in the shard's shape. Only its blocks are set."""
    values = entry.tensor.numpy()
    if entry.flat_offset is None:
        return values
    (start, stop), shard = flat_span(entry), np.empty(entry.placement.shape, values.dtype)
    shard.reshape(-1)[start:stop] = values[: stop - start]
    return shard


def from_shard(entry: Entry, shard: np.ndarray) -> np.ndarray:
    """The reverse of `to_shard`."""
    if entry.flat_offset is None:
        return shard
    values = shard.reshape(-1)[slice(*flat_span(entry))]
    return np.pad(values, (0, entry.tensor.shape[0] - values.size))


def overlap(first: Box, second: Box) -> Box | None:
    low = tuple(map(max, first[0], second[0]))
    ends = zip(low, *first, *second, strict=True)
    shape = tuple(min(a + m, b + n) - start for start, a, m, b, n in ends)
    return (low, shape) if all(size > 0 for size in shape) else None


def moved(point: Sequence[int], origin: Sequence[int], to: Sequence[int]) -> tuple[int, ...]:
    return tuple(p - a + b for p, a, b in zip(point, origin, to, strict=True))


def region(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


def flat_span(entry: Entry) -> tuple[int, int]:
    """The slice's start and stop in the flattened shard, without the padding."""
    size, start = math.prod(entry.placement.shape), entry.flat_offset or 0
    return min(start, size), min(start + entry.tensor.shape[0], size)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Entries `start` to `stop` in row-major order: a row's end, whole rows, a row's beginning."""
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        if not shape:
            yield (), ()
            return
        if not inside and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
            continue
        end = min(stop - index * row, row)
        for offset, sizes in _boxes(shape[1:], inside, end):
            yield (index, *offset), (1, *sizes)
        start = index * row + end
