"""The whole batch's labels, dealt out to the lines of a grid, and the lines' results joined.

A line is the ranks that share the vocabulary. Each runs the 1D head on its own tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle.modes import dtype_name, without_amp
from paddle_tp._paddle.tensors import cast, narrow
from paddle_tp.comm import collectives
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.api import Metrics
from paddle_tp.head.prepare import Options
from paddle_tp.head.targets import mask_and_shift, mean_factors
from paddle_tp.kernels.portable import accurate_sum
from paddle_tp.ops.grid.blocks import Blocks

_SETTLED = ("group", "sequence_parallel")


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
