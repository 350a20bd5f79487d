"""The two ends of a language model, sharded by vocabulary."""

from typing import Any

from paddle import Tensor

from paddle_tp._checks import flag, integer
from paddle_tp._paddle import Group, entry_point
from paddle_tp.comm import collectives
from paddle_tp.head.cross_entropy import linear_cross_entropy
from paddle_tp.nn.sharded import Placement, ShardedLayer, layer_group
from paddle_tp.ops.embedding import embedding
from paddle_tp.ops.matmul import check_linear, column_parallel_linear


class VocabParallelEmbedding(ShardedLayer):
    """`nn.Embedding` whose [V, H] weight is split by rows. The ranks need not divide V.

    Every rank passes the same ids and gets the whole result. One all-reduce forward.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        weight_attr: Any = None,
        mp_group: Group | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = integer("num_embeddings", num_embeddings, minimum=1)
        self.embedding_dim = integer("embedding_dim", embedding_dim, minimum=1)
        self.group = layer_group(mp_group)
        shape = (self.num_embeddings, self.embedding_dim)
        self.add_shard("weight", Placement.even(shape, [(0, self.group)]), weight_attr)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        start = self.placements["weight"].spans[0][0]
        return embedding(x, self.weight, self.group, start, self.num_embeddings)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, rows={self.weight.shape[0]}"


class ParallelLMHead(ShardedLayer):
    """A language-model head whose [V, H] weight is split by rows.

    With `tied_to`, it uses that embedding's weight and group instead of its own.
    """

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        weight_attr: Any = None,
        has_bias: bool = False,
        gather_output: bool = True,
        mp_group: Group | None = None,
        *,
        tied_to: VocabParallelEmbedding | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, minimum=1)
        self.vocab_size = integer("vocab_size", vocab_size, minimum=1)
        self.gather_output = flag("gather_output", gather_output)
        shape = (self.vocab_size, self.hidden_size)
        if tied_to is None:
            self.group = layer_group(mp_group)
            self.add_shard("weight", Placement.even(shape, [(0, self.group)]), weight_attr)
        else:
            _check_tie(tied_to, shape, weight_attr, mp_group)
            self.group = tied_to.group
            self.share("weight", tied_to.weight, tied_to.placements["weight"])
        if flag("has_bias", has_bias):
            self.add_shard("bias", Placement.even(shape[:1], [(0, self.group)]), is_bias=True)
        else:
            self.bias = None

    @entry_point
    def forward(self, hidden: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        """With labels, the fused loss under `linear_cross_entropy`'s options. Without, logits."""
        if labels is not None:
            return linear_cross_entropy(
                hidden,
                self.weight,
                labels,
                self.bias,
                transpose_y=True,
                group=self.group,
                **options,
            )
        if options:
            raise TypeError(f"{', '.join(options)} can only be given together with labels.")
        check_linear(("hidden", "the head's weight"), hidden, self.weight, self.bias, True)
        logits = column_parallel_linear(
            hidden, self.weight, self.bias, self.group, transpose_y=True
        )
        if self.group is None or not self.gather_output:
            return logits
        return collectives.gather(logits, self.group, -1, self.placements["weight"].cuts[0].sizes)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.vocab_size}, rows={self.weight.shape[0]}"


def _check_tie(
    other: VocabParallelEmbedding, shape: tuple[int, int], weight_attr: Any, group: Group | None
) -> None:
    if not isinstance(other, VocabParallelEmbedding):
        raise TypeError(
            f"tied_to must be a paddle_tp.nn.VocabParallelEmbedding, got {type(other).__name__}."
        )
    if (other.num_embeddings, other.embedding_dim) != shape:
        raise ValueError(
            f"The head has vocab_size={shape[0]} and hidden_size={shape[1]}, but tied_to has "
            f"{other.num_embeddings} rows of {other.embedding_dim}."
        )
    if weight_attr is not None or (group is not None and layer_group(group) is not other.group):
        raise ValueError("A tied head takes its weight_attr and mp_group from tied_to.")
