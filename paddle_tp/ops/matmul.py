"""Matmuls with a sharded weight."""

import paddle
from paddle import Tensor

from paddle_tp._paddle import Group, amp_dtype, device_type, dtype_name
from paddle_tp._tensors import FLOATS, HALVES, cast, check_tensor, computable
from paddle_tp.comm import collectives


def check_linear(
    names: tuple[str, str], x: Tensor, weight: Tensor, bias: Tensor | None, transpose_y: bool
) -> None:
    check_tensor(names[0], x, FLOATS)
    check_tensor(names[1], weight, FLOATS, ndim=2)
    inputs, outputs = list(weight.shape)[:: -1 if transpose_y else 1]
    if not len(x.shape) or x.shape[-1] not in (inputs, -1):
        raise ValueError(
            f"{names[0]} has shape {list(x.shape)} and {names[1]} {list(weight.shape)}, which "
            f"must be {'[outputs, inputs]' if transpose_y else '[inputs, outputs]'}."
        )
    others = {names[1]: weight}
    if bias is not None:
        check_tensor("bias", others.setdefault("bias", bias), FLOATS, ndim=1)
        if bias.shape[0] != outputs:
            raise ValueError(
                f"bias has {bias.shape[0]} entries, but {names[1]} has {outputs} outputs. "
                "The two must be sharded alike."
            )
    for name, other in others.items():
        dtypes = {dtype_name(x), dtype_name(other)}
        if len(dtypes) > 1 and ("float32" not in dtypes or "float64" in dtypes):
            raise TypeError(
                f"{names[0]} is {dtype_name(x)} and {name} is {dtype_name(other)}. Only float32 "
                "and one half-precision dtype can be mixed."
            )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transpose_y: bool = False) -> Tensor:
    """`x @ weight + bias` in x's dtype, or in `auto_cast`'s. It takes half precision on a CPU."""
    dtype = dtype_name(x)
    if amp_dtype() and device_type(x) != "cpu":
        y = paddle.matmul(x, weight, transpose_y=transpose_y)
        return y if bias is None else y + cast(bias, dtype_name(y))
    x = computable(x) if dtype in HALVES else x
    y = paddle.matmul(x, cast(weight, dtype_name(x)), transpose_y=transpose_y)
    return cast(y if bias is None else y + cast(bias, dtype_name(y)), dtype)


def column_parallel_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group | None,
    *,
    transpose_y: bool = False,
    gather_output: bool = False,
) -> Tensor:
    """[..., K] @ [K, M / P] -> [..., M / P], or [..., M] with `gather_output`.

    `x` is the same on every rank, so its gradient is summed: one all-reduce backward. The bias
    is a shard, as the weight is, and neither's gradient is reduced.
    """
    y = linear(collectives.copy(x, group), weight, bias, transpose_y)
    return collectives.gather(y, group, axis=-1) if gather_output else y
