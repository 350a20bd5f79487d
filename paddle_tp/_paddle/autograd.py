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

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer
from paddle.base import core

from paddle_tp._paddle.delivery import DeferredGradient, Destination
from paddle_tp._paddle.graphs import trace_custom_gradient
from paddle_tp._paddle.modes import dtype_name, in_static_graph, without_amp
from paddle_tp._paddle.tensors import cast, castable
from paddle_tp._paddle.unchecked import with_current_setting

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
    alive, spent = weakref.ref(visible), False

    def watch(gradient: Tensor) -> None:
        nonlocal spent
        if spent:
            _refuse()  # Paddle passes this on inside an OSError
        spent = True
        if (tensor := alive()) is not None:
            tensor.backward = _refuse

    output._register_grad_hook(watch)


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
        self.destinations = {i: Destination.of(x) for i, x in enumerate(inputs) if wanted[i]}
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
