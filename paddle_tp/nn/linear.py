"""Column- and row-parallel linears, with fleet's arguments."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._checks import flag, integer
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import entry_point
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Cut, Placement, Ranges, in_dense_order, packed_ranges
from paddle_tp.nn.sharded import Self, ShardedLayer, check_twin, layer_group
from paddle_tp.ops.linear import column_parallel_linear, row_parallel_linear


class _Unstated(int):
    """The default of `parts`. Unlike a 1 that was passed, it does not rule out a packed weight."""


_UNSTATED = _Unstated(1)
# Since the last row-parallel linear: the id of the latest column-parallel linear's input, and the
# (outputs, block size) of those that read it and may be packed without knowing it.
_maybe_packed = ContextVar[tuple[int, tuple[tuple[int, int], ...]]]("maybe_packed", default=(0, ()))


class DenseTwinIsLinear(ShardedLayer):
    @classmethod
    def from_dense(cls: type[Self], dense: paddle.nn.Linear, **options: Any) -> Self:
        """This rank's part of `dense`. `options` are the constructor's other arguments."""
        check_twin(dense, paddle.nn.Linear)
        weights = {"weight": dense.weight, "bias": dense.bias}
        has_bias = dense.bias is not None
        return cls._from_weights(weights, *dense.weight.shape, has_bias=has_bias, **options)


class _SplitLinear(DenseTwinIsLinear):
    def _build(
        self,
        shape: tuple[int, int],
        axis: int,
        block_size: int,
        weight_attr: Any,
        has_bias: Any,
        parts: int | Sequence[int] = 1,
    ) -> None:
        names = ("in_features", "out_features")
        shape = integer(names[0], shape[0], minimum=1), integer(names[1], shape[1], minimum=1)
        ranks = self.group.nranks if self.group else 1
        ranges = split_features(names[axis], shape[axis], ranks, block_size, parts)
        self._block_size = int(block_size)
        self._add_shard("weight", Placement.of_ranges(shape, axis, self.group, ranges), weight_attr)
        if has_bias is not None and flag("has_bias", has_bias):
            placement = Placement.of_ranges(shape[1:], 0, self.group if axis else None, ranges)
            self._add_shard("bias", placement, is_bias=True)
        else:
            self.bias = None

    @property
    def _cut(self) -> Cut | None:
        return next(iter(self._placements["weight"].cuts), None)

    @property
    def _sequence(self) -> dict[str, Any]:
        return {"sequence_parallel": self.sequence_parallel, "sequence_axis": self.sequence_axis}

    def extra_repr(self) -> str:
        return f"{list(self._placements['weight'].dense_shape)}, held={list(self.weight.shape)}"


def split_features(
    name: str, size: int, ranks: int, block_size: int, parts: int | Sequence[int]
) -> list[Ranges]:
    """Each rank's features, under the `block_size` and `parts` of `ColumnParallelLinear`."""
    block = integer("block_size", block_size, minimum=1)
    if isinstance(parts, Sequence):
        sizes = [integer("Each of parts", part, minimum=1) for part in parts]
    else:
        count = integer("parts", parts, minimum=1)
        sizes = [size // count] * min(count, size)
    if sum(sizes) != size:
        raise ValueError(f"{name}={size} does not consist of parts={parts}.")
    for part in sizes:
        if part % block or part // block < ranks:
            what = f"{name}={size}" if len(sizes) == 1 else f"A part of {part} of the {name}"
            raise ValueError(
                f"{what} cannot be divided among {ranks} ranks in whole blocks of {block}."
            )
    return packed_ranges(sizes, ranks, block)


def gather_features(y: Tensor, cut: Cut | None) -> Tensor:
    """Join the ranks' outputs of a weight that `cut` divides, in the dense layer's order."""
    if cut is None:
        return y
    return in_dense_order(collectives.gather(y, cut.group, -1, cut.sizes), len(y.shape) - 1, cut)


class ColumnParallelLinear(_SplitLinear):
    """`nn.Linear` with its outputs split among the ranks. See `ops.column_parallel_linear`.

    Args:
        fuse_matmul_bias: is fleet's, and changes nothing here.
        sequence_parallel: the input is this rank's slice of `sequence_axis`.
        sequence_axis: the token axis that is split, such as 1 for [batch, time, hidden].
        return_residual: also return the input, in its own dtype, for the residual connection.
        block_size: keep this many outputs together on a rank, such as one attention head's.
        parts: for a packed weight, the sizes of its parts, or the number of equal parts: 2 for
            [gate | up]. Each part is split by itself, so a rank's output is packed like the
            dense layer's. Without it, one rank would hold only gate and another only up, so
            the next row-parallel linear raises if it takes fewer features. Pass 1 to rule that out.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool | None = None,
        gather_output: bool = True,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        sequence_parallel: bool = False,
        sequence_axis: int = 0,
        return_residual: bool = False,
        block_size: int = 1,
        parts: int | Sequence[int] = _UNSTATED,
    ) -> None:
        super().__init__()
        self._parts_stated = not isinstance(parts, _Unstated)
        self.group = layer_group(mp_group)
        with self._together([self.group]):
            self.gather_output = flag("gather_output", gather_output)
            self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
            self.sequence_axis = integer("sequence_axis", sequence_axis)
            self.return_residual = flag("return_residual", return_residual)
            self._build((in_features, out_features), 1, block_size, weight_attr, has_bias, parts)

    @entry_point
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Any:
        """Under sequence parallelism, `sizes` lists the number of tokens in each rank's slice."""
        y = column_parallel_linear(
            x, self.weight, self.bias, self.group, sizes=sizes, **self._sequence
        )
        if self.gather_output:
            y = gather_features(y, self._cut)
        latest, layers = _maybe_packed.get()
        layers = layers if latest == id(x) else ()
        if self._cut is not None and not (self._parts_stated or self.gather_output):
            layers = tuple({*layers, (self._placements["weight"].dense_shape[1], self._block_size)})
        _maybe_packed.set((id(x), layers))
        # The residual bypasses the op, so its gradient is not summed over the ranks.
        return (y, x) if self.return_residual else y


class RowParallelLinear(_SplitLinear):
    """`nn.Linear` with its inputs split among the ranks. See `ops.row_parallel_linear`.

    Args:
        input_is_parallel: the input holds only this rank's features already.
        fuse_matmul_bias: is fleet's, and changes nothing here.
        sequence_parallel: the output is this rank's slice of `sequence_axis`.
        sequence_axis: the token axis that is split, such as 1 for [batch, time, hidden].
        block_size: keep this many inputs together on a rank, such as one attention head's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        input_is_parallel: bool = False,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        sequence_parallel: bool = False,
        sequence_axis: int = 0,
        block_size: int = 1,
    ) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        with self._together([self.group]):
            self.input_is_parallel = flag("input_is_parallel", input_is_parallel)
            self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
            self.sequence_axis = integer("sequence_axis", sequence_axis)
            self._build((in_features, out_features), 0, block_size, weight_attr, has_bias)

    @entry_point
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """Under sequence parallelism, `sizes` lists the number of tokens in each rank's slice."""
        self._refuse_packed_input()
        if not self.input_is_parallel:
            x = collectives.split(x, self.group, -1, self._cut.sizes if self._cut else None)
        return row_parallel_linear(
            x, self.weight, self.bias, self.group, sizes=sizes, **self._sequence
        )

    def _refuse_packed_input(self) -> None:
        """More features were made than are taken, so some were combined. Were they on one rank?

        They were if each block that was made becomes a whole number of this layer's blocks.
        """
        layers, taken = _maybe_packed.get()[1], self._placements["weight"].dense_shape[0]
        _maybe_packed.set((0, ()))
        for made, block in layers if self.input_is_parallel else ():
            if made > taken and taken % (made // block * self._block_size):
                raise ValueError(
                    f"A ColumnParallelLinear made {made} features, and the next RowParallelLinear "
                    f"takes {taken}, so its weight seems to be packed. For [gate | up] give it "
                    "parts=2, and for [Q | K | V] their three sizes, or the ranks hold different "
                    "parts. If it is packed head by head, or not at all, pass parts=1."
                )
