"""The head's losses on a grid.

Logits lie in a layout: tokens over some axes, vocabulary over the last. Each line of ranks along
that last axis runs the 1D loss on its own tokens, and the lines' results are then joined.
Labels and token weights are whole, and every rank gets the whole result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, entry_point, without_amp
from paddle_tp._paddle.tensors import cast, narrow, sum_dtype
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head import api as head
from paddle_tp.head.api import Metrics
from paddle_tp.head.prepare import Options
from paddle_tp.head.targets import mask_and_shift, mean_factors
from paddle_tp.kernels.portable import accurate_sum
from paddle_tp.ops.grid.blocks import Blocks, on_grid

_SETTLED = ("group", "sequence_parallel")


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
) -> tuple[dict[str, Any], "GridBatch"]:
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


class GridRequest:
    """The checks that must come before any line starts on its own tokens.

    Inside `unchecked()` they read no values, which leaves the 1D head's read as the only one.
    """

    def __init__(
        self, blocks: Blocks, labels: Tensor, function: Callable[..., Any], keywords: dict[str, Any]
    ) -> None:
        self.keywords, self.shape = dict(keywords), list(getattr(labels, "shape", ()))
        by = "on a grid, where the layout settles it"
        self.options = Options.relayed(function, keywords, _SETTLED, by)
        self.targets = self.options.targets(keywords | {"labels": labels})
        self.tokens = None if is_unchecked() else self.targets.read()
        if self.tokens is not None:
            blocks.agreement.same(**self.options.shared(), **self.tokens.facts())

    def batch(
        self, layout: Layout, name: str, leading: list[int], vocab: int, dtype: str
    ) -> "GridBatch":
        """`leading` is the dense shape of the tokens of `name`. `dtype` is that of the loss."""
        self.targets.check_against(name, [*leading, -1], sliced=False)
        if self.tokens is not None:
            self.targets.check_vocabulary(self.tokens, self.options.true_vocabulary(vocab))
            self.tokens.factors(self.options.reduction)  # raises if weights cancel
        placement = layout.grid.placement(leading, layout.splits(len(leading) + 1)[:-1])
        keywords = self.keywords | {"shift": False, "group": layout.grid[layout.features]}
        with without_amp():
            for keyword, whole in self._settled_targets(dtype).items():
                whole = _reshaped(whole, [*leading, *whole.shape[len(self.shape) :]])
                keywords[keyword] = paddle.assign(narrow(whole, 0, *placement.spans[0]))
        return GridBatch(layout, placement, self.shape, keywords)

    def _settled_targets(self, dtype: str) -> dict[str, Tensor]:
        """Shifting and the mean's divisor need all tokens, so both are applied here."""
        targets, options = self.targets, self.options
        labels, ids, weight = cast(targets.labels, "int64"), targets.ids, targets.token_weight
        weight = paddle.ones(self.shape, dtype) if weight is None else cast(weight.detach(), dtype)
        if 0 not in self.shape:
            labels, weight = mask_and_shift(
                paddle, labels, weight, options.ignore_index, options.shift
            )
            if ids is not None and options.shift:
                ids = paddle.roll(cast(ids, "int64"), -1, -2)
            if options.reduction == "mean":
                shares = weight.reshape([-1])
                if (by_class := targets.class_weight) is not None:
                    classes = labels.reshape([-1]).clip(0, by_class.shape[0] - 1)
                    shares = shares * paddle.gather(cast(by_class.detach(), dtype), classes)
                weight = mean_factors(paddle, weight, shares, accurate_sum(shares, 0))
        return {"labels": labels, "token_weight": weight} | ({} if ids is None else {"ids": ids})


@dataclass(frozen=True)
class GridBatch:
    layout: Layout
    placement: Placement  # of per-token results
    shape: list[int]  # the labels'
    keywords: dict[str, Any]  # for the 1D function, on this line's tokens

    def join(self, own: Tensor) -> Tensor:
        """A per-token result of all lines, in the labels' shape."""
        for cut in reversed(self.placement.cuts):
            own = collectives.gather(own, cut.group, cut.axis, cut.sizes)
        return own.reshape([*self.shape, *own.shape[len(self.placement.dense_shape) :]])

    def loss(self, function: Callable[..., Any]) -> Any:
        """What the 1D loss `function` would return for the whole batch."""
        per_token = self.keywords["reduction"] == "none"
        result = function(**self.keywords | {"reduction": "none" if per_token else "sum"})
        own, metrics = result if isinstance(result, tuple) else (result, None)
        loss = self.join(own) if per_token else self._add_up(own)
        return loss if metrics is None else (loss, self._join_metrics(metrics))

    def _add_up(self, own: Tensor) -> Tensor:
        return self.layout.grid.all_reduce(own, self.layout.tokens)

    def _join_metrics(self, own: Metrics) -> Metrics:
        tokens, dtype = self._add_up(own.tokens), dtype_name(own.entropy)
        with without_amp():
            share = own.tokens.astype(dtype) / tokens.astype(dtype).clip(min=1)
            accuracy, entropy = (self._add_up(x * share) for x in (own.accuracy, own.entropy))
        return Metrics(tokens, accuracy, entropy, self.join(own.prediction))


def _reshaped(x: Tensor, shape: list[int]) -> Tensor:
    """Paddle's reshape reads a 0 as "keep this size"."""
    return paddle.zeros(shape, x.dtype) if 0 in shape else x.reshape(shape)
