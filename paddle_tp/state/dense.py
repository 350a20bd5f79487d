"""A model's state as one plain dense state dict, which loads on any layout."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed.fleet.meta_parallel import PipelineLayer
from paddle.nn.initializer import Constant

from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.groups import check_group, world_group
from paddle_tp.comm.placement import Placement
from paddle_tp.nn.sharded import layer_group, placements_of


@dataclass(frozen=True)
class Entry:
    tensor: Tensor
    placement: Placement


def dense_state_dict(model: paddle.nn.Layer) -> dict[str, Tensor]:
    """The state dict of the dense model, on every rank, in host memory. All ranks must call it."""
    own = {
        name: entry.placement.join(entry.tensor.detach()).cpu().clone()
        for name, entry in local_entries(model).items()
    }
    if (stages := _stages(model)) is None:
        return own
    listing = {name: (list(x.shape), dtype_name(x)) for name, x in own.items()}
    state: dict[str, Tensor] = {}
    for stage, listed in enumerate(share_objects(listing, stages)):
        for name, (shape, dtype) in listed.items():
            if name not in state:
                x = paddle.to_tensor(own[name], place=paddle.get_device()) if name in own else None
                state[name] = transport.broadcast(x, stages, stage, shape, dtype).cpu()
    return state


def load_dense_state_dict(model: paddle.nn.Layer, state: Mapping[str, Any]) -> None:
    """Give each rank its blocks of a dense state dict. All ranks must call it.

    A missing or unexpected name, or a wrong shape, raises on every rank before anything changes.
    """
    entries = local_entries(model)
    known = all_names(model, entries)
    with Agreement(world_group()):
        check_shapes(entries, known, {name: list(x.shape) for name, x in state.items()})
    for name, entry in entries.items():
        value = state[name]
        dense = paddle.to_tensor(value) if isinstance(value, np.ndarray) else value.detach()
        entry.tensor.set_value(cast(entry.placement.take(dense), dtype_name(entry.tensor)))


def to_dense(model: paddle.nn.Layer) -> paddle.nn.Layer:
    """A copy of a tensor- or sequence-parallel model that runs alone, as for export to one device.

    All ranks must call it, and each gets the whole model. The model's own code must take sizes
    such as its number of heads from its tensors, not from the degree.
    """
    replacements: dict[int, Any] = {}
    layers = model.sublayers(include_self=True)
    ours = {id(getattr(layer, name)) for layer in layers for name in placements_of(layer)}
    foreign = [p for p in model.parameters() if p.is_distributed and id(p) not in ours]
    on_grid = any(isinstance(getattr(layer, "layout", None), Layout) for layer in layers)
    if foreign or on_grid or _stages(model) is not None:
        raise ValueError(
            "to_dense copies only models whose shards are in paddle_tp's 1D layers, on one stage. "
            "For others, load dense_state_dict's result into a model built in one process."
        )
    for layer in layers:
        for value in vars(layer).values():
            if isinstance(value, Group):
                replacements[id(value)] = None
        for name, placement in placements_of(layer).items():
            replacements[id(placement)] = Placement(placement.dense_shape, ())
            if id(shard := getattr(layer, name)) not in replacements:
                dense = placement.join(shard.detach())
                whole = paddle.create_parameter(dense.shape, dense.dtype, attr=Constant())
                whole.set_value(dense)
                whole.trainable = shard.trainable
                replacements[id(shard)] = whole
    return copy.deepcopy(model, replacements)


def local_entries(model: paddle.nn.Layer) -> dict[str, Entry]:
    """This rank's parameters and buffers, under the names that they have on every layout."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}.")
    parts = model.named_parts() if hasattr(model, "named_parts") else {"": model}
    if isinstance(model, PipelineLayer) and "" in parts and model.get_num_virtual_stages() > 1:
        raise ValueError(
            "An interleaved PipelineLayer names its parameters by layout. Build it as a "
            "paddle_tp.pipeline.PipelineLM, whose names do not change."
        )
    placements = {
        id(getattr(layer, name)): placement
        for layer in model.sublayers(include_self=True)
        for name, placement in placements_of(layer).items()
    }
    return {
        f"{prefix}{name}": Entry(x, placements.get(id(x)) or _foreign(f"{prefix}{name}", x))
        for prefix, part in parts.items()
        for name, x in part.state_dict().items()
    }


def all_names(model: paddle.nn.Layer, entries: Mapping[str, Entry]) -> set[str]:
    """Those of every pipeline stage."""
    return {name for names in share_objects(list(entries), _stages(model)) for name in names}


def check_shapes(
    entries: Mapping[str, Entry], known: set[str], stored: Mapping[str, list[int]]
) -> None:
    if missing := sorted(known - set(stored)):
        raise ValueError(f"The stored state lacks {len(missing)} tensors, such as {missing[:3]}.")
    if extra := sorted(set(stored) - known):
        raise ValueError(f"The model has no place for {len(extra)} tensors, such as {extra[:3]}.")
    for name, entry in entries.items():
        if stored[name] != list(entry.placement.dense_shape):
            raise ValueError(
                f"{name} is stored with shape {stored[name]}, but the dense model's is "
                f"{list(entry.placement.dense_shape)}."
            )


def _foreign(name: str, x: Tensor) -> Placement:
    """A tensor of some other layer: whole, or split evenly as fleet's own layers mark theirs."""
    shape, group = list(x.shape), layer_group(None)
    if group is None or not getattr(x, "is_distributed", False):
        return Placement(tuple(shape), ())
    if (axis := getattr(x, "split_axis", None)) is None:
        raise ValueError(f"{name} is_distributed, but has no split_axis to say how.")
    shape[axis] *= group.nranks
    return Placement.even(shape, [(axis % len(shape), group)])


def _stages(model: paddle.nn.Layer) -> Group | None:
    piped = any(isinstance(layer, PipelineLayer) for layer in model.sublayers(include_self=True))
    return check_group(hybrid_group().get_pipe_parallel_group()) if piped else None
