"""Matmuls on one rank, in the dtype that mixed precision asks for."""

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import amp_dtype, dtype_name, without_amp
from paddle_tp._paddle.tensors import FLOATS, HALVES, cast, check_tensor, computable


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
    check_dtypes((names[0], x), (names[1], weight))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, ndim=1)
        check_dtypes((names[0], x), ("bias", bias))
        if bias.shape[0] != outputs:
            raise ValueError(
                f"bias has {bias.shape[0]} entries, but {names[1]} has {outputs} outputs. "
                "The two must be sharded alike."
            )


def check_dtypes(first: tuple[str, Tensor], second: tuple[str, Tensor]) -> None:
    dtypes = dtype_name(first[1]), dtype_name(second[1])
    if dtypes[0] != dtypes[1] and ("float32" not in dtypes or "float64" in dtypes):
        raise TypeError(
            f"{first[0]} is {dtypes[0]} and {second[0]} is {dtypes[1]}. Only float32 and one "
            "half-precision dtype can be mixed."
        )


def product_dtype(x: Tensor, weight: Tensor) -> str:
    """`auto_cast`'s dtype, or else the narrower of the two."""
    if dtype_name(x) == "float64":
        return "float64"
    return amp_dtype() or dtype_name(weight if dtype_name(weight) in HALVES else x)


def product(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """a @ b in a's dtype. On a CPU, half precision is computed and returned in float32."""
    a = computable(a)
    return paddle.matmul(a, cast(b, dtype_name(a)), transpose_a, transpose_b)


def token_product(a: Tensor, b: Tensor) -> Tensor:
    """[..., K] and [..., M] -> [K, M], summed over the tokens: a weight's gradient."""
    return product(a.reshape([-1, a.shape[-1]]), b.reshape([-1, b.shape[-1]]), transpose_a=True)


def token_sum(x: Tensor) -> Tensor:
    """[..., M] -> [M], at least in float32: a bias's gradient."""
    return widen(x).reshape([-1, x.shape[-1]]).sum(0)


def widen(x: Tensor) -> Tensor:
    return cast(x, "float32") if dtype_name(x) in HALVES else x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transpose_y: bool = False) -> Tensor:
    """`x @ weight + bias` in `product_dtype`. It takes half precision on a CPU."""
    dtype = product_dtype(x, weight)
    with without_amp():
        y = product(cast(x, dtype), weight, transpose_b=transpose_y)
        return cast(y if bias is None else y + cast(bias, dtype_name(y)), dtype)
