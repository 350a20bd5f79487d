"""An embedding whose rows are spread over ranks."""

import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import custom_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name, in_static_graph
from paddle_tp._paddle.tensors import cast, check_tensor, computable, to_host
from paddle_tp.comm import collectives
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.groups import shard_range
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.traced import refuse_static_graph


def check_ids(ids: Tensor, vocab: int, group: Group | None) -> None:
    """One small exchange, so that a bad id fails on all of the ranks, which must agree on ids."""
    with Agreement(group, "an embedding", skippable=True) as agreement:
        check_tensor("ids", ids, ("int64", "int32"))
        agreement.same(**{"The ids' shape": list(ids.shape)})
        if not in_static_graph() and not is_unchecked():
            host = to_host(ids, "int64")
            if (outside := host[(host < 0) | (host >= vocab)]).size:
                raise ValueError(f"ids holds {outside[0]}, outside the vocabulary [0, {vocab}).")
            agreement.same(ids=host)


def partial_embedding(ids: Tensor, weight: Tensor, start: int, vocab: int) -> Tensor:
    """[...] -> [..., H], where `weight` holds the rows from id `start` on. Other ids give zeros.

    The sum over the ranks that share the vocabulary is the embedding.
    """
    if weight.shape[0] == vocab and not in_static_graph():
        return paddle.nn.functional.embedding(ids, weight)
    rows = ids - start
    here = (rows >= 0) & (rows < weight.shape[0])
    found = paddle.nn.functional.embedding(rows * here.astype(ids.dtype), weight)
    if not in_static_graph():
        return zero_unless(found, here)
    found = computable(found)
    # A graph cannot raise ValueError, so a bad id gives NaN.
    factor = here.astype(found.dtype) / ((ids >= 0) & (ids < vocab)).astype(found.dtype)
    return cast(found * factor.unsqueeze(-1), dtype_name(weight))


def grid_embedding(ids: Tensor, weight: Tensor, placement: Placement, layout: Layout) -> Tensor:
    """Whole ids [N, ...] -> this rank's block of [N, ..., H], in `layout`.

    The [V, H] table lies as the transposed weight of a head.
    Ranks that hold different tokens gather their blocks of the table and look their tokens up.
    The ranks that share the vocabulary then reduce-scatter the results.
    """
    refuse_static_graph("An op on a 2D or 3D grid")
    grid, vocab, flat = layout.grid, placement.dense_shape[0], len(layout.tokens) == 1
    check_ids(ids, vocab, grid.whole)
    if not len(ids.shape):
        raise ValueError("ids on a grid need at least one axis, got a scalar.")
    by_tokens, by_vocab = grid[layout.tokens[0]], grid[layout.output.features]
    for cut in placement.cuts:
        if cut.group is by_tokens:
            weight = collectives.all_gather(weight, by_tokens, cut.axis, cut.sizes)
    start = shard_range(vocab, by_vocab)[0]
    found = partial_embedding(collectives.split(ids, by_tokens), weight, start, vocab)
    return collectives.reduce_scatter(found, by_vocab, -1 if flat else 0)


def zero_unless(x: Tensor, keep: Tensor) -> Tensor:
    """[..., H] with zeros where `keep`, [...], is false. Unlike a product, it saves no `x`."""

    def masked(x: Tensor) -> Tensor:
        wide = computable(x)
        return cast(wide * keep.astype(wide.dtype).unsqueeze(-1), dtype_name(x))

    return custom_gradient(masked, lambda gradient: [masked(gradient)], [x])
