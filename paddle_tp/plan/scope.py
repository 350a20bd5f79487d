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


def call_with(
    name: str, stock: Callable[..., Any], inputs: Any, replacements: dict[int, Tensor]
) -> Any:
    """Call a split layer on its `(args, kwargs)`, with some tensors replaced.

    What it stores in its arguments, as in a list that is its cache, is marked local.
    """
    args, kwargs = given = substitute(inputs, replacements)
    before = {id(x): x for x in tensors_in(given) if not x.stop_gradient}
    output = stock(*args, **kwargs)
    after = list(tensors_in(given))
    if [id(replacements.get(id(x), x)) for x in tensors_in(inputs)] != [id(x) for x in after]:
        raise RuntimeError(
            f"{name} changed a list or dict among its arguments that holds tensors with gradients, "
            "and the caller would not see the change. Detach them, or use paddle.no_grad()."
        )
    for x in after:
        if not x.stop_gradient and id(x) not in before:
            setattr(x, _LOCAL, True)
    return output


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
    """Whether `x` takes only this rank's share of a gradient, as a key-value cache does."""
    return hasattr(x, _LOCAL)
