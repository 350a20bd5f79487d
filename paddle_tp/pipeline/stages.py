"""The first and the last stage, and tensors that travel from the last. None has a gradient."""

import paddle
import paddle.distributed as dist
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import FLOATS, INTEGERS, check_tensor
from paddle_tp.comm import transport
from paddle_tp.comm.agreement import Agreement, share_objects
from paddle_tp.comm.groups import stage_group


def is_first_stage() -> bool:
    """True too where there is no pipeline."""
    return (stages := stage_group()) is None or stages.rank == 0


def is_last_stage() -> bool:
    """True too where there is no pipeline."""
    return (stages := stage_group()) is None or stages.rank == stages.nranks - 1


def broadcast_from_last_stage(x: Tensor | None) -> Tensor:
    """The last stage's `x`, on every stage. All must call it; the others may pass None."""
    shape, dtype = _announce(x, "broadcast_from_last_stage")
    if (stages := stage_group()) is None:
        return paddle.assign(x).detach()
    own = paddle.assign(x).detach() if is_last_stage() else None
    return transport.broadcast(own, stages, stages.nranks - 1, shape, dtype)


def copy_from_last_to_first_stage(x: Tensor | None) -> Tensor | None:
    """The last stage's `x` on the first and the last stage, and None on the others.

    All stages must call it, and all but the last may pass None.
    """
    shape, dtype = _announce(x, "copy_from_last_to_first_stage")
    if not (is_first_stage() or is_last_stage()):
        return None
    result = (
        paddle.assign(x).detach().contiguous() if is_last_stage() else paddle.empty(shape, dtype)
    )
    if (stages := stage_group()) is not None and 0 not in shape:
        if is_last_stage():
            dist.send(result, stages.ranks[0], stages)
        else:
            dist.recv(result, stages.ranks[-1], stages)
    return result


def _announce(x: Tensor, call: str) -> tuple[list[int], str]:
    """The shape and dtype of the last stage's tensor."""
    kind = None
    with Agreement(stage_group(), call, skippable=True):
        if is_last_stage():
            check_tensor("x on the last stage", x, (*FLOATS, *INTEGERS, "bool"))
            kind = list(x.shape), dtype_name(x)
    return share_objects(kind, stage_group())[-1]
