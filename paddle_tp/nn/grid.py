"""Layers on a 2D or 3D grid. Each is given the `Layout` of its input."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._checks import flag, integer
from paddle_tp._paddle.modes import entry_point
from paddle_tp._paddle.tensors import FLOATS, check_tensor, narrow
from paddle_tp.comm import collectives, transport
from paddle_tp.comm.grid import Layout, check_layout
from paddle_tp.head.api import LogProbs
from paddle_tp.head.decoding import linear_sample, linear_top_k
from paddle_tp.nn.linear import DenseTwinIsLinear
from paddle_tp.nn.norm import DenseTwinIsLayerNorm, DenseTwinIsRMSNorm, last_axis
from paddle_tp.nn.sharded import ShardedLayer
from paddle_tp.nn.vocabulary import Head, Table
from paddle_tp.ops import grid
from paddle_tp.ops.embedding import grid_embedding
from paddle_tp.ops.linear import token_axis


class GridLinear(DenseTwinIsLinear):
    """`nn.Linear` from `layout` to `layout.output`. Each rank holds 1 / P of the weight."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        *,
        layout: Layout,
    ) -> None:
        super().__init__()
        self.layout = check_layout(layout)
        shape = integer("in_features", in_features, 1), integer("out_features", out_features, 1)
        self._add_shard("weight", layout.grid.placement(shape, layout.weight_splits), weight_attr)
        _add_bias(self, shape[1], has_bias)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return grid.linear(x, self.weight, self.bias, self.layout)


class GridLayerNorm(DenseTwinIsLayerNorm):
    """`nn.LayerNorm` over the features, which stay in `layout`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        *,
        layout: Layout,
    ) -> None:
        super().__init__()
        self.layout = check_layout(layout)
        placement = layout.grid.placement([last_axis(normalized_shape)], [[layout.features]])
        self._build(placement, epsilon, weight_attr, bias_attr)
        _count_once([self.weight, self.bias], layout)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return grid.layer_norm(x, self.weight, self.bias, self.layout, epsilon=self.epsilon)


class GridRMSNorm(DenseTwinIsRMSNorm):
    """`x / sqrt(mean(x**2) + epsilon) * weight` over the features, which stay in `layout`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-6,
        weight_attr: Any = None,
        *,
        layout: Layout,
    ) -> None:
        super().__init__()
        self.layout = check_layout(layout)
        placement = layout.grid.placement([last_axis(normalized_shape)], [[layout.features]])
        self._build(placement, epsilon, weight_attr, False)
        _count_once([self.weight], layout)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return grid.rms_norm(x, self.weight, self.layout, epsilon=self.epsilon)


class GridEmbedding(Table):
    """`nn.Embedding` from whole ids, the same on every rank, to activations in `layout`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, weight_attr: Any = None, *, layout: Layout
    ) -> None:
        super().__init__(num_embeddings, embedding_dim)
        self.layout, shape = check_layout(layout), (self.num_embeddings, self.embedding_dim)
        placement = layout.grid.placement(shape, layout.weight_splits[::-1])
        self._add_shard("weight", placement, weight_attr)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return grid_embedding(x, self.weight, self._placements["weight"], self.layout)

    def tied_head(self) -> "GridLMHead":
        """A head without a bias that shares this weight and this layout."""
        return GridLMHead(self.embedding_dim, self.num_embeddings, layout=self.layout, tied_to=self)


class GridLMHead(Head):
    """A language-model head for hidden states in `layout`. Its logits lie in `layout.output`."""

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        weight_attr: Any = None,
        has_bias: bool = False,
        *,
        layout: Layout,
        tied_to: GridEmbedding | None = None,
    ) -> None:
        super().__init__(hidden_size, vocab_size, tied_to)
        self.layout, shape = check_layout(layout), (self.hidden_size, self.vocab_size)
        if tied_to is None:
            placement = layout.grid.placement(shape, layout.weight_splits)
            self._add_shard("weight", placement, weight_attr)
        else:
            self._tie(tied_to, GridEmbedding, weight_attr)
            if tied_to.layout != layout:
                raise ValueError(f"A tied head must have its embedding's layout, {tied_to.layout}.")
        _add_bias(self, self.vocab_size, has_bias)

    @entry_point
    def sample(self, hidden: Tensor, **options: Any) -> Tensor:
        """`linear_sample`, under its options: an id for each token, the same on every rank."""
        ids, group = linear_sample(**self._decoding(hidden), **options), self.layout.grid.whole
        # Each line of ranks that shares the vocabulary has drawn by itself.
        return ids if group is None else transport.broadcast(ids, group, 0, ids.shape, "int64")

    @entry_point
    def top_k(self, hidden: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
        """`linear_top_k`, under its options: each token's k best (log_probs, ids), whole."""
        return linear_top_k(**self._decoding(hidden), k=k, **options)

    @entry_point
    def last_hidden(self, hidden: Tensor, axis: int) -> Tensor:
        """The hidden states of the last position along `axis`, in `layout` again.

        The grid splits axis 0, so there `hidden[-1]` is only the end of this rank's block.
        """
        check_tensor("hidden", hidden, FLOATS)
        axis = token_axis(hidden, axis, "axis")
        if count := hidden.shape[axis]:
            hidden = narrow(hidden, axis, count - 1, count)
        hidden = self.layout.gather(hidden)
        if not (count := hidden.shape[axis]):
            raise ValueError(f"hidden has no last position: axis {axis} is empty.")
        return self.layout.shard(narrow(hidden, axis, count - 1, count).squeeze(axis))

    def _decoding(self, hidden: Tensor) -> dict[str, Any]:
        """The 1D functions' arguments: all tokens, and this rank's part of the vocabulary."""
        line, weight = self.layout.grid[self.layout.output.features], self.weight.detach()
        with paddle.no_grad():
            hidden = self.layout.gather(hidden)
            for cut in reversed(self._placements["weight"].cuts):
                if cut.group is not line:
                    weight = collectives.gather(weight, cut.group, cut.axis, cut.sizes)
        bias = None if self.bias is None else self.bias.detach()
        operands = {"hidden": hidden, "weight": weight, "bias": bias}
        return operands | {"transpose_y": self.transpose_y, "group": line}

    def _loss(self, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        return grid.linear_cross_entropy(
            hidden, self.weight, labels, self.bias, self.layout, **options
        )

    def _log_probs(self, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> LogProbs:
        return grid.linear_log_probs(hidden, self.weight, labels, self.bias, self.layout, **options)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = grid.matmul(hidden, self.weight, self.layout, transpose_y=self.transpose_y)
        return (
            logits if self.bias is None else grid.add_vector(logits, self.bias, self.layout.output)
        )


def _add_bias(layer: ShardedLayer, size: int, has_bias: bool) -> None:
    layer.bias, output = None, layer.layout.output
    if flag("has_bias", has_bias):
        layer._add_shard("bias", output.grid.placement([size], [[output.features]]), is_bias=True)
        _count_once([layer.bias], output)


def _count_once(vectors: Sequence[Tensor | None], layout: Layout) -> None:
    """A vector is repeated along the token axes. Fleet's clipping skips copies that are marked."""
    groups = (layout.grid[axis] for axis in layout.tokens)
    first = all(group is None or group.rank == 0 for group in groups)
    for vector in vectors:
        if vector is not None:
            vector.is_firstly_shared = first
