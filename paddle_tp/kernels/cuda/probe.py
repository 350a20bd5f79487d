"""A tiny head through a back end's row passes and matmuls, held against the portable one."""

from typing import Any

import numpy as np
import paddle

from paddle_tp._paddle.modes import device_type, is_tensor, without_amp
from paddle_tp._paddle.tensors import to_host
from paddle_tp.kernels.interface import (
    Array,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    GradientShapes,
    Logits,
    OnePassBackend,
    SoftmaxTerms,
    Statistics,
    Transform,
)
from paddle_tp.kernels.portable import PortableBackend

_TOKENS, _HIDDEN, _PADDING = 4, 16, 16
# (loss, transpose_y, width). The first is wide enough to run the code that real vocabularies run.
_CASES = (("cross entropy", False, 4144), ("distillation", True, 48))
# Of a result's largest entry. Paddle may run float32 matmuls in TF32, which rounds as float16.
_TOLERANCE = {"float32": 2**-8, "float16": 2**-8, "bfloat16": 2**-6}


def difference(backend: Any, dtype: str) -> str | None:
    """What the CUDA `backend` gets wrong for inputs of `dtype`, or None."""
    with paddle.no_grad(), without_amp():
        expected = _results(PortableBackend("float32", device_type()), "float32")
        actual = _results(backend, dtype)
    for name, right in expected.items():
        error = np.abs(actual[name] - right).max() / np.abs(right).max()
        if not error <= _TOLERANCE[dtype]:
            return f"its {name} differs from the portable back end's by {error:.2g} of its size"
    return None


def _results(backend: Any, dtype: str) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)  # not Paddle's generator, whose state is the user's

    def exact(*shape: int) -> Array:
        """Values whose logits every dtype holds without rounding."""
        return backend.upload(rng.integers(-3, 4, shape) / 4).astype(dtype)

    hidden, rows = exact(_TOKENS + 2, _HIDDEN), backend.upload(np.arange(_TOKENS + 2))[2:]
    labels = backend.upload(np.array([0, 4143, -1, 7]))
    scale = backend.upload(rng.uniform(1e-5, 2e-5, _TOKENS))
    x = backend.take(hidden, rows)
    results: dict[str, Array] = {}

    def distribution(logits: Logits) -> Distribution:
        row = backend.statistics(logits, labels, None, Extras())
        return Distribution(logits, row.max, backend.xp.log(row.sum))

    for loss, transpose_y, width in _CASES:
        columns, bias = width + _PADDING, backend.upload(rng.normal(size=width))
        shape = (columns, _HIDDEN) if transpose_y else (_HIDDEN, columns)
        projection = backend.projection(exact(*shape), transpose_y, width)
        shapes = GradientShapes(tuple(hidden.shape), shape, (columns,))
        accumulator = backend.accumulator(projection, shapes)
        for one_pass in (False, isinstance(backend, OnePassBackend)):  # the second adds to dW
            logits = Logits(projection.logits(x), bias, Transform())
            if loss == "distillation":
                raw = projection.logits(exact(_TOKENS, _HIDDEN))
                other = Logits(raw, None, Transform(3.0, 0.5))
                pair = distribution(logits), distribution(other), Divergence(0.25)
                results["divergence"] = term = backend.divergence(*pair)[1]
                gradient = backend.divergence_gradient(*pair, term, scale)
            else:
                row, gradient = _cross_entropy(backend, logits, labels, scale, one_pass)
                results |= {"maximum": row.max, "normaliser": row.sum, "label's score": row.label}
            accumulator.add(rows, x, gradient)
        for name, value in accumulator.finish()._asdict().items():
            finished = value if is_tensor(value) else value.scaled(None, "float32")
            results[f"{name} gradient of {loss}"] = finished
    return {name: to_host(value, "float64") for name, value in results.items()}


def _cross_entropy(
    backend: Any, logits: Logits, labels: Array, scale: Array, one_pass: bool
) -> tuple[Statistics, Array]:
    if one_pass:
        terms = SoftmaxTerms(scale, None, -scale, None)
        return backend.statistics_and_gradient(logits, labels, None, Extras(), terms)
    row = backend.statistics(logits, labels, None, Extras())
    coefficients = Coefficients(row.max, scale / row.sum, -scale)
    return row, backend.gradient(logits, labels, None, coefficients)
