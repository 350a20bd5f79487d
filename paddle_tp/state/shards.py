"""Which rank writes which block into which file, and how any layout reads them back.

The files are those of Paddle's distributed checkpoint. `dist.save_state_dict` and
`dist.load_state_dict` are not used, because they run collectives between their file operations: a
rank whose disk fails would leave the others waiting. They also take only one block of a tensor from
a rank, and the loader brings whole files onto the GPU. Nothing here communicates.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from paddle import Tensor

from paddle_tp._paddle.checkpoints import (
    StoredArray,
    StoredBlock,
    locate_arrays,
    read_metadata,
    write_arrays,
)
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import host_view
from paddle_tp.comm.placement import Block
from paddle_tp.state.entries import Entry, host_empty, host_values
from paddle_tp.state.folder import StorageError, naming, seal, verify

METADATA = "0.metadata"
FILE_BYTES = 1 << 30  # a rank checks all of a file that it needs; only a larger block exceeds this
PIECE_BYTES = 16 << 20  # a block is written and read in so many at a time, or else row by row
Box: TypeAlias = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and a shape


@dataclass
class ShardFile:
    writer: int
    blocks: list[StoredBlock] = field(default_factory=list)
    size: int = 0


def listing(entries: Mapping[str, Entry]) -> dict[str, Any]:
    """What other ranks need to know of this one's tensors."""
    return {
        name: {
            "dense": [entry.placement.dense_shape, dtype_name(entry.tensor)],
            "item_size": entry.tensor.element_size(),
            "blocks": [[b.dense_offset, b.shape] for b in blocks_of(entry)],
            "slice": None
            if entry.flat_offset is None
            else [repr(entry.placement.ranges), *_flat_span(entry)],
        }
        for name, entry in entries.items()
    }


def dense_tensors(listings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each name's dense shape and dtype, from all ranks' listings."""
    tensors: dict[str, Any] = {}
    for rank, listed in enumerate(listings):
        for name, tensor in listed.items():
            if tensors.setdefault(name, tensor["dense"]) != tensor["dense"]:
                raise ValueError(
                    f"The ranks hold different models: {name} is {tensor['dense']} on rank {rank}, "
                    f"but {tensors[name]} on an earlier one."
                )
    return tensors


def plan_files(listings: Sequence[Mapping[str, Any]]) -> dict[str, ShardFile]:
    """Put each distinct block into one file, which the least busy of its holders writes.

    The blocks of a file have the same holders, so on the same layout a rank reads only what it
    needs. Paddle's format allows one block of a tensor in a file.
    """
    holders: dict[tuple[StoredBlock, int, int], list[int]] = defaultdict(list)
    slices = _disjoint_slices(listings)
    for rank, listed in enumerate(listings):
        for name, tensor in listed.items():
            if tensor["slice"] and (name, *tensor["slice"]) not in slices:
                continue
            for nth, (offset, shape) in enumerate(tensor["blocks"]):
                size = math.prod(shape) * tensor["item_size"]
                holders[StoredBlock(name, tuple(offset), tuple(shape)), nth, size].append(rank)
    files: dict[str, ShardFile] = {}
    filling: dict[tuple[int, ...], ShardFile] = {}
    busy: Counter[int] = Counter()
    for (block, nth, size), ranks in holders.items():
        file = filling.get((nth, *ranks))
        if file is None or file.size + size > FILE_BYTES:
            file = ShardFile(min(ranks, key=busy.__getitem__))
            files[f"{len(files)}_0.distcp"] = filling[(nth, *ranks)] = file
        file.blocks.append(block)
        file.size += size
        busy[file.writer] += size
    return files


def check_whole(files: Mapping[str, ShardFile], tensors: Mapping[str, Any]) -> None:
    """A checkpoint that would not load must not replace one that does."""
    stored: Counter[str] = Counter()
    for block in (block for file in files.values() for block in file.blocks):
        stored[block.name] += math.prod(block.shape)
    for name, (shape, _) in tensors.items():
        if stored[name] != math.prod(shape):
            raise ValueError(
                f"The ranks' parts of {name} have {stored[name]} entries, which do not make up its "
                f"dense shape, {shape}. All replicas must divide it in the same way."
            )


def _disjoint_slices(listings: Sequence[Mapping[str, Any]]) -> set[tuple[str, str, int, int]]:
    """Slices that cover each flattened shard once, as (name, shard, start, stop).

    With `split_param`, where a parameter is cut depends on the rank's other parameters. So the
    copies on two pipeline stages, or beside uneven shards, are cut in different places.
    """
    stops: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for listed in listings:
        for name, tensor in listed.items():
            if tensor["slice"] and tensor["blocks"]:
                shard, start, stop = tensor["slice"]
                stops[name, shard].setdefault(start, stop)
    chosen = set()
    for (name, shard), stop_of in stops.items():
        start = 0
        while start in stop_of:
            chosen.add((name, shard, start, stop_of[start]))
            start = stop_of[start]
    return chosen


def write_file(
    path: Path, blocks: Sequence[StoredBlock], entries: Mapping[str, Entry]
) -> tuple[int, str]:
    """Returns the file's size and checksum."""
    with naming("write", path):
        arrays = {b.name: functools.partial(_values_of, entries[b.name], b) for b in blocks}
        write_arrays(path, arrays, PIECE_BYTES)
        return seal(path)


def _values_of(entry: Entry, block: StoredBlock) -> np.ndarray:
    (own,) = (b for b in blocks_of(entry) if b.dense_offset == block.offset)
    shard = host_values(entry.tensor)
    if entry.flat_offset is not None:  # the rest of this array is never touched, and costs nothing
        (start, stop), flat = _flat_span(entry), shard
        shard = np.empty(entry.placement.shape, flat.dtype)
        shard.reshape(-1)[start:stop] = flat[: stop - start]
    return shard[_region(own.offset, block.shape)]


class Reader:
    """Finds and verifies the stored parts of some entries, and then reads one entry at a time."""

    def __init__(
        self, subfolder: Path, index: Mapping[str, Any], wanted: Mapping[str, Entry]
    ) -> None:
        """`wanted` goes by the stored names."""
        self._wanted, self._tensors = wanted, index["tensors"]
        # A box of a stored array, and its offset in the shard.
        self._parts: dict[str, list[tuple[Path, StoredArray, Box, tuple[int, ...]]]] = {
            name: [] for name in wanted
        }
        self.verified = {METADATA}
        verify(metadata := subfolder / METADATA, index)
        with naming("read", metadata):
            files = read_metadata(metadata)
        if strangers := sorted(set(files) - set(index["files"]), key=str):
            raise StorageError(f"{metadata} is damaged: it names the files {strangers[:3]}.")
        blocks = {name: blocks_of(entry) for name, entry in wanted.items()}
        for file, held in files.items():
            with naming("read", metadata):
                overlaps = [
                    (stored, own, common)
                    for stored in held
                    for own in blocks.get(stored.name, ())
                    if (common := _overlap(stored[1:], (own.dense_offset, own.shape)))
                ]
            if overlaps:
                self._locate(subfolder / file, index, overlaps)
        for name, parts in self._parts.items():
            found = sum(math.prod(shape) for _, _, (_, shape), _ in parts)
            if found != sum(math.prod(block.shape) for block in blocks[name]):
                raise StorageError(f"{metadata} is damaged: its blocks do not make up {name}.")

    def read(self, name: str) -> Tensor:
        """The entry's values, on the host, in their stored dtype."""
        entry = self._wanted[name]
        flat = entry.flat_offset is not None
        shape = entry.tensor.shape if flat else entry.placement.shape
        values = host_view(result := host_empty(shape, self._tensors[name][1]))
        shard = np.empty(entry.placement.shape, values.dtype) if flat else values
        for path, array, (start, sizes), offset in self._parts[name]:
            with naming("read", path):
                _read_box(path, array, start, shard[_region(offset, sizes)])
        if flat:
            first, stop = _flat_span(entry)
            values[: stop - first], values[stop - first :] = shard.reshape(-1)[first:stop], 0
        return result

    def _locate(
        self, path: Path, index: Mapping[str, Any], overlaps: list[tuple[StoredBlock, Block, Box]]
    ) -> None:
        verify(path, index)
        self.verified.add(path.name)
        with naming("read", path):
            arrays = locate_arrays(path)
            for (name, offset, shape), own, (start, sizes) in overlaps:
                size = math.prod(shape) * host_empty([1], self._tensors[name][1]).element_size()
                if (arrays[name].shape, arrays[name].size) != (shape, size):
                    raise StorageError(f"{path} and {METADATA} disagree on the size of {name}.")
                box = _moved(start, offset, [0] * len(start)), sizes
                target = _moved(start, own.dense_offset, own.offset)
                self._parts[name].append((path, arrays[name], box, target))


def _read_box(path: Path, array: StoredArray, start: Sequence[int], target: np.ndarray) -> None:
    """Fill `target` from the box of its shape that begins at `start`."""
    shape, start, target = array.shape or (1,), start or (0,), np.atleast_1d(target)
    if array.fortran_order:
        shape, start, target = shape[::-1], start[::-1], target.T
    row_bytes, inside = array.size // shape[0], _region(start[1:], target.shape[1:])
    piece = np.empty((min(max(1, PIECE_BYTES // row_bytes), len(target)), *shape[1:]), target.dtype)
    with path.open("rb") as file:
        file.seek(array.start + start[0] * row_bytes)
        for top in range(0, len(target), len(piece)):
            rows = piece[: len(target) - top]
            if file.readinto(rows.reshape(-1).view(np.uint8).data) != rows.nbytes:
                raise StorageError(f"{path} is damaged: it ends too early.")
            target[top : top + len(rows)] = rows[(slice(None), *inside)]


def blocks_of(entry: Entry) -> list[Block]:
    """The boxes of the dense tensor that it holds, less empty ones. `offset` is in the shard."""
    blocks = [block for block in entry.placement.blocks if all(block.shape)]
    if entry.flat_offset is None:
        return blocks
    return [
        Block(common[1], _moved(common[0], block.offset, block.dense_offset), common[0])
        for box in _boxes(entry.placement.shape, *_flat_span(entry))
        for block in blocks
        if (common := _overlap(box, (block.offset, block.shape)))
    ]


def _overlap(first: Box, second: Box) -> Box | None:
    low = tuple(map(max, first[0], second[0]))
    ends = zip(low, *first, *second, strict=True)
    shape = tuple(min(a + m, b + n) - start for start, a, m, b, n in ends)
    return (low, shape) if all(size > 0 for size in shape) else None


def _moved(point: Sequence[int], origin: Sequence[int], to: Sequence[int]) -> tuple[int, ...]:
    return tuple(p - a + b for p, a, b in zip(point, origin, to, strict=True))


def _region(offset: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    """An index that gives a view, of a scalar too."""
    return *(slice(at, at + size) for at, size in zip(offset, shape, strict=True)), ...


def _flat_span(entry: Entry) -> tuple[int, int]:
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
