"""Puts a model's weights on the device as shards: from a folder, an initializer or the host."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import Layer, LayerList

from paddle_tp._paddle import lazy
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data, exchange_gradient
from paddle_tp._paddle.modes import device_type, dtype_name, has_data, is_eager_parameter
from paddle_tp._paddle.tensors import device_name, to_device
from paddle_tp._paddle.wrappers import unwrap
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.placement import Placement, place, unplace
from paddle_tp.plan.shard import recut
from paddle_tp.state.conversion import library_of
from paddle_tp.state.dense import DenseModel
from paddle_tp.state.entries import local_entries
from paddle_tp.state.pretrained import StoredModel, progress
from paddle_tp.state.stepping import note_load
from paddle_tp.state.weight_files import WeightFiles


@paddle.no_grad()
def distribute(
    model: Layer,
    placements: Mapping[int, Placement],
    weights: str | os.PathLike[str] | None,
    on_error: ExitStack,
) -> None:
    """Bring each tensor to the device, and cut those with a placement, which go by id.

    What the folder `weights` does not hold gets the first rank's values. If `on_error` unwinds,
    the model is whole again, and as lazy or as much on the host as it was.
    """
    group, parameters = tensor_parallel_group(), model.parameters()
    with Agreement(group, "parallelize: where the weights lie") as agreement:
        lazies = [lazy.is_lazy(x) for x in parameters]
        agreement.same(**{"Which parameters are lazy": np.flatnonzero(lazies)})
        agreement.tell(any(map(_is_away, parameters)))
    from_host = any(flag for (flag,) in agreement.told)
    buffers = [x for x in model.buffers() if has_data(x)]
    if not (from_host or any(lazies)):
        buffers = [x for x in buffers if not _is_away(x)]  # the model wants the others on the host
    waiting = {id(x): x for x in (*parameters, *buffers)}
    if weights is not None:
        for x in _load(unwrap(model, adapters=True), placements, weights, group, on_error):
            waiting.pop(id(x), None)

    def cut(x: Tensor) -> None:
        if group is not None and x.is_floating_point() and 0 not in x.shape:
            first = transport.broadcast(x.detach(), group, 0, x.shape, dtype_name(x))
            if group.rank:
                exchange_data(x, first)
        if id(x) in placements:
            recut(x, placements[id(x)])

    unmade = {key: waiting.pop(key) for key, x in list(waiting.items()) if lazy.is_lazy(x)}
    for x in unmade.values():
        _set_aside(x, on_error)
    for x in _initialized(model, unmade, by_library=weights is None):
        cut(unmade.pop(id(x)))
    for x in waiting.values():
        if from_host or _is_away(x):
            gradient = _set_aside(x, on_error)
            _fill(x, to_device(x, paddle.get_device()), gradient, None)
        cut(x)

    @on_error.push
    def make_whole(kind: Any, error: BaseException | None, trace: Any) -> None:
        """Unless this rank is alone in leaving, as on Ctrl-C."""
        if group is not None and not from_host and isinstance(error, Exception):
            for x in waiting.values():
                recut(x, None)


def _load(
    model: Layer,
    placements: Mapping[int, Placement],
    folder: Any,
    group: Group | None,
    on_error: ExitStack,
) -> list[Tensor]:
    """Returns the tensors that it fills. No rank reads one until all have checked the folder."""
    with Agreement(group, "parallelize: check the weights"):
        entries = {
            name: replace(entry, placement=placements.get(id(entry.tensor), entry.placement))
            for name, entry in local_entries(model, lazy=True).items()
        }
        stored = StoredModel(DenseModel(model, entries), WeightFiles(Path(folder)))
    with Agreement(group, "parallelize: read the weights"):
        for name in progress(stored.names, "Loading"):
            if not lazy.is_lazy(x := entries[name].tensor):
                note_load(x, on_error)
            gradient = _set_aside(x, on_error)
            _fill(x, stored.shard(name), gradient, placements.get(id(x)))
    return [entries[name].tensor for name in stored.names]


def _initialized(model: Layer, unmade: Mapping[int, Tensor], by_library: bool) -> Iterator[Tensor]:
    """Make the parameters in `unmade`, and yield each for removal once its dense value is final.

    A PaddleNLP or PaddleFormers model also gets the initialisation that its constructor has left
    out. In that a layer may change its sublayers' weights, so a block is dense until it is done.
    """

    def visit(layer: Layer, owner: Any, made: list[Tensor], in_block: bool) -> Iterator[Tensor]:
        if id(layer) in seen or not any(id(x) in unmade for x in layer.parameters()):
            return
        seen.add(id(layer))
        owner = layer if by_library and library_of(layer) else owner
        for x in filter(lazy.is_lazy, layer.parameters(include_sublayers=False)):
            x.initialize()
            if owner is None:
                yield x
            else:
                made.append(x)
        for child in layer.children():
            if isinstance(layer, LayerList) and not in_block:
                block: list[Tensor] = []
                yield from visit(child, owner, block, True)
                yield from block
            else:
                yield from visit(child, owner, made, in_block)
        if owner is not None:
            lazy.initialize_as_library(owner, layer)

    seen: set[int] = set()
    rest: list[Tensor] = []
    yield from visit(model, None, rest, False)
    yield from rest


def _is_away(x: Tensor) -> bool:
    return has_data(x) and device_type(x) == "cpu" != device_type()


def _set_aside(x: Tensor, on_error: ExitStack) -> Tensor | None:
    """Keep what `x` is, off the device, for `on_error` to put back. Takes its gradient from it."""
    if is_eager_parameter(x):
        on_error.callback(unplace, x)
    if lazy.is_lazy(x):
        on_error.callback(lazy.lazy_again(x))
        return None
    gradient = None if x.stop_gradient else exchange_gradient(x, None)
    kept, home = to_device(exchange_data(x, x), "cpu"), device_name(x)

    @on_error.callback
    def put_back() -> None:
        exchange_gradient(x, None)
        exchange_data(x, to_device(kept, home))
        exchange_gradient(x, gradient)

    return gradient


def _fill(x: Tensor, value: Tensor, gradient: Tensor | None, placement: Placement | None) -> None:
    """`value` is the shard at `placement`, and `gradient` is dense."""
    lazy.fill(x, value)
    if placement is not None:
        place(x, placement)
    if gradient is not None:
        gradient = to_device(gradient, paddle.get_device())
        exchange_gradient(x, placement.take(gradient) if placement else gradient)
