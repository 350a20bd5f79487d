"""The back end made of stock Paddle ops: any device, any dtype, static graphs, no compiler."""

import math

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import device_type, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import cast, contiguous, is_nonzero, narrow, pad
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Statistics,
)

_TEMPORARIES = 5  # arrays of a chunk's size that a row pass holds at once
# Below it, products turn denormal and slow a CPU's matmuls.
_SMALLEST_EXPONENT = {"float32": -50.0, "float64": -600.0}


def accurate_sum(x: Tensor, axis: int) -> Tensor:
    """Paddle's float32 sum on a CPU adds in sequence, and loses 1e-4 over a vocabulary."""
    if device_type(x) != "cpu":
        return x.sum(axis)
    return cast(cast(x, "float64").sum(axis), dtype_name(x))


class PortableBackend:
    name = "portable"
    xp = paddle
    overlaps = False

    def __init__(self, dtype: str, device: str) -> None:
        self.device = device
        self.sum_dtype = "float64" if dtype == "float64" else "float32"
        # CPUs have no half-precision matmul, and float16 lacks the range for a logit's gradient.
        native = dtype == "bfloat16" and device != "cpu"
        self.matmul_dtype = dtype if native else self.sum_dtype

    def from_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def to_tensor(self, array: Tensor) -> Tensor:
        return array

    def chunk_tokens(self, width: int) -> int:
        budget = 2**27 if self.device == "cpu" else 2**31
        row_bytes = width * np.dtype(self.sum_dtype).itemsize * _TEMPORARIES
        return min(max(budget // row_bytes, 64), 4096)

    def upload(self, values: np.ndarray) -> Tensor:
        dtype = "int64" if values.dtype.kind == "i" else self.sum_dtype
        return paddle.to_tensor(values.astype(dtype))

    def scalar(self, value: float) -> Tensor | float:
        # A static graph rounds Python numbers to float32.
        exact = self.sum_dtype == "float64" and in_static_graph()
        return paddle.full([], value, "float64") if exact else value

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return paddle.zeros(shape, self.sum_dtype)

    def take(self, matrix: Tensor, rows: Tensor) -> Tensor:
        # Unlike `gather`, `embedding` has a CPU kernel for float16.
        return cast(paddle.nn.functional.embedding(rows, matrix), self.matmul_dtype)

    def put(self, matrix: Tensor, rows: Tensor, values: Tensor) -> None:
        paddle.scatter_(matrix, rows, pad(cast(values, self.sum_dtype), 1, matrix.shape[1]))

    def projection(self, weight: Tensor, transpose_y: bool, width: int) -> "PortableProjection":
        return PortableProjection(weight, transpose_y, width, self.matmul_dtype)

    def add_bias_gradient(self, total: Tensor, gradient: Tensor) -> None:
        total.add_(pad(gradient.sum(0), 0, total.shape[0]))

    def scores(self, logits: Logits) -> tuple[Tensor, Tensor | None]:
        """The scores, and with a softcap the tanh that they are a multiple of."""
        z = cast(logits.raw, self.sum_dtype)
        if logits.bias is not None:
            z = z + logits.bias
        softcap, temperature = logits.transform.softcap, logits.transform.temperature
        if softcap is None:
            return (z if temperature == 1 else z / self.scalar(temperature)), None
        tanh = paddle.tanh(z / self.scalar(softcap))
        return tanh * self.scalar(softcap / temperature), tanh

    def statistics(
        self, logits: Logits, labels: Tensor, class_weight: Tensor | None, extras: Extras
    ) -> Statistics:
        scores = self.scores(logits)[0]
        top = scores.max(1)
        column, here = _label_column(labels, scores.shape[1])
        label = _keep(here, paddle.take_along_axis(scores, column, 1, broadcast=False))
        total = argmax = moment = None
        if extras.total:
            total = accurate_sum(scores if class_weight is None else scores * class_weight, 1)
        if extras.argmax:
            argmax = scores.argmax(1).astype(self.sum_dtype)
        scores = scores - _keep(top != -math.inf, top).unsqueeze(1)
        exp = self._exp(scores) if extras.moment else scores.exp()
        if extras.moment:
            moment = accurate_sum(_weighted(exp, scores), 1)
        return Statistics(top, accurate_sum(exp, 1), label.squeeze(1), total, moment, argmax)

    def gradient(
        self, logits: Logits, labels: Tensor, class_weight: Tensor | None, terms: Coefficients
    ) -> Tensor:
        scores, tanh = self.scores(logits)
        scores = scores - terms.max.unsqueeze(1)
        exp = self._exp(scores)
        result = exp * terms.exp.unsqueeze(1)
        if terms.moment is not None:
            result = result + _weighted(exp, scores) * terms.moment.unsqueeze(1)
        del scores, exp
        if terms.total is not None:
            total = terms.total.unsqueeze(1)
            result = result + (total if class_weight is None else total * class_weight)
        column, here = _label_column(labels, result.shape[1])
        label = _keep(here, terms.label.unsqueeze(1))
        result = paddle.put_along_axis(result, column, label, 1, reduce="add", broadcast=False)
        return self._through_transform(result, logits, tanh)

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[Tensor, Tensor]:
        log_p, log_q = self._log_probs(student)[0], self._log_probs(teacher)[0]
        log_r = _log_reference(log_p, log_q, kind)

        def term(log: Tensor, needed: bool) -> Tensor:
            if not needed:
                return paddle.zeros_like(student.max)
            return accurate_sum(_weighted(self._exp(log), log - log_r), 1)

        return term(log_q, kind.share > 0), term(log_p, kind.share < 1)

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: Tensor,
        scale: Tensor,
    ) -> Tensor:
        (log_p, tanh), log_q = self._log_probs(student), self._log_probs(teacher)[0]
        if kind.share == 1:
            result = self._exp(log_p) - self._exp(log_q)
        else:
            excess = log_p - _log_reference(log_p, log_q, kind) - student_term.unsqueeze(1)
            result = _weighted(self._exp(log_p), excess)
            scale = scale * (1 - kind.share)
        return self._through_transform(result * scale.unsqueeze(1), student.logits, tanh)

    def _through_transform(self, gradient: Tensor, logits: Logits, tanh: Tensor | None) -> Tensor:
        if tanh is not None:
            gradient = gradient * (1 - tanh * tanh)
        temperature = logits.transform.temperature
        return gradient if temperature == 1 else gradient / self.scalar(temperature)

    def _log_probs(self, distribution: Distribution) -> tuple[Tensor, Tensor | None]:
        scores, tanh = self.scores(distribution.logits)
        return scores - distribution.max.unsqueeze(1) - distribution.log_sum.unsqueeze(1), tanh

    def _exp(self, x: Tensor) -> Tensor:
        """With an exact 0 for -inf, which not every CPU build of Paddle gives."""
        if self.device != "cpu":
            return x.exp()
        return _keep(~(x < _SMALLEST_EXPONENT[self.sum_dtype]), x.exp())


class PortableProjection:
    def __init__(self, weight: Tensor, transpose_y: bool, width: int, dtype: str) -> None:
        self.transpose_y = transpose_y
        self.axis = 0 if transpose_y else 1
        self.dtype = dtype
        self.weight = cast(contiguous(narrow(weight, self.axis, 0, width)), dtype)

    def logits(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=self.transpose_y)

    def input_gradient(self, gradient: Tensor) -> Tensor:
        gradient = cast(gradient, self.dtype)
        return paddle.matmul(gradient, self.weight, transpose_y=not self.transpose_y)

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        gradient = cast(gradient, self.dtype)
        left, right = (gradient, x) if self.transpose_y else (x, gradient)
        return paddle.matmul(left, right, transpose_x=True)

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, x: Tensor) -> None:
        part = cast(self.weight_gradient(gradient, x), dtype_name(total))
        total.add_(pad(part, self.axis, total.shape[self.axis]))


def _keep(condition: Tensor, x: Tensor) -> Tensor:
    return paddle.where(condition, x, paddle.zeros_like(x))


def _weighted(probability: Tensor, x: Tensor) -> Tensor:
    """probability * x, where 0 * inf is 0: a bias of -inf rules an entry out."""
    return _keep(is_nonzero(probability), probability * x)


def _label_column(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    labels = labels.unsqueeze(1)
    here = (labels >= 0) & (labels < width)
    return _keep(here, labels), here


def _log_reference(log_p: Tensor, log_q: Tensor, kind: Divergence) -> Tensor:
    if kind.share in (0, 1):
        return log_p if kind.share == 1 else log_q
    a, b = log_q + math.log(kind.share), log_p + math.log1p(-kind.share)
    return paddle.maximum(a, b) + paddle.log1p(paddle.exp(-paddle.abs(a - b)))
