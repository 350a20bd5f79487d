"""The back end made of stock Paddle ops: any device, any dtype, static graphs, no compiler."""

import math
import weakref
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import device_type, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import cast, contiguous, is_nonzero, narrow, pad, sum_dtype
from paddle_tp.kernels.divergences import Comparison, keep, weighted
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    GradientShapes,
    HeadGradients,
    Logits,
    Statistics,
)

TEMPORARIES = 5  # arrays of a chunk's size that a row pass holds at once, unless it is in place
# Below it, products turn denormal and slow a CPU's matmuls.
_SMALLEST_EXPONENT = {"float32": -50.0, "float64": -600.0}
_SMALLEST_ROW_SCALE = {"float32": 2.0**-40, "float64": 2.0**-100}  # over the label's term


def accurate_sum(x: Tensor, axis: int) -> Tensor:
    """Paddle's float32 sum on a CPU adds in sequence, and loses 1e-4 over a vocabulary."""
    if device_type(x) != "cpu":
        return x.sum(axis)
    if x.ndim == 2 and axis == 1 and not in_static_graph():  # spare it a float64 copy
        block = next((n for n in range(32, 7, -1) if x.shape[1] % n == 0), None)
        x = x if block is None else x.reshape([x.shape[0], -1, block]).sum(2)
    return cast(cast(x, "float64").sum(axis), dtype_name(x))


@dataclass(frozen=True)
class RowScaled:
    """The gradient `scale * values`. The matmuls apply the scale to their small operand."""

    values: Tensor  # [C, W]
    scale: Tensor  # [C, 1]


class PortableProjection:
    def __init__(self, weight: Tensor, transpose_y: bool, width: int, dtype: str) -> None:
        self.transpose_y = transpose_y
        self.axis = 0 if transpose_y else 1
        self.dtype = dtype
        self.weight = cast(contiguous(narrow(weight, self.axis, 0, width)), dtype)

    def logits(self, x: Tensor) -> Tensor:
        return paddle.matmul(x, self.weight, transpose_y=self.transpose_y)

    def input_gradient(self, gradient: Tensor | RowScaled) -> Tensor:
        if isinstance(gradient, RowScaled):
            product = self.input_gradient(gradient.values)
            return cast(product, dtype_name(gradient.scale)) * gradient.scale
        gradient = cast(gradient, self.dtype)
        return paddle.matmul(gradient, self.weight, transpose_y=not self.transpose_y)

    def weight_gradient(self, gradient: Tensor | RowScaled, x: Tensor) -> Tensor:
        if isinstance(gradient, RowScaled):
            x = cast(cast(x, dtype_name(gradient.scale)) * gradient.scale, self.dtype)
            gradient = gradient.values
        gradient = cast(gradient, self.dtype)
        left, right = (gradient, x) if self.transpose_y else (x, gradient)
        return paddle.matmul(left, right, transpose_x=True)

    def add_weight_gradient(self, total: Tensor, gradient: Tensor | RowScaled, x: Tensor) -> None:
        part = cast(self.weight_gradient(gradient, x), dtype_name(total))
        total.add_(pad(part, self.axis, total.shape[self.axis]))


class PortableAccumulator:
    def __init__(
        self, backend: "PortableBackend", projection: PortableProjection, shapes: GradientShapes
    ) -> None:
        self.backend, self.projection = backend, projection
        self.totals = HeadGradients(*(shape and backend.zeros(shape) for shape in shapes))

    def add(self, rows: Tensor, x: Tensor | None, gradient: Tensor | RowScaled) -> None:
        hidden, weight, bias = self.totals
        if hidden is not None:
            self.backend.put(hidden, rows, self.projection.input_gradient(gradient))
        if weight is not None:
            self.projection.add_weight_gradient(weight, gradient, x)
        if bias is not None:
            if isinstance(gradient, RowScaled):
                sums = paddle.matmul(gradient.scale, gradient.values, transpose_x=True)[0]
            else:
                sums = gradient.sum(0)
            bias.add_(pad(sums, 0, bias.shape[0]))

    def finish(self) -> HeadGradients:
        return self.totals


class PortableBackend:
    name = "portable"
    xp = paddle
    overlaps = False

    def __init__(self, dtype: str, device: str) -> None:
        self.device = device
        self.sum_dtype = sum_dtype(dtype)
        # CPUs have no half-precision matmul, and float16 lacks the range for a logit's gradient.
        native = dtype == "bfloat16" and device != "cpu"
        self.matmul_dtype = dtype if native else self.sum_dtype
        # While a chunk's logits live: the exponentials that replaced them, and their shift.
        self._kept: weakref.WeakKeyDictionary[Logits, tuple[Tensor, Tensor]]
        self._kept = weakref.WeakKeyDictionary()

    def with_float32_logits(self) -> "PortableBackend":
        return PortableBackend(self.sum_dtype, self.device)

    def from_tensor(self, tensor: Tensor) -> Tensor:
        return tensor

    def to_tensor(self, array: Tensor) -> Tensor:
        return array

    def chunk_tokens(self, width: int) -> int:
        budget = 2**27 if self.device == "cpu" else 2**31
        row_bytes = width * np.dtype(self.sum_dtype).itemsize
        return min(max(budget // row_bytes, 64 * TEMPORARIES), 4096)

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

    def put(self, matrix: Tensor, rows: Tensor, values: Tensor | RowScaled) -> None:
        if isinstance(values, RowScaled):
            values = values.values.multiply_(values.scale)
        paddle.scatter_(matrix, rows, pad(cast(values, self.sum_dtype), 1, matrix.shape[1]))

    def projection(self, weight: Tensor, transpose_y: bool, width: int) -> PortableProjection:
        return PortableProjection(weight, transpose_y, width, self.matmul_dtype)

    def accumulator(
        self, projection: PortableProjection, shapes: GradientShapes, counted: int | None = None
    ) -> PortableAccumulator:
        return PortableAccumulator(self, projection, shapes)

    def scores(self, logits: Logits) -> tuple[Tensor, Tensor | None]:
        """The scores, and with a softcap the tanh that they are a multiple of."""
        z = cast(logits.raw, self.sum_dtype)
        if logits.bias is not None:
            z = z + logits.bias
        softcap, temperature = logits.transform.softcap, logits.transform.temperature
        if softcap is None:
            return (z if temperature == 1 else z / self.scalar(temperature)), None
        tanh = paddle.tanh(z / self.scalar(softcap))
        return paddle.where(z <= -math.inf, z, tanh * self.scalar(softcap / temperature)), tanh

    def statistics(
        self, logits: Logits, labels: Tensor, class_weight: Tensor | None, extras: Extras
    ) -> Statistics:
        in_place = extras.last_read and _is_plain(logits) and not (extras.total or extras.moment)
        scores = self._scores_in_place(logits) if in_place else self.scores(logits)[0]
        label = _read(scores, labels.unsqueeze(1)).squeeze(1)
        total = argmax = moment = picked = None
        if logits.picks is not None:
            picked, scores = _read(scores, logits.picks), _without(scores, logits.picks)
        top = scores.max(1)
        if extras.total:
            total = accurate_sum(scores if class_weight is None else scores * class_weight, 1)
        if extras.argmax:
            argmax = scores.argmax(1).astype(self.sum_dtype)
        has_entries = ~(top <= -math.inf)
        shift = keep(paddle, has_entries, top).unsqueeze(1)
        if in_place:
            exp = scores.subtract_(shift).exp_()
            self._kept[logits] = exp, top
        else:
            scores = scores - shift
            exp = self._exp(scores) if extras.moment else scores.exp()
        if extras.moment:
            moment = accurate_sum(weighted(paddle, exp, scores), 1)
        total_exp = keep(paddle, has_entries, accurate_sum(exp, 1))
        return Statistics(top, total_exp, label, total, moment, argmax, picked)

    def gradient(
        self, logits: Logits, labels: Tensor, class_weight: Tensor | None, terms: Coefficients
    ) -> Tensor | RowScaled:
        if _is_plain(logits) and terms.total is None and terms.moment is None:
            return self._gradient_in_place(logits, labels, terms)
        scores, tanh = self.scores(logits)
        if logits.picks is not None:
            scores = _without(scores, logits.picks)
        scores = scores - terms.max.unsqueeze(1)
        exp = self._exp(scores)
        result = exp * terms.exp.unsqueeze(1)
        if terms.moment is not None:
            result = result + weighted(paddle, exp, scores) * terms.moment.unsqueeze(1)
        del scores, exp
        if terms.total is not None:
            total = terms.total.unsqueeze(1)
            result = result + (total if class_weight is None else total * class_weight)
        if logits.picks is None:
            result = _add(result, labels.unsqueeze(1), terms.label.unsqueeze(1))
        else:
            result = _add(result, logits.picks, terms.picked)
        return self._through_transform(result, logits, tanh)

    def _scores_in_place(self, logits: Logits) -> Tensor:
        z = cast(logits.raw, self.sum_dtype).contiguous()
        z = z if logits.bias is None else z.add_(logits.bias)
        if (temperature := logits.transform.temperature) == 1:
            return z
        return z.divide_(paddle.full([], temperature, self.sum_dtype))

    def _gradient_in_place(self, logits: Logits, labels: Tensor, terms: Coefficients) -> RowScaled:
        """The exponentials themselves, with the label's term divided by the row's scale."""
        if logits in self._kept:
            exp, top = self._kept.pop(logits)
            scale = terms.exp * self._exp(top - terms.max)
        else:
            exp = self._scores_in_place(logits).subtract_(terms.max.unsqueeze(1)).exp_()
            scale = terms.exp
        if self.device == "cpu":
            smallest = math.exp(max(_SMALLEST_EXPONENT[self.sum_dtype], -80))
            paddle.nn.functional.thresholded_relu_(exp, smallest)
        # A scale of 0 could not carry the label's term. One this small changes nothing else.
        least = terms.label * _SMALLEST_ROW_SCALE[self.sum_dtype]
        scale = paddle.where(scale.abs() < least.abs(), least, scale).unsqueeze(1)
        column, here = _columns(labels.unsqueeze(1), exp.shape[1])
        label = keep(paddle, here & is_nonzero(scale), terms.label.unsqueeze(1) / scale)
        rows = paddle.arange(exp.shape[0]).unsqueeze(1)
        exp.index_put_((rows, column), _read(exp, column) + label)
        return RowScaled(exp, scale / logits.transform.temperature)

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[Tensor, Tensor]:
        log_p, log_q = self._log_probs(student)[0], self._log_probs(teacher)[0]
        pair, zeros = (
            Comparison(paddle, self._exp, log_p, log_q, kind),
            paddle.zeros_like(student.max),
        )
        return (
            accurate_sum(pair.teacher_terms(), 1) if kind.share > 0 else zeros,
            accurate_sum(pair.student_terms(), 1) if kind.share < 1 else zeros,
        )

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: Tensor,
        scale: Tensor,
    ) -> Tensor:
        (log_p, tanh), log_q = self._log_probs(student), self._log_probs(teacher)[0]
        pair = Comparison(paddle, self._exp, log_p, log_q, kind)
        result = pair.gradient(student_term.unsqueeze(1), scale.unsqueeze(1))
        return self._through_transform(result, student.logits, tanh)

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
        return keep(paddle, ~(x < _SMALLEST_EXPONENT[self.sum_dtype]), x.exp())


def _is_plain(logits: Logits) -> bool:
    """Whether the row passes can work in place, which a static graph cannot."""
    return logits.transform.softcap is None and logits.picks is None and not in_static_graph()


def _columns(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Valid columns, with 0 for those that are elsewhere, and which are here."""
    here = (columns >= 0) & (columns < width)
    return keep(paddle, here, columns), here


def _read(matrix: Tensor, columns: Tensor) -> Tensor:
    columns, here = _columns(columns, matrix.shape[1])
    return keep(paddle, here, paddle.take_along_axis(matrix, columns, 1, broadcast=False))


def _add(matrix: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    columns, here = _columns(columns, matrix.shape[1])
    values = keep(paddle, here, values)
    # The shapes need no broadcast, but without it an eager call checks the columns on the host.
    broadcast = not in_static_graph()
    return paddle.put_along_axis(matrix, columns, values, 1, reduce="add", broadcast=broadcast)


def _without(scores: Tensor, columns: Tensor) -> Tensor:
    return _add(scores, columns, paddle.full(columns.shape, -math.inf, scores.dtype))
