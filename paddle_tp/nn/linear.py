"""Column- and row-parallel linears, with fleet's arguments."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._checks import flag, integer
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import entry_point
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Placement
from paddle_tp.nn.sharded import Self, ShardedLayer, check_twin, layer_group
from paddle_tp.ops.linear import column_parallel_linear, row_parallel_linear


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
        self, shape: tuple[int, int], axis: int, block_size: int, weight_attr: Any, has_bias: Any
    ) -> None:
        names = ("in_features", "out_features")
        shape = integer(names[0], shape[0], minimum=1), integer(names[1], shape[1], minimum=1)
        ranks, block = self.group.nranks if self.group else 1, integer("block_size", block_size, 1)
        if shape[axis] % block or shape[axis] // block < ranks:
            raise ValueError(
                f"{names[axis]}={shape[axis]} cannot be divided among {ranks} ranks in whole "
                f"blocks of {block}."
            )
        self._add_shard("weight", Placement.even(shape, [(axis, self.group)], block), weight_attr)
        if has_bias is not None and flag("has_bias", has_bias):
            cuts = [(0, self.group if axis == 1 else None)]
            self._add_shard("bias", Placement.even(shape[1:], cuts, block), is_bias=True)
        else:
            self.bias = None

    @property
    def _sizes(self) -> list[int] | None:
        cuts = self._placements["weight"].cuts
        return cuts[0].sizes if cuts else None

    def extra_repr(self) -> str:
        return f"{list(self._placements['weight'].dense_shape)}, held={list(self.weight.shape)}"


class ColumnParallelLinear(_SplitLinear):
    """`nn.Linear` with its outputs split among the ranks. See `ops.column_parallel_linear`.

    Args:
        fuse_matmul_bias: is fleet's, and changes nothing here.
        sequence_parallel: the input is this rank's slice of axis 0.
        return_residual: also return the input, in its own dtype, for the residual connection.
        block_size: keep this many outputs together on a rank, such as one attention head's.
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
        return_residual: bool = False,
        block_size: int = 1,
    ) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        self.gather_output = flag("gather_output", gather_output)
        self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
        self.return_residual = flag("return_residual", return_residual)
        self._build((in_features, out_features), 1, block_size, weight_attr, has_bias)

    @entry_point
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Any:
        y = column_parallel_linear(
            x,
            self.weight,
            self.bias,
            self.group,
            sequence_parallel=self.sequence_parallel,
            sizes=sizes,
        )
        if self.gather_output:
            y = collectives.gather(y, self.group, -1, self._sizes)
        # The residual bypasses the op, so its gradient is not summed over the ranks.
        return (y, x) if self.return_residual else y


class RowParallelLinear(_SplitLinear):
    """`nn.Linear` with its inputs split among the ranks. See `ops.row_parallel_linear`.

    Args:
        input_is_parallel: the input holds only this rank's features already.
        fuse_matmul_bias: is fleet's, and changes nothing here.
        sequence_parallel: the output is this rank's slice of axis 0.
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
        block_size: int = 1,
    ) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        self.input_is_parallel = flag("input_is_parallel", input_is_parallel)
        self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
        self._build((in_features, out_features), 0, block_size, weight_attr, has_bias)

    @entry_point
    def forward(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        if not self.input_is_parallel:
            x = collectives.split(x, self.group, -1, self._sizes)
        return row_parallel_linear(
            x,
            self.weight,
            self.bias,
            self.group,
            sequence_parallel=self.sequence_parallel,
            sizes=sizes,
        )
