"""Parameters that were made under `paddle.LazyGuard`, which have a shape and no memory."""

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import has_data
from paddle_tp._paddle.names import lookup


def under_lazy_guard() -> bool:
    return lookup("paddle.nn.initializer.lazy_init:lazy_init_helper", "lazy models")().state


def is_lazy(x: Tensor) -> bool:
    return getattr(x, "_init_func", None) is not None and not has_data(x)


def lazy_again(x: Tensor) -> Callable[[], None]:
    """A function that takes from a parameter, which is lazy now, whatever it gets meanwhile."""
    shape, initializer = list(x.shape), x._init_func

    def release() -> None:
        x.get_tensor()._clear()
        x.get_tensor()._set_dims(shape)
        x.set_init_func(initializer)

    return release


def fill(x: Tensor, value: Tensor) -> None:
    """Give a tensor, which may be lazy, the memory and shape of `value`."""
    if is_lazy(x):
        x.set_init_func(None)
    x.get_tensor()._share_data_with(value.get_tensor())


def initialize_as_library(owner: Any, layer: Any) -> None:
    """What the constructor of a `PretrainedModel` does to one of its layers, unless it has."""
    if not getattr(layer, "_is_initialized", False):
        owner._init_weights(layer)
