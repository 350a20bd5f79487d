"""What a cross entropy can report besides its loss, from the statistics of the same row pass."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, without_amp
from paddle_tp._paddle.tensors import sum_dtype
from paddle_tp.head.core.objectives import MetricRows, named
from paddle_tp.head.inputs.plan import Plan
from paddle_tp.head.traced import TracedTokens
from paddle_tp.kernels.interface import Array
from paddle_tp.kernels.portable import accurate_sum


@dataclass(frozen=True)
class Metrics:
    """Tensors without gradients, the same on every rank. Nothing is read to the host for them.

    The means are plain: each token that counts has weight 1. They are 0 if no token counts.

    Attributes:
        tokens: how many tokens count, as an int64 scalar.
        accuracy: the share of them whose likeliest id is their label.
        entropy: the mean entropy of their softmaxes, in nats.
        prediction: int64, of the labels' shape. It is the likeliest id, the lowest in a tie, or
            `ignore_index` where a token does not count.
    """

    tokens: Tensor
    accuracy: Tensor
    entropy: Tensor
    prediction: Tensor


def eager_metrics(plan: Plan, results: Array) -> Metrics:
    count = paddle.full([], len(plan.tokens.rows), "int64")
    with without_amp():
        prediction = predicted_ids(plan, results, MetricRows._fields.index("prediction"))
        if not len(plan.tokens.rows):
            zero = paddle.zeros([], sum_dtype(dtype_name(plan.heads[0].hidden)))
            return Metrics(count, zero, zero.clone(), prediction)
        row = named(MetricRows, plan.backend.to_tensor(results))
        right = row.prediction.astype("int64") == as_tensor(plan, plan.tokens.labels)
        return _means(count, right, row.entropy, prediction)


def traced_metrics(tokens: TracedTokens, results: Tensor) -> Metrics:
    row = named(MetricRows, results.detach())
    right = (row.prediction.astype("int64") == tokens.labels) & tokens.counts
    count = tokens.counts.astype("int64").sum()
    return _means(count, right, tokens.counted(row.entropy), tokens.ids(row.prediction))


def predicted_ids(plan: Plan, results: Array, row: int) -> Tensor:
    """That row of the results in the labels' shape, with `ignore_index` for the other tokens."""
    ids = paddle.full(plan.shape, plan.options.counting.ignore_index, "int64")
    if not len(plan.tokens.rows):
        return ids
    found = plan.backend.to_tensor(results)[row].astype("int64")
    rows = as_tensor(plan, plan.tokens.rows)
    return paddle.scatter(ids.reshape([-1]), rows, found).reshape(plan.shape)


def as_tensor(plan: Plan, values: np.ndarray) -> Tensor:
    """Through the back end, whose uploads do not wait for the device."""
    return plan.backend.to_tensor(plan.backend.upload(values))


def _means(count: Tensor, right: Tensor, entropy: Tensor, prediction: Tensor) -> Metrics:
    divisor = count.astype(entropy.dtype).clip(min=1)
    accuracy = right.astype("int64").sum().astype(entropy.dtype) / divisor
    return Metrics(count, accuracy, accurate_sum(entropy, 0) / divisor, prediction)
