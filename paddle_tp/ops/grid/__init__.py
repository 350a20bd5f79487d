"""Ops on a 2D or 3D grid. Each takes the `Layout` of its input, and this rank's blocks."""

from paddle_tp.ops.grid.features import add_vector, layer_norm, multiply_vector, rms_norm, sum_over
from paddle_tp.ops.grid.losses import cross_entropy, linear_cross_entropy, linear_log_probs
from paddle_tp.ops.grid.products import linear, matmul

__all__ = [
    "add_vector",
    "cross_entropy",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "matmul",
    "multiply_vector",
    "rms_norm",
    "sum_over",
]
