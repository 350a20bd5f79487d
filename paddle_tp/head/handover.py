"""From the chunk loop's gradients to those that autograd receives: scale, sum over ranks, cast."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from paddle import Tensor

from paddle_tp._paddle.delivery import DeferredGradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type, dtype_name
from paddle_tp._paddle.tensors import cast, sum_dtype
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import transport
from paddle_tp.head.inputs.plan import Plan
from paddle_tp.kernels.interface import Array
from paddle_tp.kernels.select import PaddleBackend


@runtime_checkable
class Unscaled(Protocol):
    """What a back end on Paddle's tensors may return in place of a gradient's array.

    `factors` holds one for the whole matrix, or one for each row.
    """

    def complete(self) -> None:
        """Run the matmul that it has put off, if any."""

    def scaled(self, factors: Tensor | None, dtype: str) -> Tensor:
        """Scale and cast it in one pass, which uses it up."""

    def add_to(self, total: Tensor, factors: Tensor | None) -> None:
        """Scale it and add it to `total` in one pass, which uses it up."""


@dataclass(frozen=True)
class _ScaledOnDelivery(DeferredGradient):
    shape: list[int]
    gradient: Unscaled
    factors: Tensor | None

    def to_tensor(self, dtype: str) -> Tensor:
        return self.gradient.scaled(self.factors, dtype)

    def add_to(self, total: Tensor) -> None:
        self.gradient.add_to(total, self.factors)


@dataclass(frozen=True)
class Handover:
    """What backward must know to finish a call's gradients. It keeps no input alive."""

    backend: PaddleBackend
    shapes: list[list[int] | None]  # of the inputs; hidden's is the first
    group: Group | None  # that over which the hidden gradient is summed
    slices: list[int] | None
    dtype: str  # hidden's
    travelling_dtype: str

    @classmethod
    def of(cls, plan: Plan) -> "Handover":
        head = plan.heads[0]
        shapes = [None if x is None else list(x.shape) for h in plan.heads for x in h.tensors]
        dtype = dtype_name(head.hidden)
        # Any back end on a GPU sums in bfloat16, so the ranks agree on the message even if one of
        # them fell back to the portable back end.
        on_gpu = plan.backend.name == "cuda" or device_type(head.hidden) == "gpu"
        travelling = dtype if dtype == "bfloat16" and on_gpu else sum_dtype(dtype)
        group = None if head.stored else plan.group
        return cls(plan.backend, shapes, group, plan.slices, dtype, travelling)

    def keep(self, gradients: Sequence[Array | None]) -> list[Array | None]:
        """The gradients, to be held until backward. A matmul waits only if it will hide a sum."""
        if self.group is None or gradients[0] is None:
            _complete(gradients)
        return list(gradients)

    def finish(
        self, gradients: Sequence[Array | None], factors: Tensor | None = None
    ) -> list[Tensor | DeferredGradient | None]:
        """One for each input. `factors` is [1], or [tokens] if only hidden has a gradient."""
        hidden, *others = gradients
        pending = ready(None) if hidden is None else self._start_sum(hidden, factors)
        _complete(others)
        results = [
            None if gradient is None else self._parameter(gradient, shape, factors)
            for gradient, shape in zip(others, self.shapes[1:], strict=False)
        ]
        return [pending.wait(), *results] + [None] * (len(self.shapes) - len(gradients))

    def _start_sum(self, gradient: Array, factors: Tensor | None) -> Pending[Tensor]:
        shape, group = self.shapes[0], self.group
        assert shape is not None
        if isinstance(gradient, Unscaled):
            share = gradient.scaled(factors, self.dtype if group is None else self.travelling_dtype)
        else:
            share = self._scale(gradient, factors)
        if group is None:
            return ready(share.reshape(shape))
        share = cast(share, self.travelling_dtype)
        if self.slices:
            share = share.reshape([sum(self.slices), *shape[1:]])
            total = transport.start_reduce_scatter(share, group, 0, self.slices)
        else:
            total = transport.start_all_reduce(share, group, overwrite=True)
        return total.then(lambda x: x.reshape(shape))

    def _parameter(
        self, gradient: Array, shape: list[int] | None, factors: Tensor | None
    ) -> Tensor | DeferredGradient:
        assert shape is not None
        if isinstance(gradient, Unscaled):
            return _ScaledOnDelivery(shape, gradient, factors)
        return self._scale(gradient, factors)

    def _scale(self, array: Array, factors: Tensor | None) -> Tensor:
        """In place."""
        gradient = self.backend.to_tensor(array)
        if factors is None or 0 in gradient.shape:
            return gradient
        if factors.shape[0] > 1:
            return gradient.multiply_(factors.unsqueeze(1))
        if self.backend.name == "cuda" or device_type(factors) != "cpu":
            return gradient.multiply_(factors)  # reading the number would stall the device
        return gradient if (factor := factors.item()) == 1 else gradient.scale_(factor)


def _complete(gradients: Sequence[Array | None]) -> None:
    for gradient in gradients:
        if isinstance(gradient, Unscaled):
            gradient.complete()
