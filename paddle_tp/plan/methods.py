"""A model's other methods, such as `resize_token_embeddings`, see dense weights too."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer
from paddle.nn.initializer import Constant

from paddle_tp._paddle.layers import exchange_data, parameter_table
from paddle_tp._paddle.tensors import to_host
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.roll_call import roll_call
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.scope import gathered, shard_placement, substitute


@functools.cache
def methods_that_read(cls: Any, names: frozenset[str]) -> list[tuple[str, bool]]:
    """Those whose code reads one of these attributes, and whether it assigns one too."""
    found = []
    for name in set(dir(cls)) - set(dir(Layer)):
        if isinstance(function := inspect.getattr_static(cls, name, None), FunctionType):
            uses = set(_uses(inspect.unwrap(function).__code__, names))
            found += [(name, "STORE_ATTR" in uses)] if "LOAD_ATTR" in uses else []
    return sorted(found)


def _uses(code: CodeType, names: frozenset[str]) -> Iterator[str]:
    if names.intersection(code.co_names):
        yield from (each.opname for each in dis.get_instructions(code) if each.argval in names)
    for inner in code.co_consts:
        yield from _uses(inner, names) if isinstance(inner, CodeType) else ()


def with_dense_weights(
    assigns: bool, model: Any, stock: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """What the method does to a gathered weight goes back to the shard, which it also returns."""
    # The dense weight, its settings, the shard, and its values.
    seen: dict[int, tuple[Tensor, dict[str, Any], Tensor, Tensor]] = {}

    def gather(shard: Tensor, placement: Placement) -> Tensor:
        if not seen:
            roll_call(placement.cuts[0].group, stock.__name__)
        if id(shard) not in seen:
            dense = gathered(shard, placement)
            if assigns:  # only a Parameter can be assigned to another layer
                values, dense = dense, paddle.create_parameter([1], shard.dtype, attr=Constant())
                exchange_data(dense, values)
            dense.stop_gradient, dense.is_distributed = shard.stop_gradient, False
            seen[id(shard)] = dense, _settings(dense), shard, shard.detach().clone()
        return seen[id(shard)][0]

    with model.scope(gather=gather, in_forward=False):
        result = stock(*args, **kwargs)
    shards = {id(dense): shard for dense, _, shard, _ in seen.values()}
    for layer in model.layer.sublayers(include_self=True) if assigns else ():
        table = parameter_table(layer)
        table.update({key: shards[id(x)] for key, x in table.items() if id(x) in shards})
    for dense, settings, shard, before in seen.values():
        placement: Any = shard_placement(shard)
        if tuple(dense.shape) != placement.dense_shape:
            raise RuntimeError(f"{stock.__name__} reshapes a weight. Call it before parallelize.")
        for key, value in _settings(dense).items():
            if key not in settings or value is not settings[key]:
                setattr(shard, key, value)
        own = placement.take(dense.detach())
        if not to_host(paddle.equal_all(widen(own), widen(before))):
            shard.set_value(own)
    return substitute(result, shards)


def _settings(x: Tensor) -> dict[str, Any]:
    return {**vars(x), "stop_gradient": x.stop_gradient}
