"""What `patch` must know of Paddle's insides, beside the overrides table's targets."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import BuiltinFunctionType, MethodDescriptorType, ModuleType
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.framework import EagerParamBase

from paddle_tp._paddle.names import lookup

_FEATURE = "`patch`"
_TRANSLATOR = "paddle.jit.dy2static.program_translator"
_SCHEDULE = "paddle.distributed.fleet.meta_parallel.pp_utils.forward_backward_overlap_utils"
ALIAS_METHOD = "_new_shared_tensor"  # which `recompute` calls on its arguments


def kernel_holders() -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """Each module that holds compiled kernels or collectives, and those by their names there.

    Paddle's Python functions look their kernels up in `_C_ops` on each call, so whoever stands
    there sees the call, under whatever name the model imported the function.
    """
    compiled = [*vars(core.eager.ops).values(), *vars(core.pir.ops).values()]
    kernels = {id(x) for x in compiled if type(x) is BuiltinFunctionType}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not name.endswith(("_pir_ops", "pir.ops", "eager.ops")):
            names = list(vars(module).items())
            if found := {key: x for key, x in names if id(x) in kernels}:
                yield module, found
    stream = paddle.distributed.stream
    yield stream, {name: getattr(stream, name) for name in stream.__all__}


def tensor_methods() -> list[tuple[type, str]]:
    """Those that take another tensor past the kernels: operators, and the ways to write one in.

    `@` is left out, since it is a head's matmul.
    """
    compiled = [name for name, x in vars(Tensor).items() if type(x) is MethodDescriptorType]
    operators = [name for name in compiled if name.startswith("__") and name != "__matmul__"]
    names = (*operators, "__init__", "__setitem__", "set_value", "copy_")
    return [(cls, name) for cls in (Tensor, EagerParamBase) for name in names if name in vars(cls)]


def tensor_check() -> tuple[type, str]:
    """`isinstance(x, Variable)` accepts eager tensors, by a look at `type(x)`."""
    return lookup("paddle.base.framework:VariableMetaClass", _FEATURE), "__instancecheck__"


def become(empty: Tensor, real: Tensor) -> None:
    """Give the object `empty` the memory of `real`, and its place in the graph."""
    Tensor.reconstruct_from_(empty, real, False)


def call_with_hooks() -> str:
    """The name of the method that `Layer.__call__` calls if the layer has a hook."""
    return str(lookup("paddle.nn:Layer._dygraph_call_func", _FEATURE).__name__)


def remove_pre_hook(layer: Any, hook: Callable[..., Any]) -> None:
    """The handle that Paddle returns for this can be neither copied nor pickled."""
    for key in [key for key, each in layer._forward_pre_hooks.items() if each is hook]:
        del layer._forward_pre_hooks[key]


def detached_for_schedule(inputs: Any) -> Any:
    return lookup(f"{_SCHEDULE}:detach_and_requires_grad", "overlapped schedules")(inputs)


def is_transpose_of(view: Tensor, weight: Tensor | None) -> bool:
    """Whether this is `weight.T`. Reading `grad_fn` would tell too, but it leaks the graph."""
    if weight is None or view is weight or not shares_memory(view, weight):
        return False
    same_gradient = view.stop_gradient == weight.stop_gradient or not paddle.is_grad_enabled()
    layouts = [(list(x.shape), list(x.strides)) for x in (view.T, weight)]
    return same_gradient and view.data_ptr() == weight.data_ptr() and layouts[0] == layouts[1]


@contextmanager
def gradients_switched(tensors: list[Tensor]) -> Iterator[None]:
    """Each of these has the opposite `stop_gradient` inside the block."""
    for x in tensors:
        x.stop_gradient = not x.stop_gradient
    try:
        yield
    finally:
        for x in tensors:
            x.stop_gradient = not x.stop_gradient


def written_argument(name: str) -> int | None:
    """The position of the argument that the kernel or method of this name changes in place."""
    if name == "assign_out_":
        return 1
    in_place = name.endswith("_") and not name.endswith("__")
    return 0 if in_place or name in ("__setitem__", "set_value", "data") else None


def shares_memory(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return bool(first.is_dense() and second.is_dense() and first._is_shared_buffer_with(second))


def is_static_function(value: object) -> bool:
    return isinstance(value, lookup(f"{_TRANSLATOR}:StaticFunction", _FEATURE))


def is_recompute(pylayer: type) -> bool:
    return pylayer.__name__ == "RecomputeFunction" and pylayer.__module__.startswith("paddle.")


def is_stage_3_release(pylayer: type) -> bool:
    """Sharding stage 3 passes each layer's outputs through this PyLayer, which frees the layer's
    parameters in forward and gathers them again in backward."""
    return pylayer.__name__ == "ForwardPostHooks" and pylayer.__module__.endswith("_stage3")


def recomputed(
    driver: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The function that one of `recompute`'s two drivers was asked to run, and its arguments."""
    given = inspect.signature(driver).bind(*args, **kwargs).arguments
    function = given["run_function" if "run_function" in given else "function"]
    return function, given.get("args", ()), given.get("kwargs", {})


def current_modes() -> Callable[[], ExitStack]:
    """A context manager that brings back today's grad mode and `auto_cast` level."""
    grad, amp = paddle.is_grad_enabled(), _amp()

    def again() -> ExitStack:
        stack = ExitStack()
        stack.enter_context(paddle.set_grad_enabled(grad))
        if _amp() != amp:
            level, dtype = amp
            settings = {"enable": False} if level == "O0" else {"level": level, "dtype": dtype}
            stack.enter_context(paddle.amp.auto_cast(**settings))
        return stack

    return again


def _amp() -> tuple[str, str]:
    state = core._get_amp_attrs()
    return state._amp_level.name, state._amp_dtype
