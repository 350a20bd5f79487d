"""The head's losses on a grid.

Logits lie in a layout: tokens over some axes, vocabulary over the last. Each line of ranks along
that last axis runs the 1D loss on its own tokens, and the lines' results are then joined.
Labels and token weights are whole, and every rank gets the whole result.
"""

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, entry_point
from paddle_tp._paddle.tensors import sum_dtype
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.placement import placement_of
from paddle_tp.head import api as head
from paddle_tp.ops.grid.batch import GridBatch, GridRequest
from paddle_tp.ops.grid.blocks import on_grid


@entry_point
def cross_entropy(logits: Tensor, labels: Tensor, layout: Layout, **options: Any) -> Tensor:
    """`vocab_parallel_cross_entropy`, with its options, for logits that lie in `layout`."""
    with on_grid(layout, "cross_entropy") as blocks:
        blocks.activation("logits", logits)
        request = GridRequest(
            blocks, labels, head.vocab_parallel_cross_entropy, {"reduction": "mean"} | options
        )
    *tokens, vocab = blocks.dense_shape("logits")
    batch = request.batch(layout, "logits", tokens, vocab, sum_dtype(dtype_name(logits)))
    return batch.loss(lambda **keywords: head.vocab_parallel_cross_entropy(logits, **keywords))


@entry_point
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    layout: Layout,
    **options: Any,
) -> Tensor:
    """The fused head, with its options, for blocks that lie as in `grid.linear`.

    With `transpose_y` the weight is [V, H], with its splits reversed. Each rank gathers the
    whole hidden size for its tokens and its vocabulary, and holds one chunk of their logits.
    """
    options = {"reduction": "mean"} | options
    inputs, batch = _open_head(
        hidden, weight, labels, bias, layout, head.linear_cross_entropy, options
    )
    return batch.loss(lambda **keywords: head.linear_cross_entropy(**inputs, **keywords))


@entry_point
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    layout: Layout,
    **options: Any,
) -> head.LogProbs:
    """`paddle_tp.linear_log_probs` for the arguments of `grid.linear_cross_entropy`."""
    inputs, batch = _open_head(hidden, weight, labels, bias, layout, head.linear_log_probs, options)
    own = head.linear_log_probs(**inputs, **batch.keywords)
    return head.LogProbs(*(x if x is None else batch.join(x) for x in vars(own).values()))


def _open_head(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    layout: Layout,
    function: Callable[..., Any],
    options: dict[str, Any],
) -> tuple[dict[str, Any], GridBatch]:
    with on_grid(layout, function.__name__, skippable=placement_of(weight) is not None) as blocks:
        request = GridRequest(blocks, labels, function, options)
        order = -1 if request.options.transpose_y else 1
        blocks.activation("hidden", hidden)
        blocks.parameter("weight", weight, layout.weight_splits[::order])
        blocks.parameter("bias", bias, [[layout.output.features]])
    features, columns = (0, 1)[::order]
    blocks.require_equal(("hidden", -1), ("weight", features))
    blocks.require_equal(("weight", columns), ("bias", 0))
    grid, output, vocab = layout.grid, layout.output, blocks.dense_shape("weight")[columns]
    wide = sum_dtype(dtype_name(weight))
    batch = request.batch(output, "hidden", list(blocks.dense_shape("hidden")[:-1]), vocab, wide)

    for cut in reversed(blocks.placements["hidden"].cuts):
        if cut.group is not grid[layout.tokens[0]]:
            hidden = collectives.gather(hidden, cut.group, cut.axis, cut.sizes)
    for axis in output.tokens[1:]:
        hidden = collectives.split(hidden, grid[axis])
    # In float32 the ranks' gradients add up unrounded, and reach `main_grad` so.
    weight = collectives.replicated(weight, [], wide)
    for cut in reversed(blocks.placements["weight"].cuts):
        if cut.group is not grid[output.features]:
            weight = collectives.all_gather(weight, cut.group, cut.axis, cut.sizes)
    if bias is not None:
        bias = collectives.replicated(bias, [grid[axis] for axis in output.tokens], wide)
    return {"hidden": hidden, "weight": weight, "bias": bias}, batch
