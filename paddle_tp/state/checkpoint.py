"""Checkpoints that no rank has to hold whole, through Paddle's distributed checkpoint.

A checkpoint is a folder. `checkpoint.json` in it names the subfolder that holds Paddle's files.
A save fills a new subfolder and then replaces that file, so a save that dies leaves the last one.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.optimizer.lr import LRScheduler

from paddle_tp._paddle.groups import hybrid_group
from paddle_tp._paddle.modes import device_type, dtype_name
from paddle_tp._paddle.optimizers import optimizer_slots, unwrap_optimizer
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import world_group
from paddle_tp.comm.placement import Placement
from paddle_tp.state.dense import Entry, all_names, check_shapes, local_entries

FORMAT = 1
INDEX = "checkpoint.json"
_SUBFOLDER = re.compile(r"state-[0-9a-f]{32}")
_OPTIMIZER = "optimizer/"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: paddle.nn.Layer,
    optimizer: Any = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write each rank's shards into `folder`, which all ranks must share. All must call it.

    `extra` is anything that JSON can hold, such as the step. `load_checkpoint` returns it.
    """
    folder, world, first = Path(folder), world_group(), dist.get_rank() == 0
    with Agreement(world):
        _require_sharded_weight()
        entries = _entries(model, optimizer)
        index = {"format": FORMAT, "extra": dict(extra or {}), "scheduler": None}
        if (scheduler := _scheduler(optimizer)) is not None:
            index["scheduler"] = scheduler.state_dict()
        json.dumps(index)
    own = {name: [e.placement.dense_shape, dtype_name(e.tensor)] for name, e in entries.items()}
    shared = share_objects([f"state-{uuid.uuid4().hex}", own], world)
    state = folder / shared[0][0]
    index["tensors"] = {name: kind for _, listed in shared for name, kind in listed.items()}
    with Agreement(world):
        state.mkdir(parents=True, exist_ok=True)
    with Agreement(world):
        dist.save_state_dict(
            _sharded({name: e.tensor for name, e in entries.items()}, entries), str(state)
        )
        for path in state.glob(f"{dist.get_rank()}_*"):
            _sync(path)
    with Agreement(world):
        if first:
            _commit(folder, state, index)


def load_checkpoint(
    folder: str | os.PathLike[str], model: paddle.nn.Layer, optimizer: Any = None
) -> dict[str, Any]:
    """Load what `save_checkpoint` wrote on any layout, and return its `extra`. All ranks call it.

    A checkpoint that is incomplete or does not fit raises before anything changes.
    """
    folder, world = Path(folder), world_group()
    with Agreement(world):
        _require_sharded_weight()
        index, entries = read_index(folder), _entries(model, optimizer)
    known = all_names(model, entries)
    stored = {
        name: kind
        for name, kind in index["tensors"].items()
        if name in known or not name.startswith(_OPTIMIZER)
    }
    scheduler = _scheduler(optimizer)
    with Agreement(world):
        check_shapes(entries, known, {name: shape for name, (shape, _) in stored.items()})
        if scheduler is not None and index["scheduler"] is None:
            raise ValueError(f"The optimizer has a learning-rate schedule, and {folder} has none.")
    values = {name: paddle.zeros(e.placement.shape, stored[name][1]) for name, e in entries.items()}
    with _staying_on_the_cpu():
        dist.load_state_dict(_sharded(values, entries), str(folder / index["folder"]))
    for name, entry in entries.items():
        entry.tensor.set_value(cast(values.pop(name), dtype_name(entry.tensor)))
    if scheduler is not None:
        scheduler.set_state_dict(index["scheduler"])
    return index["extra"]


def read_index(folder: Path) -> dict[str, Any]:
    try:
        index = json.loads((folder / INDEX).read_text("utf-8"))
        version = index["format"]
    except OSError as error:
        raise ValueError(f"{folder} holds no checkpoint: {error.strerror}: {INDEX}.") from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{folder / INDEX} is damaged, or is not paddle_tp's.") from None
    if version != FORMAT:
        raise ValueError(f"{folder} has format {version}, not {FORMAT}. Upgrade paddle_tp.")
    for name, size in index["files"].items():
        path = folder / index["folder"] / name
        if not path.is_file() or path.stat().st_size != size:
            raise ValueError(f"The checkpoint is incomplete: {path} should have {size} bytes.")
    return index


def _entries(model: paddle.nn.Layer, optimizer: Any) -> dict[str, Entry]:
    entries = local_entries(model)
    if optimizer is None:
        return entries
    if (hybrid := hybrid_group()) and hybrid.get_sharding_parallel_world_size() > 1:
        raise ValueError("The state of an optimizer under fleet's sharding cannot be resharded.")
    plain, parameters, _ = unwrap_optimizer(optimizer)
    slots = optimizer_slots(plain, [p for p in parameters if not p.stop_gradient])
    for name, entry in list(entries.items()):
        for kind, x in slots.pop(entry.tensor.name, {}).items():
            # Adam's powers of beta are single numbers, even for a shard of one entry.
            like_parameter = list(x.shape) == entry.placement.shape and "pow" not in kind
            placement = entry.placement if like_parameter else Placement(tuple(x.shape), ())
            entries[f"{_OPTIMIZER}{name}/{kind}"] = Entry(x, placement)
    if slots:
        raise ValueError(f"The optimizer trains parameters outside the model: {list(slots)[:3]}.")
    return entries


def _scheduler(optimizer: Any) -> LRScheduler | None:
    rate = None if optimizer is None else unwrap_optimizer(optimizer)[2]
    return rate if isinstance(rate, LRScheduler) else None


def _sharded(tensors: Mapping[str, Tensor], entries: Mapping[str, Entry]) -> dict[str, Any]:
    return {
        name: dist.ShardedWeight(
            name,
            tensors[name],
            tuple(entry.placement.shape),
            entry.placement.dense_shape,
            tuple(start for start, _ in entry.placement.spans),
        )
        for name, entry in entries.items()
    }


def _commit(folder: Path, state: Path, index: dict[str, Any]) -> None:
    files = {path.name: path.stat().st_size for path in sorted(state.iterdir())}
    draft = state / INDEX
    draft.write_text(json.dumps(index | {"folder": state.name, "files": files}), "utf-8")
    for path in (*state.glob("*.metadata"), draft, state):
        _sync(path)
    draft.replace(folder / INDEX)
    _sync(folder)
    for old in folder.iterdir():
        if old != state and _SUBFOLDER.fullmatch(old.name):
            shutil.rmtree(old, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_sharded_weight() -> None:
    if not hasattr(dist, "ShardedWeight"):
        raise RuntimeError(
            f"Paddle {paddle.__version__} cannot write or read sharded checkpoints. Upgrade it, "
            "or use dense_state_dict and load_dense_state_dict."
        )


@contextmanager
def _staying_on_the_cpu() -> Iterator[None]:
    """Paddle's loader moves every tensor that it reshards to a GPU, even where there is none."""
    if device_type() != "cpu":
        yield
        return
    before = Tensor.cuda
    Tensor.cuda = lambda self, *args, **kwargs: self
    try:
        yield
    finally:
        Tensor.cuda = before
