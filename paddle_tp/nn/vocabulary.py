"""The embedding, the head and the loss of a language model, sharded by vocabulary."""

import math
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddle_tp._checks import flag, integer
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import embedding_padding_index
from paddle_tp._paddle.modes import entry_point, in_static_graph, is_tensor
from paddle_tp._paddle.tensors import FLOATS, check_tensor, narrow, to_host
from paddle_tp.comm import collectives, token_slices
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.placement import Placement
from paddle_tp.comm.unchecked import is_unchecked
from paddle_tp.head.api import (
    LogProbs,
    linear_cross_entropy,
    linear_log_probs,
    vocab_parallel_cross_entropy,
)
from paddle_tp.head.decoding import linear_sample, linear_top_k
from paddle_tp.nn.linear import DenseTwinIsLinear, gather_features
from paddle_tp.nn.sharded import Self, ShardedLayer, check_twin, layer_group
from paddle_tp.ops.embedding import check_ids, partial_embedding
from paddle_tp.ops.linear import column_parallel_linear, token_axis

_WHOLE = "paddle_tp_is_whole"  # marks what `last_hidden` returned
_SAMPLE = 5  # entries of a row
_ROUNDING = 0.02  # the relative difference that kernels which are not deterministic may cause


class Table(ShardedLayer):
    """What the embeddings of all layouts share."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.num_embeddings = integer("num_embeddings", num_embeddings, minimum=1)
        self.embedding_dim = integer("embedding_dim", embedding_dim, minimum=1)

    @classmethod
    def from_dense(cls: type[Self], dense: paddle.nn.Embedding, **options: Any) -> Self:
        """This rank's part of `dense`. `options` are the constructor's other arguments."""
        check_twin(dense, paddle.nn.Embedding)
        if embedding_padding_index(dense) is not None:
            raise ValueError(f"{cls.__name__} has no padding_idx, and the dense embedding has one.")
        return cls._from_weights({"weight": dense.weight}, *dense.weight.shape, **options)

    def tied_head(self) -> "Head":
        """A head without a bias that shares this weight and this layout."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, held={list(self.weight.shape)}"


class Head(DenseTwinIsLinear):
    """What the heads of all layouts share. An own weight is [H, V], and a tied one [V, H]."""

    def __init__(self, hidden_size: int, vocab_size: int, tied_to: Table | None) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size, minimum=1)
        self.vocab_size = integer("vocab_size", vocab_size, minimum=1)
        self.transpose_y = tied_to is not None

    @entry_point
    def forward(self, hidden: Tensor, labels: Tensor | None = None, **options: Any) -> Tensor:
        """With labels, the fused loss under `linear_cross_entropy`'s options. Without, logits."""
        if labels is not None:
            return self._loss(hidden, labels, options | {"transpose_y": self.transpose_y})
        if options:
            raise TypeError(f"{', '.join(options)} can only be given together with labels.")
        return self._logits(hidden)

    @entry_point
    def log_probs(self, hidden: Tensor, labels: Tensor, **options: Any) -> LogProbs:
        """`linear_log_probs`, under its options."""
        return self._log_probs(hidden, labels, options | {"transpose_y": self.transpose_y})

    def _tie(self, other: Table, kind: type, weight_attr: Any) -> None:
        if not isinstance(other, kind):
            raise TypeError(f"tied_to must be a {kind.__name__}, got {type(other).__name__}.")
        if (other.num_embeddings, other.embedding_dim) != (self.vocab_size, self.hidden_size):
            raise ValueError(
                f"The head has vocab_size={self.vocab_size} and hidden_size={self.hidden_size}, "
                f"but tied_to has {other.num_embeddings} rows of {other.embedding_dim}."
            )
        if weight_attr is not None:
            raise ValueError("A tied head has no weight of its own, so it takes no weight_attr.")
        self._share("weight", other.weight, other._placements["weight"])

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.vocab_size}, held={list(self.weight.shape)}"


class VocabParallelEmbedding(Table):
    """`nn.Embedding` whose [V, H] weight is split by rows. The ranks need not divide V.

    Every rank passes the same ids and gets the whole result, for one all-reduce. With
    `sequence_parallel` it gets its slice of `sequence_axis`, for one reduce-scatter.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        weight_attr: Any = None,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        sequence_parallel: bool = False,
        sequence_axis: int = 0,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim)
        self.group = layer_group(mp_group)
        with self._together([self.group]):
            self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
            self.sequence_axis = integer("sequence_axis", sequence_axis)
            shape = (self.num_embeddings, self.embedding_dim)
            self._add_shard("weight", Placement.even(shape, [(0, self.group)]), weight_attr)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        """The rows of the ids `x`, which are whole and the same on every rank."""
        check_ids(x, self.num_embeddings, self.group)
        start = self._placements["weight"].spans[0][0]
        found = partial_embedding(x, self.weight, start, self.num_embeddings)
        if not self.sequence_parallel or self.group is None:
            return collectives.all_reduce(found, self.group)
        axis = token_axis(found, self.sequence_axis)
        token_slices.record_split(self.group, x.shape, axis)
        return collectives.reduce_scatter(found, self.group, axis)

    def tied_head(self) -> "ParallelLMHead":
        """A head without a bias that shares this weight, group and sequence settings."""
        return ParallelLMHead(
            self.embedding_dim,
            self.num_embeddings,
            tied_to=self,
            sequence_parallel=self.sequence_parallel,
            sequence_axis=self.sequence_axis,
        )


class ParallelLMHead(Head):
    """A language-model head that is split by vocabulary.

    Args:
        gather_output: whether logits, when there are no labels, cover the whole vocabulary.
        tied_to: the embedding whose weight and group to use.
        sequence_parallel: the hidden states are this rank's slice of `sequence_axis`. Labels are
            whole, and so is every result.
        sequence_axis: the token axis that is split, such as 1 for [batch, time, hidden].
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
        sequence_parallel: bool = False,
        sequence_axis: int = 0,
    ) -> None:
        super().__init__(hidden_size, vocab_size, tied_to)
        self.group = layer_group(mp_group)
        if isinstance(tied_to, VocabParallelEmbedding):
            self.group = tied_to.group
        shape = (self.hidden_size, self.vocab_size)
        with self._together([self.group]):
            self.gather_output = flag("gather_output", gather_output)
            self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
            self.sequence_axis = integer("sequence_axis", sequence_axis)
            if tied_to is None:
                self._add_shard("weight", Placement.even(shape, [(1, self.group)]), weight_attr)
            else:
                self._tie(tied_to, VocabParallelEmbedding, weight_attr)
                if mp_group is not None and layer_group(mp_group) is not self.group:
                    raise ValueError("A tied head must use the mp_group of tied_to.")
            if flag("has_bias", has_bias):
                self._add_shard("bias", Placement.even(shape[1:], [(0, self.group)]), is_bias=True)
            else:
                self.bias = None

    @entry_point
    def sample(self, hidden: Tensor, **options: Any) -> Tensor:
        """`linear_sample`, under its options: an id for each token, the same on every rank."""
        return linear_sample(**self._operands(hidden), transpose_y=self.transpose_y, **options)

    @entry_point
    def top_k(self, hidden: Tensor, k: int, **options: Any) -> tuple[Tensor, Tensor]:
        """`linear_top_k`, under its options: each token's k best (log_probs, ids)."""
        return linear_top_k(**self._operands(hidden), k=k, transpose_y=self.transpose_y, **options)

    @entry_point
    def last_hidden(self, hidden: Tensor, axis: int) -> Tensor:
        """The hidden state of the last position along `axis`, whole on every rank.

        Under sequence parallelism `hidden[:, -1]` is only the end of this rank's slice. Use
        `head.sample(head.last_hidden(hidden, axis=1))` instead: this head's methods take the
        returned tensor, though none that is computed from it, as whole. It costs one all-gather,
        of a position a rank if `axis` is the split one, after a small exchange of sizes.
        """
        check_tensor("hidden", hidden, FLOATS)
        axis = token_axis(hidden, axis, "axis")
        if self._is_slice(hidden):
            split, count = token_axis(hidden, self.sequence_axis), hidden.shape[axis]
            if axis == split and count:
                hidden = narrow(hidden, axis, count - 1, count)
            hidden = collectives.gather_tokens(hidden, self.group, split)
        if not (count := hidden.shape[axis]):
            raise ValueError(f"hidden has no last position: axis {axis} is empty.")
        last = narrow(hidden, axis, count - 1, count).squeeze(axis)
        setattr(last, _WHOLE, True)
        return last

    def _is_slice(self, hidden: Tensor) -> bool:
        if self.group is None or hasattr(hidden, _WHOLE):
            return False
        if not self.sequence_parallel:
            _check_whole(hidden, self.group)
            return False
        check_tensor("hidden", hidden, FLOATS)
        if self.sequence_axis != 0 and len(hidden.shape) < 3:
            raise ValueError(
                f"With sequence_axis={self.sequence_axis}, hidden must be this rank's slice of "
                f"[batch, time, hidden], got {list(hidden.shape)}. Do not flatten a slice, and "
                "take the last position with last_hidden."
            )
        return True

    def _slice_sizes(self, hidden: Tensor) -> list[int] | None:
        """Every rank's size along `sequence_axis`, unless a static graph leaves that open."""
        if in_static_graph():
            return None
        axis = token_axis(hidden, self.sequence_axis)
        sizes = collectives.sizes_of_parts(hidden, self.group, axis, None, "ParallelLMHead")[1]
        token_slices.check_slice(self.group, hidden.shape, axis, sizes)
        return sizes

    def _operands(self, hidden: Tensor, labels: Tensor | None = None) -> dict[str, Any]:
        """The fused functions take slices of axis 0 only, so others are gathered first."""
        sliced = self._is_slice(hidden)
        if sliced and self.sequence_axis != 0:
            axis, sizes = token_axis(hidden, self.sequence_axis), self._slice_sizes(hidden)
            hidden, sliced = collectives.gather(hidden, self.group, axis, sizes), False
        elif sliced and is_tensor(labels) and len(hidden.shape) == 2:
            _check_flattened_first(hidden, labels, self.group)
        operands = {"hidden": hidden, "weight": self.weight, "bias": self.bias}
        return operands | {"group": self.group, "sequence_parallel": sliced}

    def _loss(self, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
        return linear_cross_entropy(**self._operands(hidden, labels), labels=labels, **options)

    def _log_probs(self, hidden: Tensor, labels: Tensor, options: dict[str, Any]) -> LogProbs:
        return linear_log_probs(**self._operands(hidden, labels), labels=labels, **options)

    def _logits(self, hidden: Tensor) -> Tensor:
        sliced = self._is_slice(hidden)
        logits = column_parallel_linear(
            hidden,
            self.weight,
            self.bias,
            self.group,
            transpose_y=self.transpose_y,
            sequence_parallel=sliced,
            sequence_axis=self.sequence_axis,
            sizes=self._slice_sizes(hidden) if sliced else None,
        )
        if self.group is None or not self.gather_output:
            return logits
        return gather_features(logits, self._placements["weight"].cuts[0])


class ParallelCrossEntropy(ShardedLayer):
    """Each token's cross entropy, from this rank's slice of the logits, with fleet's arguments.

    The slices are in rank order, and may differ in size. `input` is [..., V / P], `label` holds
    global ids as [...] or [..., 1], and the loss is [..., 1], the same on every rank. See
    `vocab_parallel_cross_entropy` for the cost. `ParallelLMHead` avoids the logits altogether.
    """

    def __init__(
        self, mp_group: Group | None = None, name: str | None = None, ignore_index: int = -100
    ) -> None:
        super().__init__()
        self.group = layer_group(mp_group)
        self.ignore_index = integer("ignore_index", ignore_index)

    @entry_point
    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        if is_tensor(input) and is_tensor(label) and label.ndim == input.ndim:
            label = label.squeeze(-1)
        return vocab_parallel_cross_entropy(
            input, label, reduction="none", ignore_index=self.ignore_index, group=self.group
        ).unsqueeze(-1)


def _check_flattened_first(hidden: Tensor, labels: Tensor, group: Group) -> None:
    """Rows follow [batch, time] labels only if the tokens were flattened before their split."""
    split = token_slices.latest_split(group)
    is_batch = sum(size not in (0, 1) for size in labels.shape) > 1
    tokens = -1 if -1 in labels.shape else math.prod(labels.shape)
    if is_batch and not (split and split.has(tokens)):
        raise ValueError(
            f"hidden is a slice of shape {list(hidden.shape)} and labels {list(labels.shape)}, and "
            "no paddle_tp op made that slice, so its rows may not follow the labels. Do not "
            "flatten a slice of [batch, time, hidden]: build the head with sequence_axis=1. If the "
            "tokens were flattened first, split them with paddle_tp.comm.split, or flatten labels."
        )


def _check_whole(hidden: Tensor, group: Group) -> None:
    """Where the ranks have split tokens, compare a sample of the first and the last row."""
    if token_slices.latest_split(group) is None or in_static_graph() or is_unchecked():
        return
    with Agreement(group, "ParallelLMHead") as agreement:
        check_tensor("hidden", hidden, FLOATS)
        sample = np.zeros(2 * _SAMPLE, np.float32)
        if hidden.ndim and hidden.size:
            rows = hidden.detach().reshape([-1, hidden.shape[-1]])
            ends = to_host(paddle.concat([rows[0, :_SAMPLE], rows[-1, :_SAMPLE]]), "float32")
            sample[: len(ends)] = np.nan_to_num(ends, nan=0, posinf=0, neginf=0)
        agreement.tell(*sample.view(np.int32).tolist())
    samples = np.array(agreement.told, np.int32).view(np.float32)
    if np.ptp(samples, axis=0).max() > _ROUNDING * abs(samples).max():
        raise ValueError(
            "This head is not sequence parallel, so all ranks must give it the same hidden states, "
            "but theirs differ, as token slices or their last positions do. Build it with "
            "sequence_parallel=True, and take the last position with last_hidden."
        )
