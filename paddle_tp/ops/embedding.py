"""An embedding whose rows are spread over ranks."""

import paddle
from paddle import Tensor

from paddle_tp._paddle import Group, dtype_name, in_static_graph
from paddle_tp._tensors import cast, check_tensor, computable, to_host
from paddle_tp.comm import collectives
from paddle_tp.comm.agreement import Agreement


def embedding(ids: Tensor, weight: Tensor, group: Group | None, start: int, vocab: int) -> Tensor:
    """[...] -> [..., H] on every rank, where `weight` holds the rows from id `start` on.

    Each rank looks up the ids that it holds and gives zeros for the rest. One all-reduce forward,
    after a small exchange that makes a bad id fail on all ranks; nothing is sent backward.
    """
    return collectives.all_reduce(partial_embedding(ids, weight, group, start, vocab), group)


def partial_embedding(
    ids: Tensor, weight: Tensor, group: Group | None, start: int, vocab: int
) -> Tensor:
    """This rank's term of `embedding`."""
    with Agreement(group) as agreement:
        check_tensor("ids", ids, ("int64", "int32"))
        agreement.same(**{"The ids' shape": list(ids.shape)})
        if not in_static_graph():
            host = to_host(ids, "int64")
            if (outside := host[(host < 0) | (host >= vocab)]).size:
                raise ValueError(f"ids holds {outside[0]}, outside the vocabulary [0, {vocab}).")
            agreement.same(ids=host)
    if group is None:
        return paddle.nn.functional.embedding(ids, weight)
    rows = ids - start
    here = (rows >= 0) & (rows < weight.shape[0])
    found = paddle.nn.functional.embedding(rows * here.astype(dtype_name(ids)), weight)
    found = computable(found)
    if in_static_graph():  # a graph cannot raise ValueError, so a bad id gives NaN
        valid = ((ids >= 0) & (ids < vocab)).astype(dtype_name(found))
        return cast(
            found * (here.astype(dtype_name(found)) / valid).unsqueeze(-1), dtype_name(weight)
        )
    return cast(found * here.astype(dtype_name(found)).unsqueeze(-1), dtype_name(weight))
