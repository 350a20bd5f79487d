"""The group of a shard of fleet's own layers, which mark it `is_distributed` and say no more."""

import gc
import weakref
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._overrides import table
from paddle_tp._overrides.rows import Stock, around
from paddle_tp._undo import UndoLog

_GROUP_ID = "paddle_tp_group_id"  # a group has no copy, so a parameter keeps only its id

_layers: "weakref.WeakSet[paddle.nn.Layer]" = weakref.WeakSet()


def watch_fleet_layers() -> None:
    """Know each of them from now on, whenever it was built."""

    def install(log: UndoLog) -> None:
        table.FLEET_LAYERS.replace(around(_note_layer), log=log)
        kinds = tuple(kind for kind, _ in table.FLEET_LAYERS.sites())
        earlier = (x for x in gc.get_objects() if issubclass(type(x), kinds))
        _layers.update(x for x in earlier if "model_parallel_group" in vars(x))

    table.FLEET_LAYERS.change(install)


def fleet_group_id(parameter: Tensor) -> int | None:
    """The id of its layer's group. None for a parameter of no such layer."""
    if not hasattr(parameter, _GROUP_ID):
        watch_fleet_layers()
        setattr(parameter, _GROUP_ID, None)
        for layer in list(_layers):
            for p in layer.parameters(include_sublayers=False):
                setattr(p, _GROUP_ID, getattr(layer.model_parallel_group, "id", None))
    return getattr(parameter, _GROUP_ID)


def _note_layer(build: Stock, layer: paddle.nn.Layer, *args: Any, **kwargs: Any) -> None:
    build(layer, *args, **kwargs)
    _layers.add(layer)
