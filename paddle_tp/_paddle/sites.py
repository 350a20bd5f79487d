"""The places in Paddle through which a model's matmuls and losses pass."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core
from paddle.base.framework import EagerParamBase
from paddle.distributed import collective, fleet
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.jit.dy2static.program_translator import StaticFunction

_recompute = importlib.import_module("paddle.distributed.fleet.recompute.recompute")

Site = tuple[Any, str]

# Paddle's Python functions look their kernels up in `_C_ops` on each call. So whoever stands
# there sees the call, under whatever name the model imported the function.
KERNELS = _C_ops
MATMULS: tuple[Site, ...] = ((_C_ops, "matmul"), (paddle.Tensor, "__matmul__"))
LINEARS: tuple[Site, ...] = ((_C_ops, "linear"), (_C_ops, "linear_v2"))
CROSS_ENTROPY: tuple[Site, ...] = ((_C_ops, "cross_entropy_with_softmax"),)
PARALLEL_CROSS_ENTROPY: tuple[Site, ...] = (
    (mp_ops, "_c_softmax_with_cross_entropy"),
    (collective, "_c_softmax_with_cross_entropy"),
)
PARALLEL_COPY: tuple[Site, ...] = ((mp_ops, "_c_identity"), (collective, "_c_identity"))
PARALLEL_GATHER: tuple[Site, ...] = ((mp_ops, "_c_concat"), (collective, "_c_concat"))
RECOMPUTE_WITHOUT_PYLAYER: tuple[Site, ...] = ((_recompute, "_recompute_without_reentrant"),)
STATIC_CALL: tuple[Site, ...] = ((StaticFunction, "__call__"),)
# These write into a tensor past the kernels, and do not count up its `inplace_version`.
WRITING_METHODS: tuple[Site, ...] = (
    (paddle.Tensor, "set_value"),
    (paddle.Tensor, "copy_"),
    (EagerParamBase, "copy_"),
)
OUTPUT_SEARCH: tuple[Site, ...] = ((paddle.DataParallel, "_find_tensor"),)

ALIAS_METHOD = "_new_shared_tensor"  # which `recompute` calls on its arguments
CALL_WITH_HOOKS = "_dygraph_call_func"  # which `Layer.__call__` calls if the layer has a hook


def written_argument(name: str) -> int | None:
    """The position of the argument that the kernel or method of this name changes in place."""
    if name == "assign_out_":
        return 1
    in_place = name.endswith("_") and not name.endswith("__")
    return 0 if in_place or name in ("__setitem__", "set_value", "data") else None


def shares_memory(first: paddle.Tensor, second: paddle.Tensor) -> bool:
    return bool(first.is_dense() and second.is_dense() and first._is_shared_buffer_with(second))


def is_static_function(value: object) -> bool:
    return isinstance(value, StaticFunction)


def is_recompute(pylayer: type) -> bool:
    return pylayer is _recompute.RecomputeFunction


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


def random_states() -> Callable[[], None]:
    """A function that puts Paddle's generator and fleet's tracked ones back to where they are."""
    tracker = fleet.meta_parallel.get_rng_state_tracker()
    state, tracked = paddle.get_rng_state(), tracker.get_states_tracker()

    def restore() -> None:
        tracker.set_states_tracker(tracked)
        paddle.set_rng_state(state)

    return restore
