"""The row passes: from the loop's arrays to the kernels' pointers."""

import math
from typing import Any

from paddle_tp.kernels.cuda import divergence_kernels, softmax_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import blocks, launch, tile_for, vector
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.cuda.projection import Product
from paddle_tp.kernels.cuda.tiles import Head, Target
from paddle_tp.kernels.interface import (
    Array,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Statistics,
)


class RowPasses:
    """Raw logits are a projection's `Product`, or a plain array of logits that existed already."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def statistics(
        self, logits: Logits, labels: Array, class_weight: Array | None, extras: Extras
    ) -> Statistics:
        head, count = self._head(logits)
        wanted = (True, True, True, extras.total, extras.moment, extras.argmax)
        fields: list[Array] = [
            self.device.empty((count,), "float32") if on else None for on in wanted
        ]
        self._launch(
            softmax_kernels.statistics,
            count,
            head,
            count,
            vector(self.device, labels, count, "int64"),
            vector(self.device, class_weight if extras.total else None, head.width),
            *(vector(self.device, field, count) for field in fields),
        )
        return Statistics(*fields)

    def gradient(
        self, logits: Logits, labels: Array, class_weight: Array | None, terms: Coefficients
    ) -> Scaled:
        head, count = self._head(logits)
        result, target = self._target(logits, head, count)
        per_row = terms.max, terms.exp, terms.label, terms.total, terms.moment
        self._launch(
            softmax_kernels.gradient,
            count,
            head,
            target,
            count,
            vector(self.device, labels, count, "int64"),
            vector(self.device, None if terms.total is None else class_weight, head.width),
            *(vector(self.device, term, count) for term in per_row),
        )
        return result

    def divergence(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[Array, Array]:
        head, count = self._head(student.logits)
        terms = self.device.empty((count,), "float32"), self.device.empty((count,), "float32")
        pair = self._pair(student, teacher, kind)
        outputs = map(self.device.pointer, terms)
        self._launch(divergence_kernels.divergence, count, head, *pair, *outputs)
        return terms

    def divergence_gradient(
        self,
        student: Distribution,
        teacher: Distribution,
        kind: Divergence,
        student_term: Array,
        scale: Array,
    ) -> Scaled:
        head, count = self._head(student.logits)
        result, target = self._target(student.logits, head, count)
        self._launch(
            divergence_kernels.gradient,
            count,
            head,
            *self._pair(student, teacher, kind),
            target,
            vector(self.device, student_term, count),
            vector(self.device, scale, count),
            1.0 if kind.share == 1 else float(1 - kind.share),
        )
        return result

    def _launch(self, kernel: Any, count: int, head: Head, *arguments: Any) -> None:
        tile = tile_for(head.width)
        launch(self.device, kernel, blocks(count, tile[0]), head, *arguments, *tile)

    def _head(self, logits: Logits) -> tuple[Head, int]:
        """With the number of rows."""
        raw = logits.raw
        values = raw.values if isinstance(raw, Product) else raw
        count, columns = values.shape
        width = raw.projection.width if isinstance(raw, Product) else columns
        pointer = self.device.pointer(values)
        if columns > 1 and pointer.strides[1] != 1:
            raise ValueError(f"Each row of logits must be packed, got strides {pointer.strides}.")
        softcap, cooling = logits.transform.softcap, 1 / logits.transform.temperature
        inward, outward = (None, cooling) if softcap is None else (1 / softcap, softcap * cooling)
        bias = vector(self.device, logits.bias, width)
        head = Head(pointer, pointer.strides[0], width, columns, bias, inward, outward, cooling)
        return head, count

    def _target(self, logits: Logits, head: Head, count: int) -> tuple[Scaled, Target]:
        """The gradient overwrites the logits, unless that would round it for no matmul's sake."""
        device, raw = self.device, logits.raw
        units = peak = None
        if isinstance(raw, Product):
            values = raw.values
            if head.raw.dtype == "float16":
                units, peak = device.empty((count,), "float32"), raw.projection.weight_peak
        else:
            wide = head.raw.dtype == "float32"
            values = raw if wide else device.empty((count, head.columns), "float32")
        place = device.pointer(values)
        scaling = vector(device, units, count), vector(device, peak, 1)
        return Scaled(values, units), Target(place, place.strides[0], *scaling)

    def _pair(
        self, student: Distribution, teacher: Distribution, kind: Divergence
    ) -> tuple[Any, ...]:
        """The arguments that follow the student's head in both divergence kernels."""
        head, count = self._head(teacher.logits)
        per_row = student.max, student.log_sum, teacher.max, teacher.log_sum
        if kind.share in (0, 1):
            name = divergence_kernels.FORWARD if kind.share else divergence_kernels.REVERSE
            log_shares = 0.0, 0.0
        else:
            name = divergence_kernels.MIXTURE
            log_shares = math.log1p(-kind.share), math.log(kind.share)
        pointers = (vector(self.device, values, count) for values in per_row)
        return head, count, *pointers, log_shares, name.value
