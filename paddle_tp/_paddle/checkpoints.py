"""The files of Paddle's distributed checkpoints.

Those files are pickles. `paddle.save` and `paddle.load` hold a whole file in memory, and loading
one runs whatever it names. Here the arrays' bytes are streamed, and nothing is imported or called.
"""

import dataclasses
import math
import os
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

import numpy as np

from paddle_tp._paddle.names import lookup

WRAPPER_PREFIX = "_layers."  # what most of fleet's wrappers put before a model's names

_NAME_TABLE = "StructuredToParameterName@@"
_RECORDS = {"Metadata", "LocalTensorIndex", "LocalTensorMetadata"}
_ARRAY_PARTS = {"_reconstruct", "ndarray", "dtype"}


class StoredBlock(NamedTuple):
    """A box of the dense tensor `name`."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]


class StoredArray(NamedTuple):
    """Where an array's bytes lie in a file."""

    shape: tuple[int, ...]
    fortran_order: bool
    start: int
    size: int


def write_arrays(
    path: Path, arrays: Mapping[str, Callable[[], np.ndarray]], piece_bytes: int
) -> None:
    """As `paddle.save` writes a state dict. Each array is made in its turn, and may be a view."""
    with path.open("wb") as file:
        state = {name: _LazyArray(make) for name, make in arrays.items()}
        _ArrayWriter(file, piece_bytes).dump(state | {_NAME_TABLE: {name: name for name in arrays}})


def locate_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a saved state dict, which are not read."""
    with path.open("rb") as file:
        found = _ArrayLocator(file).load()
    states = {name: array.state for name, array in found.items() if name != _NAME_TABLE}
    return {name: StoredArray(shape, f, *span) for name, (_, shape, _, f, span) in states.items()}


def write_metadata(
    path: Path, files: Mapping[str, Sequence[StoredBlock]], tensors: Mapping[str, Any]
) -> None:
    """As `dist.save_state_dict` does. `tensors` holds each name's dense shape and dtype."""
    metadata = lookup("paddle.distributed.flex_checkpoint.dcp.metadata:", "saving a checkpoint")

    def record(kind: Any, **values: Any) -> Any:
        known = {field.name for field in dataclasses.fields(kind)}  # they vary with the release
        return kind(**{name: value for name, value in values.items() if name in known})

    whole = metadata.Metadata({}, {}, {name: (name,) for name in tensors})
    for file, blocks in files.items():
        for name, offset, shape in blocks:
            dense_shape, dtype = tensors[name]
            box = {"global_offset": offset, "local_shape": shape}
            whole.storage_metadata[record(metadata.LocalTensorIndex, tensor_key=name, **box)] = file
            box |= {"dtype": dtype, "global_shape": tuple(dense_shape)}
            part = record(metadata.LocalTensorMetadata, **box)
            whole.state_dict_metadata.setdefault(name, []).append(part)
    path.write_bytes(pickle.dumps(whole, 4))


def read_metadata(path: Path) -> dict[str, list[StoredBlock]]:
    """By file name, the blocks that the file holds. Of those with one offset, only the largest.

    Format 1 has several where a shard is empty, or a slot was wrongly stored as a whole tensor.
    """
    with path.open("rb") as file:
        whole = _MetadataReader(file).load().state
    shapes = {
        (name, tuple(part.state["global_offset"])): tuple(part.state["local_shape"])
        for name, parts in whole["state_dict_metadata"].items()
        for part in sorted(parts, key=lambda part: math.prod(part.state["local_shape"]))
    }
    files: dict[str, list[StoredBlock]] = {}
    for index, name in whole["storage_metadata"].items():
        key = index.state["tensor_key"], tuple(index.state["global_offset"])
        if index.state.get("local_shape") in (None, shapes[key]):
            files.setdefault(name, []).append(StoredBlock(*key, shapes[key]))
    return files


class _Inert:
    """Takes the place of every class and function that a checkpoint may name."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _inert(_: Any, module: str, name: str) -> type:
    if name not in {"numpy": _ARRAY_PARTS, "paddle": _RECORDS}.get(module.partition(".")[0], ()):
        raise ValueError(f"It names {module}.{name}, which is no part of a checkpoint.")
    return _Inert


class _MetadataReader(pickle.Unpickler):
    find_class = _inert


def _skipping(length_bytes: int) -> Callable[[Any], None]:
    def skip(reader: Any) -> None:
        size = int.from_bytes(reader.read(length_bytes), "little")
        reader.append((reader.file.seek(size, os.SEEK_CUR) - size, size))

    return skip


class _ArrayLocator(pickle._Unpickler):
    """Gives each run of bytes as its start and size. Frames only tell how much to buffer."""

    find_class = _inert
    dispatch: ClassVar = pickle._Unpickler.dispatch | {
        pickle.FRAME[0]: lambda reader: reader.read(8),
        pickle.SHORT_BINBYTES[0]: _skipping(1),
        pickle.BINBYTES[0]: _skipping(4),
        pickle.BINBYTES8[0]: _skipping(8),
    }

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.file = file


@dataclasses.dataclass
class _LazyArray:
    make: Callable[[], np.ndarray]


class _ArrayWriter(pickle._Pickler):
    """Protocol 3 has no frames to buffer. Any unpickler also takes a later one's long bytes."""

    def __init__(self, file: BinaryIO, piece_bytes: int) -> None:
        super().__init__(file, 3)
        self.file, self.piece_bytes = file, piece_bytes

    def save(self, value: Any, *args: Any) -> None:
        stock: Any = super()
        if isinstance(value, _LazyArray):
            array = value.make()
            reduced: Any = np.empty(0).__reduce__()
            rebuild, arguments, (version, *_) = reduced
            stock.save_reduce(rebuild, arguments)
            self.file.write(pickle.MARK)  # by hand, since the memo would keep a tuple alive
            for part in (version, array.shape, array.dtype, False):
                stock.save(part)
            self.file.write(pickle.BINBYTES8 + array.nbytes.to_bytes(8, "little"))
            self.file.writelines(_pieces(np.atleast_1d(array), self.piece_bytes))
            self.file.write(pickle.TUPLE + pickle.BUILD)
        else:
            stock.save(value, *args)


def _pieces(array: np.ndarray, size: int) -> Iterable[Any]:
    rows = max(1, size * len(array) // array.nbytes)
    return (
        np.ascontiguousarray(array[top : top + rows]).data for top in range(0, len(array), rows)
    )
