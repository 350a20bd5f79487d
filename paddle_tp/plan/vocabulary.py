"""Embeddings and heads of an existing model, split by vocabulary."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import (
    PARAMETER_TABLE,
    embedding_extras,
    embedding_padding_index,
    parameter_table,
)
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, computable, to_host
from paddle_tp._undo import swapped
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Placement
from paddle_tp.fuse.products import defer_head
from paddle_tp.ops.embedding import check_ids, partial_embedding, zero_unless
from paddle_tp.ops.linear import column_parallel_linear
from paddle_tp.plan.scope import Cache, Inputs, current_scope, entered, shard_placement
from paddle_tp.plan.shard import Unit
from paddle_tp.plan.split import Split, dotted


class VocabularyUnit(Unit):
    """A lookup or a product runs on the shard. Any other code gets the weight gathered."""

    def __init__(self, name: str, layer: nn.Layer, axis: int, group: Group) -> None:
        own = parameter_table(layer)
        cuts = {dotted(name, "weight"): Placement.even(own["weight"].shape, [(axis, group)])}
        self.is_head = not isinstance(layer, nn.Embedding)
        self.scale = _scale_of_head(layer, axis) if self.is_head else _scale_of_embedding(layer)
        if self.is_head and self.scale is not None and own.get("bias") is not None:
            cuts[dotted(name, "bias")] = Placement.even(own["bias"].shape, [(0, group)])
        splits = [Split(1, "by vocabulary", cuts), Split(3, "gathered for use", cuts)]
        super().__init__(name, {name: layer}, splits[self.scale is None :], surrounds=False)
        if self.scale is None:
            self.reason = f"it computes more than a {'product' if self.is_head else 'lookup'}"

    def run(self, stock: Callable[..., Any], inputs: Inputs) -> Any:
        scope, own = current_scope(), parameter_table(self.layer)
        if any(trunk.running and trunk.pending for trunk in scope.trunks.values()):
            raise RuntimeError(
                f"Under sequence parallelism {self} must not run before the last block, which "
                "joins the slices. Pass parallelize an example that takes this path."
            )
        x, *options = (*inputs[0], *inputs[1].values())
        weight, bias = own.get("weight"), own.get("bias")
        placement = shard_placement(weight)
        # Inside a split layer or block, the ranks do not bring the same tokens and gradients.
        apart = scope.tokens is not None or scope.split.step is not None
        if self.split.step != 1 or placement is None or apart or any(_is_set(o) for o in options):
            with entered(scope, cache=Cache()):
                return stock(*inputs[0], **inputs[1])
        (cut,) = placement.cuts
        if not self.is_head:
            return self._lookup(x, weight, placement, cut.group)

        def logits() -> Tensor:
            shard = column_parallel_linear(x, weight, bias, cut.group, transpose_y=cut.axis == 0)
            return collectives.gather(shard, cut.group, -1, cut.sizes)

        layout = {"group": cut.group, "gathered": True, "sizes": cut.sizes}
        return defer_head(logits, x, weight, bias, transpose_y=cut.axis == 0, **layout)

    def _lookup(self, ids: Tensor, weight: Tensor, placement: Placement, group: Group) -> Tensor:
        vocab = placement.dense_shape[0]
        check_ids(ids, vocab, group)
        found = partial_embedding(ids, weight, placement.spans[0][0], vocab)
        if (padding := embedding_padding_index(self.layer)) is not None:
            found = zero_unless(found, ids != padding % vocab)
        found = collectives.all_reduce(found, group)
        return found if self.scale == 1 else cast(computable(found) * self.scale, dtype_name(found))


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _scale_of_embedding(layer: nn.Embedding) -> float | None:
    """The factor by which it multiplies the rows that it looks up, if that is all it does."""
    if embedding_extras(layer):
        return None
    if type(layer).forward is nn.Embedding.forward and "forward" not in vars(layer):
        return 1
    weight = parameter_table(layer)["weight"]
    vocab, dtype = weight.shape[0], dtype_name(weight)
    rows = np.ones((vocab, 3))
    rows[:, 1:] = np.random.default_rng(0).choice([-64, -2, 0.5, 4], (vocab, 2))
    results = _results(layer, paddle.arange(vocab)[None], weight=_tensor(rows, dtype))
    if (padding := embedding_padding_index(layer)) is not None:
        rows[padding] = 0
    if results is None or results[0].shape != (1, *rows.shape):
        return None
    scale = float(np.median(results[0][0, :, 0]))
    return scale if all(np.array_equal(each[0], scale * rows) for each in results) else None


def _scale_of_head(layer: nn.Layer, axis: int) -> float | None:
    """1 if it computes the product and no more. A cap shows on large logits."""
    if type(layer).forward is nn.Linear.forward and "forward" not in vars(layer):
        return 1
    own, rng = parameter_table(layer), np.random.default_rng(0)
    vocab = own["weight"].shape[axis]
    for size in (4, own["weight"].shape[1 - axis]):  # its code may need the true hidden size
        hidden, weight = (
            rng.integers(-15, 16, (1, 2, size)),
            rng.integers(-9, 9, (size, vocab), "b"),
        )
        values = {"weight": weight if axis else weight.T}
        if own.get("bias") is not None:
            values["bias"] = rng.integers(-99, 99, vocab)
        tensors = {name: _tensor(x, "float32") for name, x in values.items()}
        if (results := _results(layer, _tensor(hidden, "float32"), **tensors)) is not None:
            expected = hidden.astype("f") @ weight.astype("f") + values.get("bias", 0)
            alike = all(
                x.shape == expected.shape and np.allclose(x, expected, 2**-7) for x in results
            )
            return 1 if alike else None
    return None


def _tensor(values: np.ndarray, dtype: str) -> Tensor:
    x = cast(paddle.to_tensor(np.ascontiguousarray(values, "float32")), dtype)
    x.is_distributed = False
    return x


@paddle.no_grad()
def _results(layer: nn.Layer, x: Tensor, **parameters: Tensor) -> list[np.ndarray] | None:
    """Of its `forward` with these parameters, in both modes. None if it needs any others."""
    own = {name: None for name, value in parameter_table(layer).items() if value is None}
    if layer.sublayers() or len(parameter_table(layer)) > len(own) + len(parameters):
        return None
    results = []
    for training in (False, True):
        with swapped(layer, training=training, **{PARAMETER_TABLE: own | parameters}):
            try:
                results.append(to_host(layer.forward(x), "float64"))
            except Exception:  # it takes or returns something else
                return None
    return results
