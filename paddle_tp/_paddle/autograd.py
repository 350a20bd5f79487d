"""The one place where a hand-written gradient enters Paddle's autograd.

A bare PyLayer crashes the process on a second backward pass, takes a gradient of the wrong
shape, misses in-place changes to what it saved, and gives zero second derivatives. Here each of
those is an error. It also drops the result of a hook on its output, and under `paddle.grad` it
must return None for the inputs that were not asked for, without being told which they are. So a
call becomes a few nodes, which backward meets from left to right:

    a view, which takes the hooks -> _Function, which runs `backward` -> an _Input for each input

`paddle.grad` leaves out the `_Input` nodes that it does not need. `backward` itself always runs
whole, so its collectives are the same on every rank.
"""

import gc
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer
from paddle.base import core

from paddle_tp._overrides.data_parallel import data_parallel_averages
from paddle_tp._paddle.graphs import trace_custom_gradient
from paddle_tp._paddle.interrupts import hold_interrupts
from paddle_tp._paddle.modes import dtype_name, in_static_graph, is_eager_parameter, without_amp
from paddle_tp._paddle.tensors import HALVES, cast, castable, device_name, to_device
from paddle_tp._paddle.unchecked import with_current_setting


class DeferredGradient(ABC):
    """A gradient whose last pass over memory waits until its destination is known.

    An eager `backward` may return one in place of a tensor. At most one of the two methods is
    then called, once, with `auto_cast` off. Neither may communicate, since `paddle.grad` calls
    neither for an input that it was not asked about.
    """

    shape: list[int]

    @abstractmethod
    def to_tensor(self, dtype: str) -> Tensor:
        """The gradient in `dtype`, contiguous, in memory that the caller may keep and change."""

    @abstractmethod
    def add_to(self, total: Tensor) -> None:
        """Add the gradient, in place, to a contiguous float32 tensor of its shape."""


Gradients = Sequence[Tensor | DeferredGradient | None]


def needs_gradient(x: Tensor | None) -> bool:
    """Ask this outside of forward: inside, grad mode always reads as off."""
    return x is not None and not x.stop_gradient and paddle.is_grad_enabled()


def custom_gradient(
    forward: Callable[..., Tensor],
    backward: Callable[..., Gradients],
    inputs: Sequence[Tensor | None],
    *,
    save_inputs: bool | Sequence[bool] = False,
) -> Tensor:
    """`forward(*inputs)`, differentiated by `backward`, eagerly or in a static graph.

    `backward` gets the output's gradient, followed by the inputs if `save_inputs`. Where that is
    one flag for each input, those that are not flagged are let go, and may arrive as None.
    `backward` returns one entry for each input, which may be None where `needs_gradient` was
    false, and may be wider than the input's dtype. Both functions run with `auto_cast` off.

    What `backward` closes over stays alive until it has run. In a static graph it must not close
    over tensors at all: pass those that it needs as inputs.
    """
    wanted = [needs_gradient(x) for x in inputs]
    if not any(wanted):
        with paddle.no_grad(), without_amp():
            return _distinct(forward(*inputs), inputs)
    if in_static_graph():
        return _trace(forward, backward, inputs, wanted, bool(save_inputs))
    if isinstance(save_inputs, bool):
        save_inputs = [True] * len(inputs) if save_inputs else []
    call = _Backward(with_current_setting(backward), inputs, wanted, save_inputs)
    with without_amp():
        output = _Function.apply(call, lambda: forward(*inputs), lambda: inputs, *call.link(inputs))
        view = _C_ops.reshape(output, output.shape)
    _allow_one_pass(output, view)
    return view


def refuse_second_backward(output: Tensor) -> Tensor:
    """Paddle frees a PyLayer's state in its first backward pass, whatever `retain_graph` says."""
    if not in_static_graph() and not output.stop_gradient:
        _allow_one_pass(output, output)
    return output


def _allow_one_pass(output: Tensor, visible: Tensor) -> None:
    next(hook := _watch(weakref.ref(visible)))
    output._register_grad_hook(hook.send)


def _watch(visible: Callable[[], Tensor | None]) -> Generator[None, Tensor, None]:
    """A gradient hook, and the first Python that a backward pass runs for an op.

    A Ctrl-C that came during Paddle's own ops is raised on entry. Only a generator can be entered
    inside a `try`.
    """
    try:
        yield
        hold_interrupts()
    except KeyboardInterrupt:
        hold_interrupts(pressed=True)
    if (tensor := visible()) is not None:
        tensor.backward = _refuse
    del tensor
    yield
    _refuse()  # Paddle passes this on inside an OSError


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "A second backward pass reached a paddle_tp op, whose state the first one freed, even "
        "with retain_graph=True. Add the losses up and call backward() once, or run forward again."
    )


class _Backward:
    """The state that the nodes of one call share."""

    def __init__(
        self,
        function: Callable[..., Gradients],
        inputs: Sequence[Tensor | None],
        wanted: Sequence[bool],
        saves: Sequence[bool],
    ) -> None:
        self.function: Any = function
        self.count = len(inputs)
        self.saves = [flag and x is not None for flag, x in zip(saves, inputs, strict=False)]
        self.destinations = {i: _Destination.of(x) for i, x in enumerate(inputs) if wanted[i]}
        self.has_main_grad = any(d.owner is not None for d in self.destinations.values())
        # A lone input is asked for whenever the call is, so it needs no node of its own.
        self.direct = len(self.destinations) == 1 and not self.has_main_grad
        self.gradients: dict[int, Any] = {}
        self.accumulating: list[bool] = []

    def link(self, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """The tensors through which `_Function` hangs in the graph."""
        if self.direct:
            return [inputs[i] for i in self.destinations]
        links = [_Input.apply(self, i, inputs[i]) for i in self.destinations]
        if not self.has_main_grad:
            return links
        # `backward()` reaches every leaf, and this one before the `_Input` nodes. `paddle.grad`,
        # which must leave `main_grad` alone, never does.
        leaf, reached = _placeholder(), self.accumulating
        leaf.stop_gradient = False
        leaf._register_backward_hook(lambda: reached.append(True))
        return [leaf, *links]

    def run(self, upstream: Tensor, saved: Sequence[Tensor | None]) -> None:
        function, self.function = self.function, None
        gradients = function(upstream, *saved)
        if len(gradients) != self.count:
            raise RuntimeError(f"paddle_tp made {len(gradients)} gradients for {self.count}.")
        for i, destination in self.destinations.items():
            destination.check(gradient := gradients[i])
            if destination.owner is not None and _shares_memory(gradient, upstream):
                gradient = paddle.assign(gradient)  # it may become `main_grad`, and be added to
            self.gradients[i] = gradient

    def deliver(self, index: int) -> Tensor | None:
        return self.destinations[index].deliver(self.gradients.pop(index), bool(self.accumulating))


class _Function(PyLayer):
    @staticmethod
    def forward(
        ctx: Any,
        call: _Backward,
        compute: Callable[[], Tensor],
        get_inputs: Callable[[], Sequence[Tensor]],  # Paddle would link a list's tensors itself
        *links: Tensor,
    ) -> Tensor:
        ctx.call, ctx.links, inputs = call, len(links), get_inputs()
        saved = [x for x, flag in zip(inputs, call.saves, strict=False) if flag]
        ctx.versions = [(id(x), x.inplace_version) for x in saved]
        if saved:
            ctx.save_for_backward(*saved)
        return _distinct(compute(), inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if paddle.is_grad_enabled():
            raise RuntimeError("paddle_tp ops have no second derivative: drop create_graph=True.")
        call, saved = ctx.call, _saved(ctx)
        with without_amp():
            call.run(gradient, saved)
        return (call.deliver(*call.destinations),) if call.direct else (None,) * ctx.links


class _Input(PyLayer):
    """Hands one input the gradient that `_Function` has left for it."""

    @staticmethod
    def forward(ctx: Any, call: _Backward, index: int, x: Tensor) -> Tensor:
        ctx.call, ctx.index = call, index
        ctx.set_materialize_grads(False)
        return _placeholder()

    @staticmethod
    def backward(ctx: Any, nothing: None) -> Tensor | None:
        return ctx.call.deliver(ctx.index)


@dataclass(frozen=True)
class _Destination:
    """What backward must know of an input, without keeping an activation alive."""

    shape: list[int]
    dtype: str
    device: str | None  # None if it is empty
    owner: Tensor | None  # the input itself, if its gradient may go straight into `main_grad`

    @classmethod
    def of(cls, x: Tensor) -> "_Destination":
        device = None if 0 in x.shape else device_name(x)
        return cls(list(x.shape), dtype_name(x), device, x if _takes_main_grad(x) else None)

    def check(self, gradient: Tensor | DeferredGradient | None) -> None:
        if gradient is None or list(gradient.shape) != self.shape:
            got = None if gradient is None else gradient.shape
            raise RuntimeError(f"paddle_tp made a gradient of shape {got} for {self.shape}.")

    def deliver(self, gradient: Tensor | DeferredGradient, accumulating: bool) -> Tensor | None:
        """What to hand to autograd. `accumulating` is false under `paddle.grad`.

        Autograd would round a float32 gradient to a half-precision parameter's dtype, on its way
        to fleet's hook that adds it to `main_grad`. So it is added here, and autograd gets None.
        """
        deferred, owner = isinstance(gradient, DeferredGradient), self.owner
        wider = deferred or dtype_name(gradient) != self.dtype
        with without_amp():
            # The hooks are counted again, since one may have come after forward.
            if owner is None or not (wider and accumulating) or _Hooks.of(owner).others(owner):
                return self._as_tensor(gradient, self.dtype)
            if (total := owner.main_grad) is None:
                owner.main_grad = self._as_tensor(gradient, "float32").contiguous()
            elif deferred and dtype_name(total) == "float32" and total.is_contiguous():
                gradient.add_to(total)
            else:
                total.add_(self._as_tensor(gradient, dtype_name(total)))
        return None

    def _as_tensor(self, gradient: Tensor | DeferredGradient, dtype: str) -> Tensor:
        """On the input's device, whichever one the op has run on."""
        x = gradient.to_tensor(dtype) if isinstance(gradient, DeferredGradient) else gradient
        return cast(x, dtype) if self.device is None else to_device(cast(x, dtype), self.device)


def _takes_main_grad(x: Tensor) -> bool:
    """Whether adding to `x.main_grad` is all that autograd would do with the gradient."""
    if not (is_eager_parameter(x) and hasattr(x, "main_grad")):
        return False
    hooks = _Hooks.of(x)
    if hooks.others(x):  # they must see the gradient
        return False
    if hooks.fleets:
        return True
    if dtype_name(x) in HALVES and data_parallel_averages(x):
        raise ValueError(
            f"{x.name} has a main_grad that was set by hand. DataParallel would not average it. "
            "Run the step under no_sync() and then call fleet's fused_allreduce_gradients, or "
            "delete main_grad."
        )
    return dtype_name(x) in HALVES


@dataclass
class _Hooks:
    """What is known of a parameter's gradient hooks. Paddle numbers them, but lists none."""

    key: tuple[int, str]  # a copy of the parameter, or a change of its dtype, drops the hooks
    probes: int = 0
    fleets: bool | None = None

    @classmethod
    def of(cls, parameter: Tensor) -> "_Hooks":
        key, known = (id(parameter), dtype_name(parameter)), vars(parameter).get("paddle_tp_hooks")
        if known is None or known.key != key:
            known = parameter.paddle_tp_hooks = cls(key)
        return known

    def others(self, parameter: Tensor) -> bool:
        """Whether it was ever given a hook that is not fleet's."""
        number: int = parameter._register_grad_hook(lambda gradient: None)
        parameter._remove_grad_hook(number)
        if number < self.probes:  # it was cast to another dtype and back
            self.probes, self.fleets = 0, None
        count, self.probes = number - self.probes, self.probes + 1
        return count > 1 or (count == 1 and not self._has_fleets())

    def _has_fleets(self) -> bool:
        """Whether a function of `MixPrecisionLayer`'s module closes over the parameter."""
        module = sys.modules.get("paddle.distributed.fleet.utils.mix_precision_utils")
        if self.fleets is None and module is not None:
            for function in gc.get_referrers(vars(module)):  # which settles all parameters at once
                for cell in getattr(function, "__closure__", None) or ():
                    for value in filter(is_eager_parameter, gc.get_referents(cell)):
                        _Hooks.of(value).fleets = True
        self.fleets = bool(self.fleets)
        return self.fleets


def _placeholder() -> Tensor:
    """A tensor that only joins two nodes. It is on the host, whatever the device."""
    return _C_ops.empty([], core.DataType.FLOAT32, core.CPUPlace())


def _saved(ctx: Any) -> list[Tensor | None]:
    saved = list(ctx.saved_tensor()) if ctx.versions else []
    for x, (identity, version) in zip(saved, ctx.versions, strict=True):
        if id(x) == identity and x.inplace_version != version:
            raise RuntimeError(
                f"An input of shape {list(x.shape)} was changed in place between a paddle_tp "
                "op's forward and backward passes. Change a copy of it instead."
            )
    return [saved.pop(0) if flag else None for flag in ctx.call.saves]


def _shares_memory(gradient: Tensor | DeferredGradient, other: Tensor) -> bool:
    return isinstance(gradient, Tensor) and gradient._is_shared_buffer_with(other)


def _distinct(output: Tensor, inputs: Sequence[Tensor | None]) -> Tensor:
    """Paddle takes a returned input for an in-place op, and corrupts its other consumers."""
    if not any(output is x for x in inputs):
        return output
    if in_static_graph() or not len(output.shape) or 0 in output.shape:
        return paddle.assign(output)
    return output.contiguous().view(output.shape)


def _trace(
    forward: Callable[..., Tensor],
    backward: Callable[..., Gradients],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    save_inputs: bool,
) -> Tensor:
    def differentiate(gradient: Tensor, *saved: Tensor) -> list[Tensor | None]:
        values = iter(saved)
        again = [None if x is None else next(values) for x in inputs] if saved else []
        with without_amp():
            gradients = backward(gradient, *again)
        return [
            _typed_like(result, x) if needed else None
            for x, needed, result in zip(inputs, wanted, gradients, strict=True)
            if x is not None
        ]

    with without_amp():
        output = forward(*(None if x is None else x.detach() for x in inputs))
    output.stop_gradient = True
    present = [x for x in inputs if x is not None]
    return trace_custom_gradient(output, present, differentiate, save_inputs)


def _typed_like(gradient: Tensor, x: Tensor) -> Tensor:
    """A traced gradient must have its input's very type, down to which sizes are unknown."""
    gradient = paddle.assign(cast(castable(gradient, dtype_name(x)), dtype_name(x)))
    gradient.set_type(x.type())
    return gradient
