"""Where lazy logits come from: a head's matmul, and fleet's collectives around it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import amp_dtype, dtype_name, in_static_graph
from paddle_tp._paddle.tensors import FLOATS, cast, computable
from paddle_tp.comm import collectives
from paddle_tp.comm.groups import tensor_parallel_group
from paddle_tp.comm.placement import placement_of
from paddle_tp.fuse import lazy
from paddle_tp.fuse.call import Call, current
from paddle_tp.fuse.lazy import Function
from paddle_tp.fuse.rules import Factors
from paddle_tp.ops.matmul import product_dtype


def defer_head(
    make: Callable[[], Tensor] | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    transpose_y: bool,
    group: Group | None,
    gathered: bool = False,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """For a layer that knows it is a head: lazy logits inside a patched call, or else `make()`.

    `hidden` is the same on all ranks of `group`, and gets its whole gradient. The result is this
    rank's shard of the logits, or with `gathered` all of them. `sizes`, the shards' widths, saves
    an exchange. Without `make`, real logits come from a column-parallel linear.
    """
    call = None if in_static_graph() else current.get()
    if call is None and make is not None:
        return make()
    lazy.make_real((hidden, weight, bias), "a head")
    widths = None
    if gathered and group is not None:
        widths = tuple(collectives.sizes_of_parts(weight, group, int(not transpose_y), sizes)[1])
    factors = make_factors(hidden, weight, bias, transpose_y, group, widths)
    return factors.multiplied() if call is None else lazy.defer(call, factors, make, [hidden])


def matmul(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    operands = _matmul_operands(*args, **kwargs)
    return _product(call, "matmul", stock, args, kwargs, *operands)


def linear(call: Call, stock: Function, *args: Any) -> Any:
    x, weight, bias, *transposed = args
    return _product(call, "linear", stock, args, {}, x, weight, bias, any(transposed))


def _matmul_operands(
    x: Any = None,
    y: Any = None,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: Any = None,
    **others: Any,
) -> tuple[Any, Any, None, bool]:
    return None if transpose_x or others else x, y, None, transpose_y


def _product(
    call: Call,
    name: str,
    stock: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    x: Any,
    weight: Any,
    bias: Any,
    transpose_y: bool,
) -> Any:
    if not _is_matrix_product(x, weight, bias, transpose_y):
        return lazy.apply(name, stock, args, kwargs)
    width = weight.shape[0 if transpose_y else 1]
    copied = call.copied if call.copied and call.copied[0] is x else None
    group = copied[2] if copied else tensor_parallel_group()
    is_shard = group is not None and width * group.nranks in call.vocabularies
    if not (is_shard or width in call.vocabularies):
        return stock(*args, **kwargs)
    if (placement := placement_of(weight)) is not None and placement.cuts:
        return stock(*args, **kwargs)  # a head that we sharded ourselves calls `defer_head`
    if is_shard and group is not None:
        # The fused head sums the hidden gradient over the ranks, which the model would do again.
        x = copied[1] if copied else _with_share_of_gradient(x, group.nranks)
    factors = make_factors(x, weight, bias, transpose_y, group if is_shard else None, None)
    # Unless something says that this is a shard, only its width suggests that other ranks run it.
    shared = bool(copied or getattr(weight, "is_distributed", False))
    make = functools.partial(stock, *args, **kwargs)
    return lazy.defer(call, factors, make, [*args, *kwargs.values()], shared=shared)


def _is_matrix_product(x: Any, weight: Any, bias: Any, transpose_y: bool) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not all(issubclass(type(each), Tensor) for each in tensors):
        return False
    if weight.ndim != 2 or x.ndim < 2 or any(each.is_dist() for each in tensors):
        return False
    features, width = list(weight.shape)[:: -1 if transpose_y else 1]
    dtypes = {dtype_name(each) for each in tensors}
    return (
        x.shape[-1] == features
        and (bias is None or list(bias.shape) == [width])
        and dtypes <= set(FLOATS)
        and (len(dtypes) == 1 or amp_dtype() is not None)
    )


def make_factors(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transpose_y: bool,
    group: Group | None,
    sizes: tuple[int, ...] | None,
) -> Factors:
    if not weight.is_contiguous() and weight.T.is_contiguous():  # the model passed `weight.T`
        weight, transpose_y = weight.T, not transpose_y
    dtype = product_dtype(x, weight)  # settled now: criteria often switch `auto_cast` off
    return Factors(cast(x, dtype), weight, bias, transpose_y, dtype, group, sizes)


def _with_share_of_gradient(x: Tensor, ranks: int) -> Tensor:
    return custom_gradient(lambda x: x, lambda gradient: [computable(gradient) / ranks], [x])


def parallel_copy(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    """Megatron's f. A head that follows it takes its argument, and does its all-reduce itself."""
    result = lazy.apply("a tensor-parallel copy", stock, args, kwargs)
    x, group = _tensor_and_group(*args, **kwargs)
    if group is not None and group.nranks > 1 and not lazy.is_lazy(x):
        call.copied = result, x, group
    return result


def parallel_gather(call: Call, stock: Function, *args: Any, **kwargs: Any) -> Any:
    """Gathering a shard of the logits only changes the shape that the model sees."""
    logits, group = _tensor_and_group(*args, **kwargs)
    z = lazy.factors_of(logits)
    if z is None or not z.is_shard or z.axis != -1 or not is_same_group(z.group, group):
        return lazy.with_real_logits("a gather", stock, args, kwargs)
    gathered = replace(z, sizes=(z.width,) * group.nranks)
    return lazy.derive(gathered, stock, args, kwargs, communicates=True)


def _tensor_and_group(tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return tensor, group


def is_same_group(first: Any, second: Any) -> bool:
    return first is not None and second is not None and list(first.ranks) == list(second.ranks)


def bound_arguments(function: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
