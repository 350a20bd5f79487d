"""A model's state as one plain dense state dict, which loads on any layout."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.initializer import Constant

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.groups import world_group
from paddle_tp.comm.placement import Placement, place, placement_of
from paddle_tp.nn.sharded import placements_of
from paddle_tp.state.entries import (
    Names,
    assign,
    host_copy,
    local_entries,
    match,
    stages_of,
)


def dense_state_dict(model: paddle.nn.Layer) -> dict[str, Tensor]:
    """The state dict of the dense model, on every rank, in host memory.

    All ranks that hold a part of the model must call it. It costs one all-gather for each sharded
    tensor, and a device holds one dense tensor at a time.

    Args:
        model: any Layer, also inside fleet's wrappers.
    """
    own = {
        name: host_copy(entry.placement.join(entry.tensor.detach()))
        for name, entry in local_entries(model).items()
    }
    if (stages := stages_of(model)) is None:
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

    Args:
        model: any Layer, also inside fleet's wrappers.
        state: Tensors or NumPy arrays by name, which are cast to the model's dtypes. A tied weight
            may be stored under just one of its names.

    Raises:
        ValueError: on every rank, with nothing changed, for a missing or unexpected name, a wrong
            shape, or a tied weight that is stored twice with different values.
    """
    world = world_group()
    with Agreement(world, "load_dense_state_dict"):
        entries = local_entries(model)
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict, got {type(state).__name__}.")
        for name, value in state.items():
            if not isinstance(value, Tensor | np.ndarray):
                raise TypeError(f"{name} must be a Tensor or an array, got {type(value).__name__}.")
    ours = Names.of(model, entries, stages_of(model))

    def shard(name: str) -> Tensor:
        value = state[names[name]]
        dense = host_copy(value) if isinstance(value, np.ndarray) else value.detach()
        return entries[name].placement.take(dense)

    with ExitStack() as undo:
        with Agreement(world, "load_dense_state_dict: assign"):
            names = ours.stored(state)
            shapes = {name: state[stored].shape for name, stored in names.items()}
            assign(match(entries, ours.known, shapes), shard, undo)
        undo.pop_all()


def to_dense(model: paddle.nn.Layer) -> paddle.nn.Layer:
    """A copy of a tensor- or sequence-parallel model that runs alone, as for export to one device.

    All ranks must call it, and each gets the whole model. The model's own code must take sizes
    such as its number of heads from its tensors, not from the degree, unless `parallelize`
    divided it.
    """
    replacements: dict[int, Any] = {}
    layers = model.sublayers(include_self=True)
    foreign = [p for p in model.parameters() if p.is_distributed and placement_of(p) is None]
    on_grid = any(isinstance(getattr(layer, "layout", None), Layout) for layer in layers)
    if foreign or on_grid or stages_of(model) is not None:
        raise ValueError(
            "to_dense copies only models whose shards are in paddle_tp's 1D layers, on one stage. "
            "For others, load dense_state_dict's result into a model built in one process."
        )
    for layer in layers:
        for value in vars(layer).values():
            if isinstance(value, Group):
                replacements[id(value)] = None
        for own in placements_of(layer).values():
            replacements[id(own)] = Placement(own.dense_shape, ())
    for shard in model.parameters():
        if (placement := placement_of(shard)) is not None:
            dense = placement.join(shard.detach())
            whole = paddle.create_parameter(dense.shape, dense.dtype, attr=Constant())
            whole.set_value(dense)
            whole.trainable = shard.trainable
            place(whole, Placement(placement.dense_shape, ()))
            replacements[id(shard)] = whole
    twin = copy.deepcopy(model, replacements)
    for layer in twin.sublayers(include_self=True):
        if changes := vars(layer).get("paddle_tp_parallelized"):
            changes.revert()  # what `parallelize` did to the layer's forward and its head counts
    return twin
