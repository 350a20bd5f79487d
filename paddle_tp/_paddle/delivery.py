"""How a hand-written gradient reaches its input: through autograd, or straight into `main_grad`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from paddle import Tensor

from paddle_tp._overrides.data_parallel import data_parallel_averages
from paddle_tp._paddle.modes import dtype_name, is_eager_parameter, without_amp
from paddle_tp._paddle.tensors import HALVES, cast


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


@dataclass(frozen=True)
class Destination:
    """What backward must know of an input, without keeping an activation alive."""

    shape: list[int]
    dtype: str
    owner: Tensor | None  # the input itself, if its gradient may go straight into `main_grad`

    @classmethod
    def of(cls, x: Tensor) -> "Destination":
        return cls(list(x.shape), dtype_name(x), x if _takes_main_grad(x) else None)

    def check(self, gradient: Tensor | DeferredGradient | None) -> None:
        if gradient is None or list(gradient.shape) != self.shape:
            got = None if gradient is None else gradient.shape
            raise RuntimeError(f"paddle_tp made a gradient of shape {got} for {self.shape}.")

    def deliver(self, gradient: Tensor | DeferredGradient, accumulating: bool) -> Tensor | None:
        """What to hand to autograd. `accumulating` is false under `paddle.grad`.

        Autograd would round a float32 gradient to a half-precision parameter's dtype, on its way
        to fleet's hook that adds it to `main_grad`. So it is added here, and autograd gets None.
        """
        if not isinstance(gradient, DeferredGradient) and dtype_name(gradient) == self.dtype:
            return gradient
        with without_amp():
            if self.owner is None or not accumulating:
                return _as_tensor(gradient, self.dtype)
            _add_to_main_grad(self.owner, gradient)
        return None


def _add_to_main_grad(parameter: Tensor, gradient: Tensor | DeferredGradient) -> None:
    if (total := parameter.main_grad) is None:
        parameter.main_grad = _as_tensor(gradient, "float32").contiguous()
        return
    dtype = dtype_name(total)
    if isinstance(gradient, DeferredGradient) and dtype == "float32" and total.is_contiguous():
        gradient.add_to(total)
    else:
        total.add_(_as_tensor(gradient, dtype))


def _as_tensor(gradient: Tensor | DeferredGradient, dtype: str) -> Tensor:
    if isinstance(gradient, DeferredGradient):
        return gradient.to_tensor(dtype)
    return cast(gradient, dtype)


def _takes_main_grad(x: Tensor) -> bool:
    """Whether adding to `x.main_grad` is all that autograd would do with the gradient."""
    if not (is_eager_parameter(x) and hasattr(x, "main_grad")):
        return False
    if hooks := _count_hooks(x):
        return hooks == 1  # that of fleet's MixPrecisionLayer; any other must see the gradient
    if dtype_name(x) in HALVES and data_parallel_averages(x):
        raise ValueError(
            f"{x.name} has a main_grad that was set by hand. DataParallel would not average it. "
            "Run the step under no_sync() and then call fleet's fused_allreduce_gradients, or "
            "delete main_grad."
        )
    return dtype_name(x) in HALVES


def _count_hooks(parameter: Tensor) -> int:
    """How many gradient hooks it was ever given. Paddle does not list them, but numbers them."""
    number: int = parameter._register_grad_hook(lambda gradient: None)
    parameter._remove_grad_hook(number)
    own = getattr(parameter, "paddle_tp_own_hooks", 0)
    own = own if own <= number else 0  # a change of dtype starts the numbers again
    parameter.paddle_tp_own_hooks = own + 1
    return number - own
