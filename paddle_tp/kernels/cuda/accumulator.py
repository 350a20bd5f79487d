"""One call's gradients, kept so that each is passed over only once more, when its scale is known.

dW is never filled with zeros: the first chunk's matmul makes it, and later ones add to it.
"""

from paddle_tp.kernels.cuda import matrices, scaling
from paddle_tp.kernels.cuda.device import Device
from paddle_tp.kernels.cuda.matrices import Scaled
from paddle_tp.kernels.cuda.projection import CudaProjection
from paddle_tp.kernels.interface import Array, GradientShapes, HeadGradients


class CudaGradient:
    """A matrix that awaits its scale and its dtype: see `Unscaled` in `head/autograd.py`."""

    def __init__(self, device: Device, total: Scaled | None) -> None:
        self.device, self.total = device, total

    def complete(self) -> None:
        pass

    def scaled(self, factors: Array | None, dtype: str) -> Array:
        source = self._source(factors)
        target = source.values
        if self.device.pointer(target).dtype != dtype:
            target = self.device.empty(tuple(target.shape), dtype)
        elif source.units is None:
            return target
        return matrices.copy(self.device, source, target)

    def add_to(self, total: Array, factors: Array | None) -> None:
        matrices.copy(self.device, self._source(factors), total, add=True)

    def _source(self, factors: Array | None) -> Scaled:
        self.complete()
        source, self.total = self.total, None
        assert source is not None
        return source.times(factors)


class WeightGradient(CudaGradient):
    """The float32 sum of the chunks' matmuls, of which the last may still be waiting."""

    def __init__(self, device: Device, transpose_y: bool) -> None:
        super().__init__(device, None)
        self.transpose_y = transpose_y
        self.waiting: tuple[Array, Scaled] | None = None  # a chunk's x and its logits' gradient

    def complete(self) -> None:
        if self.waiting is None:
            return
        (x, gradient), self.waiting = self.waiting, None
        total, unit = self.total, None
        if gradient.units is not None:
            x, unit, inverse = scaling.in_common_unit(self.device, x, gradient.units)
            if total is not None:
                matrices.copy(self.device, total.times(inverse), total.values)
        operands = (gradient.values, x) if self.transpose_y else (x, gradient.values)
        self.total = Scaled(self.device.accumulate(total and total.values, *operands), unit)


class CudaAccumulator:
    """The last chunk's dW matmul waits for `complete`, so that it can hide the ranks' sum of dX."""

    def __init__(
        self, projection: CudaProjection, shapes: GradientShapes, counted: int | None, dtype: str
    ) -> None:
        self.projection, self.shapes, self.counted, self.added = projection, shapes, counted, 0
        self.device = device = projection.device
        self.hidden = None
        if shapes.hidden:
            new = device.empty if counted == shapes.hidden[0] else device.zeros
            # The dX matmul has rounded to bfloat16 already. float16's dX needs float32's range.
            self.hidden = new(shapes.hidden, "bfloat16" if dtype == "bfloat16" else "float32")
        self.weight: WeightGradient | None = None
        self.bias = shapes.bias and device.zeros(shapes.bias)

    def add(self, rows: Array, x: Array | None, gradient: Scaled) -> None:
        self.added += rows.shape[0]
        if self.hidden is not None:
            share = self.projection.input_gradient(gradient)
            matrices.copy(self.device, share, self.hidden, to_rows=rows)
        if self.bias is not None:
            matrices.add_column_sums(self.device, self.bias, gradient)
        if self.shapes.weight:
            self.weight = self.weight or WeightGradient(self.device, self.projection.transpose_y)
            self.weight.waiting = x, gradient
            if self.added != self.counted:
                self.weight.complete()

    def finish(self) -> HeadGradients:
        device, shape = self.device, self.shapes.weight
        hidden = None if self.hidden is None else CudaGradient(device, Scaled(self.hidden))
        weight = shape and (self.weight or CudaGradient(device, Scaled(device.zeros(shape))))
        return HeadGradients(hidden, weight, self.bias)
