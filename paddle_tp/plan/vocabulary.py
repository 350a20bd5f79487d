"""Embeddings and heads of an existing model, split in place by vocabulary."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import embedding_extras, embedding_padding_index, parameter_table
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, computable, to_host
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Placement, placement_of
from paddle_tp.fuse.products import defer_head
from paddle_tp.ops.embedding import check_ids, partial_embedding, zero_unless
from paddle_tp.ops.linear import column_parallel_linear
from paddle_tp.ops.matmul import linear
from paddle_tp.plan.changes import Changes, OnRanks
from paddle_tp.plan.gradients import view_parameters
from paddle_tp.plan.matching import Match
from paddle_tp.plan.projections import Slot, holding
from paddle_tp.plan.scope import current_scope, in_scope
from paddle_tp.plan.sequence import running_tokens


class SplitVocabulary(OnRanks):
    """Runs one embedding or head. Any other code that reads its parameters gets them gathered."""

    def __init__(self, match: Match, group: Group, axis: int) -> None:
        """Look at the layer while its weight, which other layers may share, is still dense."""
        super().__init__(group)
        self._name, self._layer, self._axis = match.name, match.layer, axis
        self._placement = Placement.even(self._own("weight").shape, [(axis, group)])
        self._forward: Callable[..., Any] = in_scope
        if type(match.layer).forward is nn.Embedding.forward:
            self._forward = self._embedding
        elif not isinstance(match.layer, nn.Embedding) and self._is_plain_head():
            self._forward = self._head

    def install(self, changes: Changes) -> None:
        changes.shard(self._own("weight"), self._placement)
        if self._forward == self._head and (bias := self._own("bias")) is not None:
            changes.shard(bias, Placement.even(bias.shape, [(0, self.group)]))
        view_parameters(self._layer, gathered, changes)
        changes.wrap(self._layer, self._forward)

    def _own(self, name: str) -> Any:
        return parameter_table(self._layer).get(name)

    def _embedding(self, stock: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor) -> Tensor:
        (ids,), vocab = (*args, *kwargs.values()), self._placement.dense_shape[0]
        _refuse_split_work(self._name)
        check_ids(ids, vocab, self.group)
        found = partial_embedding(ids, self._own("weight"), self._placement.spans[0][0], vocab)
        if (padding := embedding_padding_index(self._layer)) is not None:
            found = zero_unless(found, ids != padding % vocab)
        return collectives.all_reduce(found, self.group)

    def _head(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        _refuse_split_work(self._name)
        hidden, *options = (*args, *kwargs.values())
        if any(option is not None for option in options):
            return in_scope(stock, *args, **kwargs)
        operands, sizes = (self._own("weight"), self._own("bias")), self._placement.cuts[0].sizes
        transpose_y = self._axis == 0

        def logits() -> Tensor:
            shard = column_parallel_linear(hidden, *operands, self.group, transpose_y=transpose_y)
            return collectives.gather(shard, self.group, -1, sizes)

        layout = {"group": self.group, "gathered": True, "sizes": sizes}
        return defer_head(logits, hidden, *operands, transpose_y=transpose_y, **layout)

    @paddle.no_grad()
    def _is_plain_head(self) -> bool:
        """Whether it computes the product and no more. A cap or a scale shows on large inputs."""
        layer, weight = self._layer, self._own("weight")
        if type(layer).forward is nn.Linear.forward and "forward" not in vars(layer):
            return True
        if layer.sublayers() or len(layer.parameters()) > 1 + (self._own("bias") is not None):
            return False
        values = np.random.default_rng(0).normal(0, 100, (1, 2, weight.shape[1 - self._axis]))
        hidden = cast(paddle.to_tensor(values, "float32", weight.place), dtype_name(weight))
        weight = cast(computable(weight) + 0.1, dtype_name(weight))  # zeros would hide a cap
        expected = to_host(linear(hidden, weight, self._own("bias"), self._axis == 0), "float64")
        tolerance = (1e-3 if weight.element_size() > 2 else 2**-6) * np.abs(expected).max()
        mode, results = layer.training, []
        try:
            with holding([(Slot(layer, "weight"), weight)]):
                for training in (False, True):
                    layer.training = training
                    results.append(to_host(layer.forward(hidden), "float64"))
        except (TypeError, ValueError, AttributeError):  # it takes or returns something else
            return False
        finally:
            layer.training = mode
        return all(
            actual.shape == expected.shape and np.abs(actual - expected).max() <= tolerance
            for actual in results
        )


def vocabulary_axis(match: Match, ranks: int, axes: dict[int, int]) -> int:
    """That of the layer's weight. `axes` holds, by id, those of the weights seen so far."""
    layer, weight = match.layer, parameter_table(match.layer).get("weight")
    if weight is None or weight.ndim != 2:
        raise match.refusal("an embedding or a head must have a 2-D parameter called weight.")
    if isinstance(layer, nn.Embedding):
        if extras := embedding_extras(layer):
            raise match.refusal(f"a split embedding has no {extras[0]}.")
        axis = 0
    elif type(layer).forward is nn.Linear.forward:
        axis = 1
    elif isinstance(transposed := getattr(layer, "transpose_y", None), bool):
        axis = 0 if transposed else 1
    else:
        axis = axes.get(id(weight), int(weight.shape[1] >= weight.shape[0]))
    if axes.setdefault(id(weight), axis) != axis:
        raise match.refusal("another layer has the vocabulary on the other axis of their weight.")
    if weight.shape[axis] < ranks:
        raise match.refusal(f"its vocabulary of {weight.shape[axis]} is less than {ranks} ranks.")
    return axis


def gathered(name: str, parameter: Tensor) -> Tensor:
    """The dense parameter, for code such as `hidden @ embedding.weight.T`."""
    if (placement := placement_of(parameter)) is None or not placement.cuts:
        return parameter
    _refuse_split_work(f"The vocabulary's {name}")
    (cut,) = placement.cuts
    whole = collectives.gather(parameter, cut.group, cut.axis, cut.sizes)
    whole.is_distributed = False
    return whole


def _refuse_split_work(name: str) -> None:
    """All ranks must bring the same tokens, and the full gradient."""
    running_tokens(name, sliced=False)
    if (pair := getattr(current_scope(), "pair", None)) is not None:
        raise RuntimeError(f"{name} is split by vocabulary, and cannot serve inside {pair.name}.")
