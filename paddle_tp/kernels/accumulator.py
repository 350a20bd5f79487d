"""A call's gradients as plain sums of matmuls. Imports no framework."""

from typing import Any

from paddle_tp.kernels.interface import Array, GradientShapes, HeadGradients


class MatmulAccumulator:
    """For a projection with `input_gradient` and `add_weight_gradient`."""

    def __init__(self, backend: Any, projection: Any, shapes: GradientShapes) -> None:
        self.backend, self.projection = backend, projection
        self.totals = HeadGradients(*(shape and backend.zeros(shape) for shape in shapes))

    def add(self, rows: Array, x: Array | None, gradient: Array) -> None:
        hidden, weight, bias = self.totals
        if hidden is not None:
            self.backend.put(hidden, rows, self.projection.input_gradient(gradient))
        if weight is not None:
            self.projection.add_weight_gradient(weight, gradient, x)
        if bias is not None:
            self.backend.add_bias_gradient(bias, gradient)

    def finish(self) -> HeadGradients:
        return self.totals
