"""An embedding on a grid, whose [V, H] table lies as the transposed weight of a head."""

from paddle import Tensor

from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.groups import shard_range
from paddle_tp.comm.placement import Placement
from paddle_tp.head.traced import refuse_static_graph
from paddle_tp.ops.embedding import check_ids, partial_embedding


def embedding(ids: Tensor, weight: Tensor, placement: Placement, layout: Layout) -> Tensor:
    """Whole ids [N, ...] -> this rank's block of [N, ..., H], in `layout`.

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
