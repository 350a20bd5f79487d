"""Eager and static mode, mixed precision, and what a tensor is in each."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import EagerParamBase

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tensor(value: object) -> bool:
    """True for an eager tensor and for its stand-in in a static graph."""
    return isinstance(value, (Tensor, paddle.pir.Value))


def is_eager_parameter(value: object) -> bool:
    return isinstance(value, EagerParamBase)


def has_data(x: Tensor) -> bool:
    return bool(x._is_initialized())


def in_static_graph() -> bool:
    """True under `to_static(full_graph=True)`, `jit.save` and `enable_static()`."""
    return not paddle.in_dynamic_mode()


def eager_mode() -> AbstractContextManager[None]:
    """Run ops at once, even while a static graph is being traced."""
    return paddle.base.dygraph.guard() if in_static_graph() else nullcontext()


def entry_point(function: Function) -> Function:
    """Keep `to_static` out of a public function.

    With `full_graph=True` the function runs as written, and builds its part of the graph. With
    `full_graph=False` it breaks the graph, and runs eagerly with the bytecode translator off.
    """

    @functools.wraps(function)
    def untranslated(*args: Any, **kwargs: Any) -> Any:
        translator = core.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            core.set_eval_frame(translator)

    return paddle.jit.not_to_static(untranslated)


def dtype_name(tensor: Tensor) -> str:
    """'float32', 'bfloat16' and so on, in every mode."""
    return _name_of(tensor.dtype)


@functools.lru_cache(maxsize=None, typed=True)
def _name_of(dtype: Any) -> str:
    name = str(dtype.name).lower()
    return {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}.get(
        name, name
    )


def device_type(tensor: Tensor | None = None) -> str:
    """'cpu', 'gpu', 'xpu' or a plug-in's name: the tensor's device, or else the current one.

    An empty tensor counts as on the current one. A plug-in's ops leave it on the host, and a rank
    with an empty slice must take the others' branches, or backward would mix their collectives up.
    """
    if tensor is None or isinstance(tensor, paddle.pir.Value) or 0 in tensor.shape:
        return paddle.get_device().split(":")[0]
    if (place := tensor.place).is_cpu_place():
        return "cpu"
    if place.is_custom_place():
        return place.custom_device_type()
    return "gpu" if place.is_gpu_place() else "xpu" if place.is_xpu_place() else "cpu"


def amp_dtype() -> str | None:
    """The dtype to which `auto_cast` is casting matmuls now, if any."""
    state = core._get_amp_attrs()
    return None if state._amp_level == core.AmpLevel.O0 else state._amp_dtype


def without_amp() -> AbstractContextManager[None]:
    """`auto_cast(enable=False)`, which rebuilds its lists of ops on every call, without that."""
    return _amp_off() if amp_dtype() else nullcontext()


@contextmanager
def _amp_off() -> Iterator[None]:
    if in_static_graph():
        with paddle.amp.auto_cast(enable=False):
            yield
        return
    state = core._get_amp_attrs()
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level
