"""The changes that `parallelize` makes to a model in place, and how they are taken back."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import exchange_data, exchange_gradient
from paddle_tp._paddle.modes import entry_point, in_static_graph
from paddle_tp.comm.placement import Placement, place, placement_of
from paddle_tp.nn.sharded import copy_on_same_ranks

RECORD = "paddle_tp_parallelized"  # the model's attribute that holds its `Changes`
_WRAPPERS = "paddle_tp_wrappers"


class OnRanks:
    """Something of a parallelized model that holds the group, and is copied with the model."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy_on_same_ranks(self, memo)


class Changes:
    """Everything that was done to one model. No Layer or Parameter is replaced by another."""

    def __init__(self) -> None:
        self._reversals: list[tuple[Any, ...]] = []  # a function, then its arguments
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None, dict[str, Any]]] = []

    def on_revert(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reversals.append((function, *arguments))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Go past `__setattr__`, in which Layers and models rewrite what they get."""
        self.on_revert(_restore, owner, name, [vars(owner)[name]] if name in vars(owner) else [])
        vars(owner)[name] = value

    def wrap(self, layer: Layer, around: Callable[..., Any]) -> None:
        """Make the layer's `forward` call `around(stock_forward, *args, **kwargs)`.

        Unlike a pair of hooks this can clean up after an error, and it leaves the user's own hooks
        outside, where they see the layer's true inputs and outputs.
        """
        wrappers = vars(layer).setdefault(_WRAPPERS, [])
        forward = MethodType(_forward(len(wrappers), type(layer).forward), layer)
        self.on_revert(_unwrap, layer, len(wrappers), forward, "forward" in vars(layer))
        wrappers.append((around, layer.forward))
        vars(layer)["forward"] = forward

    def replace_data(self, x: Tensor, value: Tensor, gradient: Tensor | None) -> None:
        before = None if x.stop_gradient else exchange_gradient(x, None)
        self._tensors.append((x, exchange_data(x, value), before, dict(vars(x))))
        if gradient is not None:
            exchange_gradient(x, gradient)

    @paddle.no_grad()
    def shard(self, parameter: Tensor, placement: Placement) -> None:
        """Shrink a parameter to this rank's part, unless a layer that is tied to it has."""
        if placement_of(parameter) != placement:
            parts = [
                None if x is None else placement.take(x.detach()).clone()
                for x in (parameter, parameter.grad)
            ]
            self.replace_data(parameter, *parts)
            place(parameter, placement)

    def commit(self) -> None:
        """Let go of the dense weights."""
        self._tensors.clear()

    def revert(self) -> None:
        """Take everything back. After `commit`, that leaves the parameters as they are."""
        while self._reversals:
            function, *arguments = self._reversals.pop()
            function(*arguments)
        while self._tensors:
            x, value, gradient, attributes = self._tensors.pop()
            exchange_data(x, value)
            if not x.stop_gradient:
                exchange_gradient(x, gradient)
            vars(x).clear()
            vars(x).update(attributes)


def _restore(owner: Any, name: str, before: list[Any]) -> None:
    if before:
        (vars(owner)[name],) = before
    else:
        del vars(owner)[name]


def _forward(index: int, original: Callable[..., Any]) -> Callable[..., Any]:
    """A method that finds all of its state on the layer, and so serves a deep copy too."""

    @entry_point
    def forward(self: Layer, *args: Any, **kwargs: Any) -> Any:
        around, stock = vars(self)[_WRAPPERS][index]
        if around is None:
            return stock(*args, **kwargs)
        if in_static_graph():
            raise NotImplementedError(
                "A parallelized model runs eagerly. Export paddle_tp.nn.to_dense(model) instead."
            )
        return around(stock, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(original)  # trainers read it
    return forward


def _unwrap(layer: Layer, index: int, forward: MethodType, had_one: bool) -> None:
    wrappers = vars(layer)[_WRAPPERS]
    stock = wrappers[index][1]
    if vars(layer).get("forward") != forward:  # a later wrapper, such as `patch`'s, still calls it
        wrappers[index] = (None, stock)
        return
    _restore(layer, "forward", [stock] if had_one else [])
    del wrappers[index:]
    if not wrappers:
        del vars(layer)[_WRAPPERS]
