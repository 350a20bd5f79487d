"""The host's time for one hand-written gradient, beside a bare PyLayer and a plain op.

    python scripts/benchmark_autograd.py

The tensors are tiny, so this is the fixed cost of a call: forward and backward, in microseconds.
"""

import time
import timeit
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from paddle_tp._paddle.autograd import custom_gradient

CALLS, ROUNDS = 500, 9


class BareSum(PyLayer):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.count = len(inputs)
        return plain_sum(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return (gradient,) * ctx.count


def plain_sum(*inputs: Tensor) -> Tensor:
    return paddle.add_n(list(inputs))


def our_sum(*inputs: Tensor) -> Tensor:
    count = len(inputs)
    return custom_gradient(plain_sum, lambda gradient: [gradient] * count, inputs)


def microseconds(function: Callable[..., Tensor], count: int) -> float:
    inputs = [paddle.to_tensor([1.0], stop_gradient=False) for _ in range(count)]
    timer = timeit.Timer(lambda: function(*inputs).backward(), timer=time.process_time)
    return min(timer.repeat(ROUNDS, CALLS)) / CALLS * 1e6


def main() -> None:
    print("| Inputs with a gradient | Plain op | Bare PyLayer | paddle_tp |\n|---|---|---|---|")
    for count in (1, 2, 3):
        times = [microseconds(each, count) for each in (plain_sum, BareSum.apply, our_sum)]
        print(f"| {count} | " + " | ".join(f"{each:.0f}" for each in times) + " |")


if __name__ == "__main__":
    main()
