"""Where in a parallelized model the running code is, and the tensors that its layers pass on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import is_tensor
from paddle_tp._paddle.unchecked import forward_pass

_LOCAL = "paddle_tp_is_local"


@dataclass(frozen=True)
class Scope:
    """Fleet's `recompute` runs a function again in the scope in which it first ran."""

    tokens: Any = None  # the `TimeSlices` of the running call of a sequence-parallel region
    pair: Any = None  # the running attention layer or MLP
    masks: Any = None  # its `Masks`


def current_scope() -> Scope | None:
    """None outside a call of a parallelized model or of one of its split layers."""
    return forward_pass.get()


@contextmanager
def scope(**fields: Any) -> Iterator[None]:
    token = forward_pass.set(replace(current_scope() or Scope(), **fields))
    try:
        yield
    finally:
        forward_pass.reset(token)


def in_scope(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with scope():
        return stock(*args, **kwargs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dicts, in order."""
    if is_tensor(value):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def substitute(value: Any, replacements: dict[int, Tensor]) -> Any:
    """`value` with other tensors, by id. A container without any of them stays the same object."""
    if is_tensor(value):
        return replacements.get(id(value), value)
    if not any(id(x) in replacements for x in tensors_in(value)):
        return value
    if isinstance(value, dict):
        return type(value)(**{key: substitute(x, replacements) for key, x in value.items()})
    items = [substitute(item, replacements) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def main_output(output: Any) -> Tensor:
    """A layer's first tensor, its hidden states. The others, such as a cache, are marked local."""
    if not (tensors := list(tensors_in(output))):
        raise TypeError(
            f"A split layer must return its hidden states, got {type(output).__name__}."
        )
    for x in tensors[1:]:
        setattr(x, _LOCAL, True)
    return tensors[0]


def is_local(x: Tensor) -> bool:
    """Whether `x` came out of a split layer as this rank's own, like a key-value cache."""
    return hasattr(x, _LOCAL)
