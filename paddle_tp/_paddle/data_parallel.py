"""Which `DataParallel` averages a parameter's gradient. Paddle keeps no record of it."""

import functools
import gc
import weakref
from typing import Any

import paddle
from paddle import Tensor

_ATTRIBUTE = "paddle_tp_replication"


class _Replication:
    """A parameter's link to a wrapper, and to those that it had before.

    The reducer's hooks stay on the parameter for good, and hold a bare pointer to the reducer.
    Were that freed with its wrapper, the next backward pass would crash the process.
    """

    def __init__(self, wrapper: paddle.DataParallel, earlier: "_Replication | None") -> None:
        self.wrapper, self.reducer, self.earlier = weakref.ref(wrapper), wrapper._reducer, earlier

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the parameter has no hooks


@functools.cache
def watch_data_parallel() -> None:
    """Link the parameters of every `DataParallel`, present and to come, to their wrapper."""
    init_reducer = paddle.DataParallel.init_reducer

    @functools.wraps(init_reducer)
    def linking(wrapper: paddle.DataParallel) -> None:
        init_reducer(wrapper)
        _link(wrapper)

    paddle.DataParallel.init_reducer = linking
    for value in gc.get_objects():
        if issubclass(type(value), paddle.DataParallel) and "_reducer" in vars(value):
            _link(value)


def data_parallel_averages(parameter: Tensor) -> bool:
    """Whether a `DataParallel` holds it, and is outside of `no_sync()`."""
    if paddle.distributed.get_world_size() == 1 or getattr(parameter, "no_sync", False):
        return False
    watch_data_parallel()
    link = getattr(parameter, _ATTRIBUTE, None)
    return link is not None and getattr(link.wrapper(), "grad_need_sync", False)


def _link(wrapper: paddle.DataParallel) -> None:
    for parameter in wrapper.parameters():
        earlier = getattr(parameter, _ATTRIBUTE, None)
        setattr(parameter, _ATTRIBUTE, _Replication(wrapper, earlier))
