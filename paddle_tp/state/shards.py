"""Which rank writes which block into which file, and how any layout reads them back.

The files are those of Paddle's distributed checkpoint. `dist.save_state_dict` and
`dist.load_state_dict` are not used, because they run collectives between their file operations: a
rank whose disk fails would leave the others waiting. They also take only one block of a tensor from
a rank, and the loader brings whole files onto the GPU. Nothing here communicates.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_tp._paddle.checkpoints import StoredBlock, read_metadata
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.state.blocks import (
    blocks_of,
    flat_span,
    from_shard,
    moved,
    overlap,
    region,
    to_shard,
)
from paddle_tp.state.entries import Entry, host_copy
from paddle_tp.state.folder import StorageError, naming, seal, verify

METADATA = "0.metadata"
FILE_BYTES = 1 << 30  # a file passes through host memory whole; only a larger block exceeds this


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
            else [repr(entry.placement.ranges), *flat_span(entry)],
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
        values = {}
        for name, offset, shape in blocks:
            (own,) = (b for b in blocks_of(entries[name]) if b.dense_offset == offset)
            values[name] = host_copy(np.array(to_shard(entries[name])[region(own.offset, shape)]))
        paddle.save(values, str(path))
        return seal(path)


def read_shards(
    subfolder: Path, index: Mapping[str, Any], wanted: Mapping[str, Entry]
) -> tuple[dict[str, np.ndarray], set[str]]:
    """The values of each wanted entry, by stored name, and the files that were verified."""
    metadata = subfolder / METADATA
    verify(metadata, index)
    blocks = {name: blocks_of(entry) for name, entry in wanted.items()}
    with naming("read", metadata):
        copies = {
            file: [
                (stored, own, *common)
                for stored in held
                for own in blocks.get(stored.name, ())
                if (common := overlap((stored.offset, stored.shape), (own.dense_offset, own.shape)))
            ]
            for file, held in read_metadata(metadata).items()
        }
        if strangers := sorted(set(copies) - set(index["files"])):
            raise StorageError(f"{metadata} is damaged: it names the files {strangers[:3]}.")
    shards: dict[str, np.ndarray] = {}
    filled: Counter[str] = Counter()
    needed = [file for file in copies if copies[file]]
    for file in needed:
        verify(path := subfolder / file, index)
        with naming("read", path):
            values = paddle.load(str(path), return_numpy=True)
            for (name, offset, shape), own, start, sizes in copies[file]:
                if values[name].shape != shape:
                    raise StorageError(f"{path} and {metadata} disagree on the shape of {name}.")
                if name not in shards:
                    shards[name] = np.empty(wanted[name].placement.shape, values[name].dtype)
                source = region(moved(start, offset, [0] * len(start)), sizes)
                target = region(moved(start, own.dense_offset, own.offset), sizes)
                shards[name][target] = values[name][source]
                filled[name] += math.prod(sizes)
    for name in wanted:
        if filled[name] != sum(math.prod(block.shape) for block in blocks[name]):
            raise StorageError(f"{metadata} is damaged: its blocks do not make up {name}.")
    return {name: from_shard(wanted[name], x) for name, x in shards.items()}, {METADATA, *needed}
