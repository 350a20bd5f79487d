"""Matmuls on a grid. They save only this rank's blocks, and fetch the others again in backward."""

from collections.abc import Iterator

from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.autograd import Gradients, custom_gradient, needs_gradient
from paddle_tp._paddle.modes import entry_point
from paddle_tp._paddle.tensors import cast, resized
from paddle_tp._pending import Pending, ready
from paddle_tp.comm import transport
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.placement import Cut, Placement, placement_of
from paddle_tp.ops import matmul as local
from paddle_tp.ops.grid.blocks import on_grid
from paddle_tp.ops.linear import add_bias


@entry_point
def matmul(
    x: Tensor, y: Tensor, layout: Layout, *, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    """A product of blocks, where `x` [N, K] lies in `layout`.

                      y lies as                           the result lies as
        x @ y         [K, M], `layout.weight_splits`      [N, M], `layout.output`
        x @ y.T       [M, K], those splits reversed       [N, M], `layout.output`
        x.T @ y       [N, M], `layout.output`             [K, M], `layout.weight_splits`

    In 2D this is SUMMA, which holds one other rank's block at a time. In 3D each operand is
    gathered over one axis, and the result reduce-scattered over the third.
    """
    return _multiply(x, y, None, layout, transpose_x, transpose_y)


@entry_point
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, layout: Layout) -> Tensor:
    """`matmul(x, weight, layout)` plus a bias, which is split as the result's features are."""
    return _multiply(x, weight, bias, layout, False, False)


def _multiply(
    x: Tensor, y: Tensor, bias: Tensor | None, layout: Layout, transpose_x: bool, transpose_y: bool
) -> Tensor:
    sized = placement_of(y) is not None and transpose_x is False
    with on_grid(layout, "matmul" if bias is None else "linear", skippable=sized) as blocks:
        if _checks.flag("transpose_x", transpose_x) & _checks.flag("transpose_y", transpose_y):
            raise ValueError("Only one of transpose_x and transpose_y can be True.")
        blocks.agreement.same(transpose_x=bool(transpose_x), transpose_y=bool(transpose_y))
        blocks.activation("x", x)
        if transpose_x:
            blocks.activation("y", y, layout.output)
        else:
            blocks.parameter("y", y, layout.weight_splits[:: -1 if transpose_y else 1])
        blocks.parameter("bias", bias, [[layout.output.features]])
        local.check_dtypes(("x", x), ("y", y))
    features = 0 if transpose_y else -1
    blocks.require_equal(("x", 0 if transpose_x else -1), ("y", -1 - features))
    blocks.require_equal(("y", features), ("bias", 0))
    dtype = local.product_dtype(x, y)
    kind = _Summa if len(layout.tokens) == 1 else _Cube
    steps = kind(layout, blocks.dense_shape("x"), blocks.dense_shape("y")[features], dtype)
    x, y = cast(x, dtype), y.t() if transpose_y else y
    wanted = needs_gradient(x), needs_gradient(y)

    def backward(gradient: Tensor, x: Tensor, y: Tensor) -> Gradients:
        if transpose_x:  # the result is in the weight's place, and y in the output's
            of_x = steps.backward(None, gradient, y, (True, False))[0] if wanted[0] else None
            return [of_x, steps.forward(x, gradient) if wanted[1] else None]
        return steps.backward(x, y, gradient, wanted)

    def forward(x: Tensor, y: Tensor) -> Tensor:
        result = (
            steps.backward(x, None, y, (False, True))[1] if transpose_x else steps.forward(x, y)
        )
        return cast(result, dtype)

    # Each operand is needed only for the other's gradient.
    result = custom_gradient(forward, backward, [x, y], save_inputs=wanted[::-1])
    return add_bias(result, bias, [layout.grid[axis] for axis in layout.output.tokens])


class _Steps:
    """Y = X @ W, and its two gradients, dX = dY @ W.T and dW = X.T @ dY."""

    def __init__(self, layout: Layout, x_shape: tuple[int, ...], outputs: int, dtype: str) -> None:
        self.layout, self.dtype, grid, ndim = layout, dtype, layout.grid, len(x_shape)
        self.x = grid.placement(x_shape, layout.splits(ndim))
        self.weight = grid.placement((x_shape[-1], outputs), layout.weight_splits)
        self.y = grid.placement((*x_shape[:-1], outputs), layout.output.splits(ndim))

    def cut(self, placement: Placement, axis: str) -> Cut | None:
        group = self.layout.grid[axis]
        return next((cut for cut in placement.cuts if cut.group is group), None)


class _Summa(_Steps):
    """K comes in one panel for each row and column: X's from a column, and W's from a row."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        total = None
        for left, right in zip(self._panels(x, "x"), self._panels(weight, "weight"), strict=True):
            term = local.widen(local.product(left, right))
            total = term if total is None else total.add_(term)
        return total

    def backward(
        self, x: Tensor | None, weight: Tensor | None, dy: Tensor, wanted: tuple[bool, bool]
    ) -> list[Tensor | None]:
        of_x = of_weight = None
        dy = cast(dy, self.dtype)
        if wanted[0]:
            terms = (local.product(dy, w, transpose_b=True) for w in self._panels(weight, "weight"))
            of_x = self._collect(terms, "x")
        if wanted[1]:
            terms = (local.token_product(panel, dy) for panel in self._panels(x, "x"))
            of_weight = self._collect(terms, "weight")
        return [of_x, of_weight]

    def _k_cut(self, operand: str) -> Cut | None:
        if operand == "x":
            return self.cut(self.x, self.layout.features)
        return self.cut(self.weight, self.layout.tokens[0])

    def _panels(self, block: Tensor, operand: str) -> Iterator[Tensor]:
        block = cast(block.detach(), self.dtype)
        if (cut := self._k_cut(operand)) is None:
            yield block
            return
        for source, size in enumerate(cut.sizes):
            shape = resized(block.shape, cut.axis, size)
            yield transport.broadcast(block, cut.group, source, shape, self.dtype)

    def _collect(self, terms: Iterator[Tensor], operand: str) -> Tensor:
        """Term t, summed over the ranks, is the gradient of rank t's block."""
        if (cut := self._k_cut(operand)) is None:
            return next(terms)
        return [transport.reduce(term, cut.group, t) for t, term in enumerate(terms)][
            cut.group.rank
        ]


class _Cube(_Steps):
    """X is gathered over i, W over w and Y over o. Whichever is computed is scattered instead."""

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        left, right = self._gather(x, "x"), self._gather(weight, "weight")
        return self._scatter(cast(local.product(left.wait(), right.wait()), self.dtype), "y").wait()

    def backward(
        self, x: Tensor | None, weight: Tensor | None, dy: Tensor, wanted: tuple[bool, bool]
    ) -> list[Tensor | None]:
        gathering = self._gather(dy, "y")
        right = self._gather(weight, "weight") if wanted[0] else None
        left = self._gather(x, "x") if wanted[1] else None
        dy = gathering.wait()
        of_x = right and self._scatter(local.product(dy, right.wait(), transpose_b=True), "x")
        of_weight = left and self._scatter(local.token_product(left.wait(), dy), "weight")
        return [of_x and of_x.wait(), of_weight and of_weight.wait()]

    def _last_cut(self, operand: str) -> Cut | None:
        w, i = self.layout.tokens
        return self.cut(
            getattr(self, operand), {"x": i, "weight": w, "y": self.layout.features}[operand]
        )

    def _gather(self, block: Tensor, operand: str) -> Pending[Tensor]:
        block = cast(block, self.dtype)
        if (cut := self._last_cut(operand)) is None:
            return ready(block)
        return transport.start_all_gather(block, cut.group, cut.axis, cut.sizes)

    def _scatter(self, term: Tensor, operand: str) -> Pending[Tensor]:
        if (cut := self._last_cut(operand)) is None:
            return ready(term)
        return transport.start_reduce_scatter(term, cut.group, cut.axis, cut.sizes)
