"""The head's losses on a grid.

Logits lie in a layout: tokens over some axes, vocabulary over the last. Each line of ranks along
that last axis runs the 1D loss on its own tokens, and the lines' results are then joined.
Labels and token weights are whole, and every rank gets the whole result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, entry_point
from paddle_tp._paddle.tensors import sum_dtype
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.placement import Placement
from paddle_tp.head.api import cross_entropy as head
from paddle_tp.head.api import log_probs
from paddle_tp.head.inputs.options import CrossEntropyOptions, LogProbOptions, OptionGroup
from paddle_tp.head.inputs.relayed import RelayedLoss
from paddle_tp.ops.grid.blocks import Blocks, on_grid

_SETTLED_BY_THE_LAYOUT = ("group", "sequence_parallel")


@entry_point
def cross_entropy(logits: Tensor, labels: Tensor, layout: Layout, **options: Any) -> Tensor:
    """`vocab_parallel_cross_entropy`, with its options, for logits that lie in `layout`."""
    with on_grid(layout) as blocks:
        blocks.activation("logits", logits)
        request = _Request(blocks, labels, CrossEntropyOptions, {"reduction": "mean"} | options)
    *tokens, vocab = blocks.dense_shape("logits")
    batch = request.batch(layout, "logits", tokens, vocab)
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
    inputs, batch = _open_head(
        hidden, weight, labels, bias, layout, CrossEntropyOptions, {"reduction": "mean"} | options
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
) -> log_probs.LogProbs:
    """`paddle_tp.linear_log_probs` for the arguments of `grid.linear_cross_entropy`."""
    inputs, batch = _open_head(hidden, weight, labels, bias, layout, LogProbOptions, options)
    own = log_probs.linear_log_probs(**inputs, **batch.keywords)
    return log_probs.LogProbs(*(x if x is None else batch.join(x) for x in vars(own).values()))


def _open_head(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    layout: Layout,
    own: type[OptionGroup],
    options: dict[str, Any],
) -> tuple[dict[str, Any], "_Batch"]:
    with on_grid(layout) as blocks:
        request = _Request(blocks, labels, own, options)
        order = -1 if request.loss.options.scoring.transpose_y else 1
        blocks.activation("hidden", hidden)
        blocks.parameter("weight", weight, layout.weight_splits[::order])
        blocks.parameter("bias", bias, [[layout.output.features]])
    features, columns = (0, 1)[::order]
    blocks.require_equal(("hidden", -1), ("weight", features))
    blocks.require_equal(("weight", columns), ("bias", 0))
    grid, output, vocab = layout.grid, layout.output, blocks.dense_shape("weight")[columns]
    batch = request.batch(output, "hidden", list(blocks.dense_shape("hidden")[:-1]), vocab)

    for cut in reversed(blocks.placements["hidden"].cuts):
        if cut.group is not grid[layout.tokens[0]]:
            hidden = collectives.gather(hidden, cut.group, cut.axis, cut.sizes)
    for axis in output.tokens[1:]:
        hidden = collectives.split(hidden, grid[axis])
    # In float32 the ranks' gradients add up unrounded, and reach `main_grad` so.
    wide = sum_dtype(dtype_name(weight))
    weight = collectives.replicated(weight, [], wide)
    for cut in reversed(blocks.placements["weight"].cuts):
        if cut.group is not grid[output.features]:
            weight = collectives.all_gather(weight, cut.group, cut.axis, cut.sizes)
    if bias is not None:
        bias = collectives.replicated(bias, [grid[axis] for axis in output.tokens], wide)
    return {"hidden": hidden, "weight": weight, "bias": bias}, batch


class _Request:
    """The checks that must come before any line of ranks starts on its own tokens."""

    def __init__(
        self, blocks: Blocks, labels: Tensor, own: type[OptionGroup], keywords: dict[str, Any]
    ) -> None:
        by = "on a grid, where the layout settles it"
        self.keywords, self.loss = (
            keywords,
            RelayedLoss.of(own, keywords, _SETTLED_BY_THE_LAYOUT, by),
        )
        if keywords.get("metrics"):
            raise ValueError("On a grid, take accuracy and entropy from linear_log_probs.")
        self.targets = self.loss.targets(labels)
        self.shape = list(labels.shape)
        self.tokens = self.targets.read(self.loss.options.counting)
        blocks.agreement.same(**self.loss.options.shared(), **self.tokens.facts())

    def batch(self, layout: Layout, name: str, leading: list[int], vocab: int) -> "_Batch":
        options, tokens = self.loss.options.counting, self.tokens
        self.targets.check_against(name, [*leading, -1], self.loss.options)
        self.loss.check_vocabulary(self.targets, tokens, vocab)
        # Shifting and the mean's divisor need all tokens, so both go into labels and weights here.
        labels = np.full(math.prod(leading), options.ignore_index)
        weight = np.zeros(len(labels))
        labels[tokens.rows] = tokens.labels
        weight[tokens.rows] = tokens.factors(options.reduction)
        placement = layout.grid.placement(leading, layout.splits(len(leading) + 1)[:-1])
        own = slice(*placement.spans[0])
        keywords = self.keywords | {
            "labels": paddle.to_tensor(labels.reshape(leading)[own]),
            "token_weight": paddle.to_tensor(weight.reshape(leading)[own]),
            "shift": False,
            "group": layout.grid[layout.features],
        }
        return _Batch(layout, placement, self.shape, keywords)


@dataclass(frozen=True)
class _Batch:
    layout: Layout
    placement: Placement  # of per-token results
    shape: list[int]
    keywords: dict[str, Any]  # for the 1D function, on this rank's tokens

    def join(self, own: Tensor) -> Tensor:
        for cut in reversed(self.placement.cuts):
            own = collectives.gather(own, cut.group, cut.axis, cut.sizes)
        return own.reshape(self.shape)

    def loss(self, function: Callable[..., Tensor]) -> Tensor:
        if self.keywords["reduction"] == "none":
            return self.join(function(**self.keywords))
        own = function(**self.keywords | {"reduction": "sum"})
        return self.layout.grid.all_reduce(own, self.layout.tokens)
