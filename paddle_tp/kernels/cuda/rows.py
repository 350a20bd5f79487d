"""The row passes: from the loop's arrays to the kernels' pointers."""

import math
from typing import Any

from paddle_tp.kernels.cuda import divergence_kernels, picks, softmax_kernels
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.launch import LONG, Tile, blocks, launch, packed, tile_for
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.cuda.projection import Product
from paddle_tp.kernels.cuda.tiles import RawChunk, Target
from paddle_tp.kernels.interface import (
    Array,
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    SoftmaxTerms,
    Statistics,
)


class CudaRowPasses:
    """Raw logits are a projection's `Product`, or a plain array of logits that existed already."""

    long_tile = LONG

    def __init__(self, device: Device) -> None:
        self.device = device

    def statistics(
        self, logits: Logits, labels: Array, class_weight: Array | None, extras: Extras
    ) -> Statistics:
        head, count = self._head(logits)
        result, out = self._outputs(count, extras)
        if logits.picks is not None:
            scores, raw = picks.hide(self.device, head, logits.picks)
        labelled = self._labelled(head, count, labels, class_weight if extras.total else None)
        self._launch(softmax_kernels.statistics, count, head, *labelled, out)
        if logits.picks is None:
            return result
        # A gradient pass may follow, which needs the picked logits for the softcap's slope.
        picks.fill(self.device, Target(head.raw, head.stride), head.width, logits.picks, raw)
        return result._replace(picked=scores)

    def gradient(
        self, logits: Logits, labels: Array, class_weight: Array | None, terms: Coefficients
    ) -> Scaled:
        head, count = self._head(logits)
        result, target = self._target(logits, head, count)
        if logits.picks is not None:
            picked = picks.hide(self.device, head, logits.picks, terms.picked)[0]
            if target.units is not None:
                sizes = self.device.xp.sum(abs(picked), 1)
                target = target._replace(reserved=packed(self.device, sizes, count))
        per_row = terms.max, terms.exp, terms.label, terms.total, terms.moment
        self._launch(
            softmax_kernels.gradient,
            count,
            head,
            *self._labelled(head, count, labels, None if terms.total is None else class_weight),
            target,
            *(packed(self.device, term, count) for term in per_row),
        )
        if logits.picks is not None:
            picks.fill(self.device, target, head.width, logits.picks, picked)
        return result

    def statistics_and_gradient(
        self,
        logits: Logits,
        labels: Array,
        class_weight: Array | None,
        extras: Extras,
        terms: SoftmaxTerms,
    ) -> tuple[Statistics, Scaled]:
        head, count = self._head(logits)
        row, out = self._outputs(count, extras)
        gradient, target = self._target(logits, head, count)
        # A long tile has no registers to spare for the extras.
        plain = not (extras.total or extras.moment or extras.argmax)
        self._launch(
            softmax_kernels.statistics_and_gradient,
            count,
            head,
            *self._labelled(head, count, labels, class_weight if extras.total else None),
            *(out, target, *(packed(self.device, term, count) for term in terms)),
            tile=self.long_tile if plain and head.width >= 2 * LONG.columns else None,
        )
        return row, gradient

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
            packed(self.device, student_term, count),
            packed(self.device, scale, count),
            1.0 if kind.share == 1 else float(1 - kind.share),
        )
        return result

    def _launch(
        self, kernel: Any, count: int, head: RawChunk, *arguments: Any, tile: Tile | None = None
    ) -> None:
        tile = tile or tile_for(head.width)
        launch(self.device, kernel, blocks(count, tile.rows), tile, head, *arguments)

    def _labelled(
        self, head: RawChunk, count: int, labels: Array, class_weight: Array | None
    ) -> tuple[Any, ...]:
        """The arguments that follow the head in all softmax kernels."""
        columns = packed(self.device, labels, count, dtype="int64")
        return count, columns, packed(self.device, class_weight, head.width)

    def _outputs(self, count: int, extras: Extras) -> tuple[Statistics, softmax_kernels.Outputs]:
        wanted = (True, True, True, extras.total, extras.moment, extras.argmax)
        fields: list[Array] = [
            self.device.empty((count,), "float32") if on else None for on in wanted
        ]
        pointers = (packed(self.device, field, count) for field in fields)
        return Statistics(*fields), softmax_kernels.Outputs(*pointers)

    def _head(self, logits: Logits) -> tuple[RawChunk, int]:
        """With the number of rows."""
        raw = logits.raw
        values = raw.values if isinstance(raw, Product) else raw
        count, columns = values.shape
        width = raw.projection.width if isinstance(raw, Product) else columns
        pointer = self.device.pointer(values)
        if columns > 1 and pointer.strides[1] != 1:
            raise ValueError(f"Each row of logits must be packed, got strides {pointer.strides}.")
        softcap, cooling = logits.transform.softcap, 1 / logits.transform.temperature
        inward, outward = None, None if cooling == 1 else cooling
        if softcap is not None:
            inward, outward = 1 / softcap, softcap * cooling
        bias = packed(self.device, logits.bias, width)
        head = RawChunk(pointer, pointer.strides[0], width, columns, bias, inward, outward, cooling)
        return head, count

    def _target(self, logits: Logits, head: RawChunk, count: int) -> tuple[Scaled, Target]:
        """The gradient has the dtype of its matmuls, or else float32. It overwrites such logits."""
        device, raw = self.device, logits.raw
        values, dtype, units, peak = raw, "float32", None, None
        if isinstance(raw, Product):
            values, dtype = raw.values, raw.dtype
            if dtype == "float16":
                units, peak = device.empty((count,), "float32"), raw.projection.weight_peak
        if head.raw.dtype != dtype:
            values = device.empty((count, head.columns), dtype)
        place = device.pointer(values)
        scaling = packed(device, units, count), packed(device, peak, 1)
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
        pointers = (packed(self.device, values, count) for values in per_row)
        return head, count, *pointers, log_shares, name.value
