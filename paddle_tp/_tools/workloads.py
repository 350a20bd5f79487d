"""The steps that `paddle-tp bench` measures, on Paddle's current device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_tp as tp
from paddle_tp._paddle.devices import DeviceMemory, synchronize
from paddle_tp._paddle.modes import device_type, has_data
from paddle_tp._paddle.tensors import cast
from paddle_tp._tools.launch import Report
from paddle_tp._tools.measure import HostMemory, Problem, Workload, cpu_floor, keep_best, measure
from paddle_tp.kernels.select import select_backend
from paddle_tp.ops.matmul import linear, widen

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def training_step(
    loss: Loss, problem: Problem, dtype: str = "float32", trained: Sequence[bool] = (True, True)
) -> Workload:
    """Forward, and backward if `trained` says so of the hidden states or the weight."""
    inputs = [upload(problem.hidden, dtype), upload(problem.weight, dtype)]
    labels = paddle.to_tensor(problem.labels)
    for x, on in zip(inputs, trained, strict=True):
        x.stop_gradient = not on

    def run(tokens: slice = slice(None)) -> None:
        hidden = inputs[0] if tokens.stop is None else inputs[0][tokens].detach()
        hidden.stop_gradient = not trained[0]
        result = loss(hidden, inputs[1], labels[tokens])
        if not result.stop_gradient:
            result.backward()
        for x in inputs:
            x.clear_gradient(False)
        synchronize()

    run(slice(1))  # loads libraries, which are no part of a step's memory
    sizes = (x.size * x.element_size() for x in inputs if not x.stop_gradient)
    return Workload(run, int(sum(sizes)))


def saved_bytes(function: Callable[..., Any], *inputs: Tensor) -> int:
    """The bytes that a call's ops save for backward, apart from parameters."""
    saved = {}

    def pack(x: Tensor) -> Tensor:
        if x is not None and not x.persistable and has_data(x):
            saved[x.data_ptr()] = x.size * x.element_size()
        return x

    with paddle.autograd.saved_tensors_hooks(pack, lambda x: x):
        function(*inputs)
    return int(sum(saved.values()))


def upload(array: np.ndarray, dtype: str = "float32") -> Tensor:
    return cast(paddle.to_tensor(array), dtype)


def unfused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    logits = linear(hidden, weight, None, transpose_y=True)
    wide = widen(logits)
    return paddle.nn.functional.cross_entropy(wide, labels)


def job(settings: dict[str, Any], report: Report) -> None:
    """The contenders in `names` take turns, since a machine's speed drifts."""
    problem = Problem.random(settings["tokens"], settings["hidden"], settings["vocab"])
    dtype, device = settings["dtype"], device_type()
    backend = select_backend(None, dtype, device).name

    def fused(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return tp.linear_cross_entropy(hidden, weight, labels, transpose_y=True, backend=backend)

    def workload(name: str) -> Workload:
        if name == "floor":
            return (cpu_floor if device == "cpu" else _device_floor)(problem, dtype)
        return training_step(fused if name == "paddle_tp" else unfused, problem, dtype)

    steps = {name: workload(name) for name in settings["names"]}
    results: dict[str, dict[str, float]] = {name: {} for name in steps}
    memory = HostMemory() if device == "cpu" else DeviceMemory()
    for _ in range(settings["rounds"]):
        for name, step in steps.items():
            keep_best(results[name], measure(step, 1, memory))
    report({"results": results, "backend": backend, "device": device})


def _device_floor(problem: Problem, dtype: str) -> Workload:
    x, weight = upload(problem.hidden, dtype), upload(problem.weight, dtype)

    def run() -> None:
        logits = paddle.matmul(x, weight, transpose_y=True)
        paddle.matmul(logits, weight)
        paddle.matmul(logits, x, transpose_x=True)
        synchronize()

    run()
    return Workload(run, 0)
