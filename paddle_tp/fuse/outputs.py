"""The end of a call, after which no lazy logits are left but those that are handed on.

Logits become None only if a fused loss consumed them, that loss is returned too, and nothing but
the result holds them. Lists, dicts and dataclasses are changed where they are. All other logits
that are still held become real, while their weights are still those of the matmul.
"""

import dataclasses
import gc
import math
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.sites import become
from paddle_tp._paddle.tensors import FLOATS
from paddle_tp._tree import leaves, map_leaves
from paddle_tp.comm import collectives
from paddle_tp.fuse import lazy
from paddle_tp.fuse.call import Call
from paddle_tp.fuse.lazy import Logits
from paddle_tp.head.decoding import linear_top_k


def finish(call: Call, box: list[Any], hand_on: bool, predicting: bool) -> None:
    """`box` holds the call's result, to which the caller keeps no other reference."""

    def ids(z: Logits) -> Any:
        return _ids(z) if z._node.is_logits and (predicting or z._product.fused) else z

    def drop(z: Logits) -> Logits | None:
        z._node.handed_on |= hand_on
        return None if is_consumed(z, box) and not hand_on else z

    if call.options.eval_logits == "ids" and not call.training and not hand_on:
        _replace(box, ids, set(), {})
    _replace(box, drop, _held_elsewhere(box), {})
    if any(product.fused and product.is_held for product in call.products):
        gc.collect(1)  # the holder may be a cycle among the locals of `forward`
        _replace(box, drop, _held_elsewhere(box), {})
    for product in call.products:
        if product.is_held:
            product.make("the model or a hook keeps them, or returns them without their loss")
    lazy.settle(call)
    for product in call.products:
        if hand_on and product.nodes:
            product.samples = product.sample_weights()
    spared = sum(product.size for product in call.products if product.fused and product.nodes)
    call.report.spared = max(call.report.spared, spared)
    if not all(product.nodes for product in call.products):
        _replace(box, _plain, _held_elsewhere(box), {})


def is_consumed(logits: Logits, result: Any) -> bool:
    """Whether these are still lazy, and `result` has what may be a loss that was fused with them.

    A loss that the model only logs has no graph, or none that outlives the call.
    """
    product = logits._product
    if not (product.fused and lazy.is_lazy(logits) and logits._node.is_logits):
        return False
    if product.needs_gradient and not any(alive() for alive in product.losses):
        return False
    tokens = math.prod(product.nodes[0].factors.shape[:-1])
    return any(
        dtype_name(x) in FLOATS
        and math.prod(x.shape) <= tokens
        and not (x.stop_gradient and product.needs_gradient)
        for x in leaves(result, Tensor)
    )


def _ids(logits: Logits) -> Tensor:
    if (z := lazy.factors_of(logits)) is not None and lazy.stay_lazy(logits):
        return linear_top_k(**z.arguments(), k=1)[1].squeeze(-1)
    node = logits._node
    return collectives.gather(logits, node.shard_of, node.axis).argmax(node.axis)


def _plain(logits: Logits) -> Tensor:
    """Real logits that nothing else holds leave as a Tensor, and not as a subclass."""
    if lazy.is_lazy(logits) or logits._product.fused:
        return logits
    become(plain := Tensor(), logits)
    plain.name = logits.name
    vars(plain).update(vars(logits))
    return plain


def _entries(value: Any) -> list[tuple[Any, Any, Any]]:
    """Each reference that a container holds: how to set it, its key, and what it refers to."""
    kind = type(value)
    found: list[tuple[Any, Any, Any]] = []
    if issubclass(kind, tuple | list):
        return [(list.__setitem__, index, item) for index, item in enumerate(value)]
    if issubclass(kind, dict):
        found += [(dict.__setitem__, key, item) for key, item in dict.items(value)]
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    if found or fields:  # a `ModelOutput` holds each value as an item and as an attribute
        attributes = {field.name: getattr(value, field.name, None) for field in fields}
        own = {} if kind is dict else getattr(value, "__dict__", {})
        if own is not value:
            found += [(object.__setattr__, *item) for item in (attributes | own).items()]
    return found


def _held_elsewhere(box: list[Any]) -> set[int]:
    """The ids of the objects in `box` that have more references than its containers make."""
    objects, inside = _survey(box)
    shared = [key for key in objects if sys.getrefcount(objects[key]) > inside[key] + 2]
    return {*shared, *_survey([objects[key] for key in shared])[0]}


def _survey(root: list[Any]) -> tuple[dict[int, Any], Counter[int]]:
    objects, inside, waiting = {}, Counter[int](), [root]
    while waiting:
        for _, _, item in _entries(waiting.pop()):
            inside[id(item)] += 1
            if id(item) not in objects:
                objects[id(item)] = item
                waiting.append(item)
    return objects, inside


def _replace(
    value: Any, change: Callable[[Logits], Any], kept: set[int], done: dict[int, Any]
) -> Any:
    """`value` with its logits changed, but for the objects in `kept`. Only tuples are copied."""
    if (key := id(value)) in kept or key in done:
        return done.get(key, value)
    done[key] = value
    if issubclass(type(value), Logits):
        done[key] = change(value)
    elif issubclass(type(value), tuple):
        done[key] = map_leaves(
            value, lambda x: x is not value, lambda x: _replace(x, change, kept, done)
        )
    else:
        for setter, name, item in _entries(value):
            if (new := _replace(item, change, kept, done)) is not item:
                setter(value, name, new)
    return done[key]
