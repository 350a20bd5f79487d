"""A tiny head through every kernel and matmul of a back end, held against the portable one."""

import numpy as np
import paddle

from paddle_tp._paddle.modes import device_type, without_amp
from paddle_tp._paddle.tensors import to_host
from paddle_tp.kernels.interface import (
    Array,
    Backend,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Transform,
)
from paddle_tp.kernels.portable import PortableBackend

_TOKENS, _HIDDEN, _PADDING = 4, 16, 16
# (loss, transpose_y, width). The first is wide enough to run the code that real vocabularies run.
_CASES = (("cross entropy", False, 4144), ("distillation", True, 48))
# Of a result's largest entry. Paddle may run float32 matmuls in TF32, which rounds as float16.
_TOLERANCE = {"float32": 2**-8, "float16": 2**-8, "bfloat16": 2**-6}


def difference(backend: Backend, dtype: str) -> str | None:
    """What `backend`, whose arrays are Paddle's, gets wrong for inputs of `dtype`, or None."""
    with paddle.no_grad(), without_amp():
        expected = _results(PortableBackend("float32", device_type()), "float32")
        actual = _results(backend, dtype)
    for name, right in expected.items():
        error = np.abs(actual[name] - right).max() / np.abs(right).max()
        if not error <= _TOLERANCE[dtype]:
            return f"its {name} differs from the portable back end's by {error:.2g} of its size"
    return None


def _results(backend: Backend, dtype: str) -> dict[str, np.ndarray]:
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
        logits = Logits(projection.logits(x), bias, Transform())
        if loss == "cross entropy":
            row = backend.statistics(logits, labels, None, Extras())
            results |= {"maximum": row.max, "normaliser": row.sum, "label's score": row.label}
            terms = Coefficients(row.max, scale / row.sum, -scale)
            gradient = backend.gradient(logits, labels, None, terms)
        else:
            other = Logits(projection.logits(exact(_TOKENS, _HIDDEN)), None, Transform(3.0, 0.5))
            pair = distribution(logits), distribution(other), Divergence(0.25)
            results["divergence"] = term = backend.divergence(*pair)[1]
            gradient = backend.divergence_gradient(*pair, term, scale)
        dx, dw, db = map(backend.zeros, (tuple(hidden.shape), shape, (columns,)))
        backend.put(dx, rows, projection.input_gradient(gradient))
        for _ in range(2):  # the second must add to the first
            projection.add_weight_gradient(dw, gradient, x)
            backend.add_bias_gradient(db, gradient)
        gradients = {"hidden": dx, "weight": dw, "bias": db}
        results |= {f"{name} gradient of {loss}": value for name, value in gradients.items()}
    return {name: to_host(value, "float64") for name, value in results.items()}
