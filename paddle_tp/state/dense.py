"""A model's state as one plain dense state dict, which loads on any layout."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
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
    Entry,
    Names,
    assign,
    host_copy,
    local_entries,
    match,
    stages_of,
)

WRAPPED_LINEARS = ("base", "base_layer")  # what an adapter calls the linear that it wraps
_LINEAR = re.compile(r"(paddle\.(nn|incubate|distributed)|paddle_tp)\..*Linear")
_TURNED = ("transpose_y", "transpose_weight")  # with these flags a linear's weight is [out, in]
_ADAPTER = re.compile(r"(^|[._])(lora|adapters?)([._]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class DenseTensor:
    shape: tuple[int, ...]
    dtype: str
    stage: int  # the first that holds it
    names: tuple[str, ...]  # several if it is tied
    is_linear: bool  # the [in, out] weight of a linear
    is_adapter: bool


class DenseModel:
    """The tensors of all of a model's stages, as the dense model has them.

    Making one costs the stages an exchange of names. It needs no tensor to hold data.
    """

    def __init__(self, model: paddle.nn.Layer, entries: Mapping[str, Entry]) -> None:
        self.model, self.entries, self._stages = model, entries, stages_of(model)
        linears, adapters = _linears_and_adapters(model)
        names: dict[int, list[str]] = defaultdict(list)
        own = {}
        for name, entry in entries.items():
            key, shape = id(entry.tensor), entry.placement.dense_shape
            names[key].append(name)
            is_adapter = key in adapters or bool(_ADAPTER.search(name))
            own[name] = shape, dtype_name(entry.tensor), names[key], key in linears, is_adapter
        self.tensors: dict[str, DenseTensor] = {}
        for stage, listed in enumerate(share_objects(own, self._stages)):
            for name, (shape, dtype, tied, *roles) in listed.items():
                tensor = DenseTensor(tuple(shape), dtype, stage, tuple(tied), *roles)
                self.tensors.setdefault(name, tensor)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    def gather(self, name: str) -> Tensor:
        """The dense tensor, on every rank. One all-gather for each cut, and one broadcast."""
        tensor, stages, x = self.tensors[name], self._stages, None
        if stages is None or stages.rank == tensor.stage:
            x = self.entries[name].placement.join(self.entries[name].tensor.detach())
        if stages is None:
            return x
        return transport.broadcast(x, stages, tensor.stage, list(tensor.shape), tensor.dtype)


def _linears_and_adapters(model: paddle.nn.Layer) -> tuple[set[int], set[int]]:
    """The ids of the linears' weights, and of all that a linear or its wrapper holds besides."""
    linears, adapters = set(), set()
    for layer in model.sublayers(include_self=True):
        children = dict(layer.named_children())
        linear = next((children[name] for name in WRAPPED_LINEARS if name in children), layer)
        kinds = (f"{cls.__module__}.{cls.__name__}" for cls in type(linear).__mro__)
        is_turned = any(getattr(linear, flag, False) for flag in _TURNED)
        if any(map(_LINEAR.fullmatch, kinds)) and not is_turned:
            linears.add(id(linear.weight))
            adapters |= {id(x) for x in layer.parameters()} - {id(linear.weight), id(linear.bias)}
    return linears, adapters


_SPLIT = "paddle_tp_parallelized"  # what `parallelize` has done to a model


def dense_state_dict(model: paddle.nn.Layer) -> dict[str, Tensor]:
    """The state dict of the dense model, on every rank, in host memory.

    All ranks that hold a part of the model must call it. It costs one all-gather for each sharded
    tensor, and a device holds one dense tensor at a time.

    Args:
        model: any Layer, also inside fleet's wrappers.
    """
    dense = DenseModel(model, local_entries(model))
    return {name: host_copy(dense.gather(name)) for name in dense.tensors}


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
    records = any(_SPLIT in vars(layer) for layer in layers)
    for shard in model.parameters():
        if (placement := placement_of(shard)) is not None:
            dense = placement.join(shard.detach())
            whole = paddle.create_parameter(dense.shape, dense.dtype, attr=Constant())
            whole.set_value(dense)
            whole.trainable = shard.trainable
            if not records:
                place(whole, Placement(placement.dense_shape, ()))
            replacements[id(shard)] = whole
    twin = copy.deepcopy(model, replacements)
    for layer in twin.sublayers(include_self=True):
        if split := vars(layer).get(_SPLIT):
            split.log.undo()
    return twin
