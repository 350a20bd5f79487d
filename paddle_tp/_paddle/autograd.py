"""The one place where a hand-written gradient enters Paddle's autograd.

A bare PyLayer crashes the process on a second backward pass, takes a gradient of the wrong
shape, misses in-place changes to what it saved, and gives zero second derivatives. Here each of
those is an error.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp._paddle.graphs import trace_custom_gradient
from paddle_tp._paddle.modes import dtype_name, in_static_graph, is_eager_parameter, without_amp
from paddle_tp._paddle.tensors import cast

Gradients = Sequence[Tensor | None]


def needs_gradient(x: Tensor | None) -> bool:
    """Ask this outside of forward: inside, grad mode always reads as off."""
    return x is not None and not x.stop_gradient and paddle.is_grad_enabled()


def custom_gradient(
    forward: Callable[..., Tensor],
    backward: Callable[..., Gradients],
    inputs: Sequence[Tensor | None],
    *,
    save_inputs: bool = False,
) -> Tensor:
    """`forward(*inputs)`, differentiated by `backward`, eagerly or in a static graph.

    `backward` gets the output's gradient, followed by the inputs if `save_inputs`. It returns
    one entry for each input, which may be None where `needs_gradient` was false, and may be
    wider than the input's dtype. Both functions run with `auto_cast` off. In a static graph
    `backward` must not close over tensors: pass those that it needs as inputs.
    """
    rule = _Rule(forward, backward, [needs_gradient(x) for x in inputs], save_inputs)
    if not any(rule.wanted):
        with paddle.no_grad(), without_amp():
            return _distinct(forward(*inputs), inputs)
    if in_static_graph():
        return _trace(rule, inputs)
    return refuse_second_backward(_Function.apply(rule, *inputs))


def refuse_second_backward(output: Tensor) -> Tensor:
    """Paddle frees a PyLayer's state in its first backward pass, whatever `retain_graph` says."""
    if in_static_graph() or output.stop_gradient:
        return output
    alive, spent = weakref.ref(output), False

    def watch(gradient: Tensor) -> None:
        nonlocal spent
        if spent:
            _refuse()  # Paddle passes this on inside an OSError
        spent = True
        if (tensor := alive()) is not None:
            tensor.backward = _refuse

    output.register_hook(watch)
    return output


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "A second backward pass reached a paddle_tp op, whose state the first one freed, even "
        "with retain_graph=True. Add the losses up and call backward() once, or run forward again."
    )


@dataclass(frozen=True)
class _Rule:
    forward: Callable[..., Tensor]
    backward: Callable[..., Gradients]
    wanted: Sequence[bool]
    save_inputs: bool


@dataclass(frozen=True)
class _Slot:
    """What backward must know of an input, without keeping an activation alive."""

    shape: list[int]
    dtype: str
    parameter: Tensor | None

    def deliver(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or list(gradient.shape) != self.shape:
            got = None if gradient is None else gradient.shape
            raise RuntimeError(f"paddle_tp made a gradient of shape {got} for {self.shape}.")
        parameter = self.parameter
        if parameter is None or dtype_name(gradient) == self.dtype:
            return cast(gradient, self.dtype)
        if not hasattr(parameter, "main_grad"):
            return cast(gradient, self.dtype)
        # Going through autograd would round the float32 gradient to the parameter's dtype.
        if parameter.main_grad is None:
            parameter.main_grad = gradient
        else:
            parameter.main_grad.add_(cast(gradient, dtype_name(parameter.main_grad)))
        return None


class _Function(PyLayer):
    @staticmethod
    def forward(ctx: Any, rule: _Rule, *inputs: Tensor | None) -> Tensor:
        ctx.rule = rule
        ctx.slots = [
            None
            if x is None
            else _Slot(list(x.shape), dtype_name(x), x if is_eager_parameter(x) else None)
            for x in inputs
        ]
        if rule.save_inputs:
            present = [x for x in inputs if x is not None]
            ctx.save_for_backward(*present)
            ctx.versions = [(id(x), x.inplace_version) for x in present]
        with without_amp():
            return _distinct(rule.forward(*inputs), inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if paddle.is_grad_enabled():
            raise RuntimeError("paddle_tp ops have no second derivative: drop create_graph=True.")
        rule, ctx.rule = ctx.rule, None
        with without_amp():
            gradients = rule.backward(gradient, *(_saved(ctx) if rule.save_inputs else ()))
            return tuple(
                slot.deliver(result) if wanted else None
                for slot, wanted, result in zip(ctx.slots, rule.wanted, gradients, strict=True)
                if slot is not None
            )


def _saved(ctx: Any) -> list[Tensor | None]:
    saved = list(ctx.saved_tensor())
    for x, (identity, version) in zip(saved, ctx.versions, strict=True):
        if id(x) == identity and x.inplace_version != version:
            raise RuntimeError(
                f"An input of shape {list(x.shape)} was changed in place between a paddle_tp "
                "op's forward and backward passes. Change a copy of it instead."
            )
    return [None if slot is None else saved.pop(0) for slot in ctx.slots]


def _distinct(output: Tensor, inputs: Sequence[Tensor | None]) -> Tensor:
    """Paddle takes a returned input for an in-place op, and corrupts its other consumers."""
    if not any(output is x for x in inputs):
        return output
    if in_static_graph() or not len(output.shape) or 0 in output.shape:
        return paddle.assign(output)
    return output.contiguous().view(output.shape)


def _trace(rule: _Rule, inputs: Sequence[Tensor | None]) -> Tensor:
    def backward(gradient: Tensor, *saved: Tensor) -> list[Tensor | None]:
        values = iter(saved)
        again = [None if x is None else next(values) for x in inputs] if saved else []
        with without_amp():
            gradients = rule.backward(gradient, *again)
        return [
            _typed_like(result, x) if wanted else None
            for x, wanted, result in zip(inputs, rule.wanted, gradients, strict=True)
            if x is not None
        ]

    with without_amp():
        output = rule.forward(*(None if x is None else x.detach() for x in inputs))
    output.stop_gradient = True
    present = [x for x in inputs if x is not None]
    return trace_custom_gradient(output, present, backward, rule.save_inputs)


def _typed_like(gradient: Tensor, x: Tensor) -> Tensor:
    """A traced gradient must have its input's very type, down to which sizes are unknown."""
    gradient = paddle.assign(cast(gradient, dtype_name(x)))
    gradient.set_type(x.type())
    return gradient
