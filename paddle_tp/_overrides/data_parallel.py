"""Which `DataParallel` averages a parameter's gradient. Paddle keeps no record of it."""

import weakref
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._overrides import table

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


def watch_data_parallel() -> None:
    """From now on each `DataParallel` is linked when it is called, whenever it was built."""

    def call(wrapper: paddle.DataParallel, /, *args: Any, **kwargs: Any) -> Any:
        link(wrapper)
        return super(paddle.DataParallel, wrapper).__call__(*args, **kwargs)

    table.DATA_PARALLEL_RECORD.replace(lambda stock: call)


def data_parallel_averages(parameter: Tensor) -> bool:
    """Whether a `DataParallel` holds it, and is outside of `no_sync()`."""
    if paddle.distributed.get_world_size() == 1 or getattr(parameter, "no_sync", False):
        return False
    watch_data_parallel()
    record = getattr(parameter, _ATTRIBUTE, None)
    return record is not None and getattr(record.wrapper(), "grad_need_sync", False)


def link(wrapper: paddle.DataParallel) -> None:
    """Record the wrapper on its parameters, once. With one replica it has no reducer."""
    if _ATTRIBUTE in vars(wrapper) or "_reducer" not in vars(wrapper):
        return
    vars(wrapper)[_ATTRIBUTE] = True
    for parameter in wrapper.parameters():
        earlier = getattr(parameter, _ATTRIBUTE, None)
        setattr(parameter, _ATTRIBUTE, _Replication(wrapper, earlier))
