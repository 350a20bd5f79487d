"""The metadata of Paddle's distributed checkpoints, generator states, and fleet's wrappers."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

WRAPPER_PREFIX = "_layers."  # what most of fleet's wrappers put before a model's names


class StoredBlock(NamedTuple):
    """A box of the dense tensor `name`."""

    name: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]


def require_distributed_checkpoints() -> None:
    if not hasattr(paddle.distributed, "ShardedWeight"):
        raise RuntimeError(
            f"Paddle {paddle.__version__} cannot write or read sharded checkpoints. Upgrade it, "
            "or use dense_state_dict and load_dense_state_dict."
        )


def write_metadata(
    path: Path, files: Mapping[str, Sequence[StoredBlock]], tensors: Mapping[str, Any]
) -> None:
    """As `dist.save_state_dict` does. `tensors` holds each name's dense shape and dtype."""
    from paddle.distributed.flex_checkpoint.dcp import metadata

    def record(kind: Any, **values: Any) -> Any:
        known = {field.name for field in dataclasses.fields(kind)}  # they vary with the release
        return kind(**{name: value for name, value in values.items() if name in known})

    whole = metadata.Metadata({}, {}, {name: (name,) for name in tensors})
    for file, blocks in files.items():
        for name, offset, shape in blocks:
            (dense_shape, dtype), box = (
                tensors[name],
                {"global_offset": offset, "local_shape": shape},
            )
            whole.storage_metadata[record(metadata.LocalTensorIndex, tensor_key=name, **box)] = file
            whole.state_dict_metadata.setdefault(name, []).append(
                record(
                    metadata.LocalTensorMetadata,
                    dtype=dtype,
                    global_shape=tuple(dense_shape),
                    **box,
                )
            )
    paddle.save(whole, str(path))


def read_metadata(path: Path) -> dict[str, list[StoredBlock]]:
    """By file name, the blocks that the file holds. Of those with one offset, only the largest.

    Format 1 has several where a shard is empty, or a slot was wrongly stored as a whole tensor.
    """
    whole = paddle.load(str(path))
    shapes = {
        (name, tuple(part.global_offset)): tuple(part.local_shape)
        for name, parts in whole.state_dict_metadata.items()
        for part in sorted(parts, key=lambda part: math.prod(part.local_shape))
    }
    files: dict[str, list[StoredBlock]] = {}
    for index, file in whole.storage_metadata.items():
        key = index.tensor_key, tuple(index.global_offset)
        if getattr(index, "local_shape", None) in (None, shapes[key]):
            files.setdefault(file, []).append(StoredBlock(*key, shapes[key]))
    return files


def generator_numbers(state: Any) -> list[Any]:
    """A generator's seed, offset and engine as JSON can hold them, without its device's number."""
    # Paddle gives the engine's text as a list of character codes.
    return [bytes(x).decode() if isinstance(x, list) else x for x in state.__getstate__()[1:]]


def generator_state(numbers: Sequence[Any], like: Any) -> Any:
    """The reverse of `generator_numbers`, for the device of the state `like`."""
    kind: Any = type(like)
    state = kind.__new__(kind)
    fields = [list(x.encode()) if isinstance(x, str) else x for x in numbers]
    state.__setstate__((like.__getstate__()[0], *fields))
    return state


def unwrap_model(model: paddle.nn.Layer) -> paddle.nn.Layer:
    """The model inside `fleet.distributed_model`, `DataParallel` and `MixPrecisionLayer`."""
    while isinstance(model, MetaParallelBase | paddle.DataParallel | MixPrecisionLayer):
        model = model._layers
    return model
