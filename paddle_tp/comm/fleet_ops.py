"""Stand-ins for the ops of fleet's own layers that gloo lacks, or whose CPU kernels only raise."""

import inspect
from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_tp import _paddle
from paddle_tp._paddle import Group, core
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.groups import is_gloo


def install() -> None:
    for name, stand_in in {
        "_c_identity": collectives.copy,
        "_mp_allreduce": collectives.all_reduce,
        "_c_split": lambda x, group: collectives.split(x, group, -1),
        "_c_concat": lambda x, group: collectives.gather(x, group, -1, _equal(x, group)),
    }.items():
        _paddle.wrap_model_parallel_op(name, _on_gloo(stand_in))
    core.ProcessGroupGloo.reduce_scatter_tensor = _reduce_scatter_tensor


def _on_gloo(
    stand_in: Callable[[Tensor, Group], Tensor],
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(native: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(native)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            group = given.get("group") or _paddle.default_group()
            if group.is_member() and is_gloo(group) and not given.get("op"):
                return stand_in(given["tensor"], group)
            return native(*args, **kwargs)

        return dispatch

    return wrap


def _equal(x: Tensor, group: Group) -> list[int]:
    return [x.shape[-1]] * group.nranks


class _Done:
    """A finished task: gloo's collectives are all synchronous."""

    def wait(self) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _reduce_scatter_tensor(
    process_group: Any, out: Tensor, x: Tensor, op: Any, sync_op: bool = True
) -> _Done:
    if op != core.ReduceOp.SUM:
        raise NotImplementedError(f"On CPU ranks reduce_scatter can only sum, got {op}.")
    ranks = process_group.size()
    group = Group(process_group.rank(), -1, list(range(ranks)), process_group)
    part = transport.start_reduce_scatter(x.detach(), group, 0, [x.shape[0] // ranks] * ranks)()
    out.copy_(part, False)
    return _Done()
