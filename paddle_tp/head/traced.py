"""The head in a static graph, from stock Paddle ops.

A graph may not know the number of tokens, and a loop over an unknown size loses its gradients.
The vocabulary is always known, so this loops over slices of it, and merges their statistics just
as it merges those of ranks. Tokens that do not count are masked, not skipped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import paddle
from paddle import Tensor

from paddle_tp._paddle.autograd import Gradients, custom_gradient, needs_gradient
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import (
    after,
    cast,
    castable,
    computable,
    is_nonzero,
    join,
    narrow,
    pad,
    shape_of,
)
from paddle_tp.comm import collectives
from paddle_tp.head.loop import Shard
from paddle_tp.head.objectives import (
    ClassWeight,
    LabelObjective,
    local_statistics,
    merge_statistics,
    pack_statistics,
    start_merge,
)
from paddle_tp.head.prepare import Call
from paddle_tp.head.targets import mask_and_shift, mean_factors
from paddle_tp.kernels.interface import Coefficients, Extras, Logits, Statistics
from paddle_tp.kernels.portable import PortableBackend, PortableProjection, RowScaled, accurate_sum

# More slices are smaller, but the C allocator keeps small blocks, and the peak then grows.
_SLICES = 32
_NARROWEST_SLICE = 256
_ALL = slice(None)

ObjectiveFactory = Callable[[Tensor, ClassWeight | None], LabelObjective]


@dataclass(frozen=True)
class Slice:
    """Columns `start` to `stop` of this rank's shard."""

    start: int
    stop: int
    shard: Shard
    projection: PortableProjection
    logits: Logits

    def of(self, per_column: Tensor | None) -> Tensor | None:
        return None if per_column is None else narrow(per_column, 0, self.start, self.stop)


class TracedHead:
    def __init__(self, call: Call) -> None:
        backend = call.backend
        assert isinstance(backend, PortableBackend)
        if not min(call.widths):
            raise ValueError(
                "In a static graph every rank must hold part of the true vocabulary, but the "
                f"ranks hold {call.widths} entries."
            )
        self.call, self.backend, self.axis = call, backend, call.options.vocab_axis()
        self.hidden, *self.parameters = call.inputs
        self.weight_shape = list(self.parameters[0].shape)

    def hidden_matrix(self) -> Tensor:
        """[tokens + 1, H], with the spare token. Its gradient is summed over the ranks."""
        size = self.weight_shape[1 - self.axis]
        matrix = self.with_spare_token(self.whole_hidden.reshape([-1, size]))
        return matrix if self.call.slices else collectives.copy(matrix, self.call.group)

    def by_token(self, values: Tensor) -> Tensor:
        """[tokens + 1, K] -> the hidden states' leading shape, and then K."""
        return values[:-1].reshape([*shape_of(self.whole_hidden)[:-1], values.shape[1]])

    def with_spare_token(self, x: Tensor) -> Tensor:
        """A graph may be run on no tokens, which many ops refuse. This row of zeros is one more."""
        return paddle.concat([x, paddle.zeros([1, *x.shape[1:]], x.dtype)])

    @cached_property
    def whole_hidden(self) -> Tensor:
        call, hidden = self.call, cast(self.hidden, self.backend.sum_dtype)
        if not call.slices:
            return hidden
        known = call.slices if min(call.slices) >= 0 else None
        return collectives.all_gather(hidden, call.group, 0, known)

    def over_slices(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduce: Callable[[Slice], Sequence[Tensor]],
    ) -> list[list[Tensor]]:
        """For each of `reduce`'s results, its values on all slices.

        A slice waits for the results of the one before. The executor would otherwise make all
        slices' logits first.
        """
        shard, backend = self.call.shard, self.backend
        size = max(-(-shard.width // _SLICES), _NARROWEST_SLICE)
        x, weight = cast(x, backend.matmul_dtype), computable(weight)
        results: list[Sequence[Tensor]] = []
        for start in range(0, shard.width, size):
            stop = min(start + size, shard.width)
            places = paddle.arange(start, stop)
            for previous in results[-1] if results else ():
                places = after(places, previous)
            columns = paddle.gather(weight, places, self.axis)
            projection = backend.projection(columns, self.axis == 0, stop - start)
            part = None if bias is None else cast(narrow(bias, 0, start, stop), backend.sum_dtype)
            logits = Logits(projection.logits(x), part, self.call.options.transform())
            place = Shard(shard.start + start, stop - start, shard.vocab)
            results.append(reduce(Slice(start, stop, place, projection, logits)))
        return [list(values) for values in zip(*results, strict=True)]

    def merged(self, parts: list[Tensor], extras: Extras) -> Statistics:
        """The whole vocabulary's statistics, from those of this rank's slices."""
        local = merge_statistics(paddle, paddle.stack(parts), extras)
        packed = pack_statistics(paddle, local)
        return start_merge(paddle, self.call.shard, packed, extras).wait()


class TracedTokens(TracedHead):
    """A head with labels. Per-token tensors are flat."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        targets, dtype = call.targets, self.backend.sum_dtype
        labels = cast(targets.labels, "int64")
        weight = paddle.ones_like(labels, dtype)
        if targets.token_weight is not None:
            weight = cast(computable(targets.token_weight.detach()), dtype).reshape(
                shape_of(labels)
            )
        labels, weight = mask_and_shift(paddle, labels, weight, targets.ignore_index, targets.shift)
        labels, self.weight = (self.with_spare_token(x.reshape([-1])) for x in (labels, weight))
        self.counts = is_nonzero(self.weight)
        labels = paddle.where(self.counts, labels, paddle.zeros_like(labels))
        # A graph cannot raise ValueError. A bad label or shape makes the results NaN instead.
        valid = (labels >= 0) & (labels < call.shard.vocab)
        leading = shape_of(self.whole_hidden)[:-1]
        for given in (targets.labels, targets.token_weight) if len(leading) > 1 else ():
            for size, other in zip(leading, () if given is None else shape_of(given), strict=False):
                valid = valid & (paddle.full([], size - other, "int64") == 0)
        self.weight = self.weight / valid.astype(dtype) * valid.astype(dtype)
        self.labels = paddle.where(valid, labels, paddle.zeros_like(labels))
        self.class_weight = None
        if targets.class_weight is not None:
            whole, shard = cast(targets.class_weight.detach(), dtype), call.shard
            own = narrow(whole, 0, shard.start, shard.start + shard.width)
            self.class_weight = ClassWeight(
                own, paddle.gather(whole, self.labels), accurate_sum(whole, 0)
            )

    def results(self, make_objective: ObjectiveFactory) -> Tensor:
        """The objective's results, [size, tokens]. Backward makes each slice's logits again."""
        hidden = self.hidden_matrix()
        hidden = paddle.where(
            self.counts.unsqueeze(1).expand_as(hidden), hidden, paddle.zeros_like(hidden)
        )
        inputs = [hidden, *self.parameters]
        wanted = [needs_gradient(x) for x in inputs]
        targets = [self.labels, *(vars(self.class_weight).values() if self.class_weight else ())]

        def backward(upstream: Tensor, results: Tensor, *saved: Tensor) -> Gradients:
            x, weight, bias, labels, *class_weight = saved
            objective = make_objective(labels, ClassWeight(*class_weight) if class_weight else None)
            terms = objective.coefficients(results, upstream, _ALL)
            gradients = self._differentiate(objective, terms, wanted, x, weight, bias)
            return [None, *gradients, *[None] * len(targets)]

        objective = make_objective(self.labels, self.class_weight)
        results = self._evaluate(objective, *(x if x is None else x.detach() for x in inputs))
        return custom_gradient(
            lambda results, *_: results, backward, [results, *inputs, *targets], save_inputs=True
        )

    def _evaluate(
        self, objective: LabelObjective, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        def measure(part: Slice) -> list[Tensor]:
            labels, class_weight = objective.labels, part.of(objective.column_weight)
            return [
                local_statistics(
                    self.backend, part.shard, part.logits, labels, class_weight, objective.extras
                )
            ]

        (parts,) = self.over_slices(x, weight, bias, measure)
        return paddle.stack(list(objective.results(self.merged(parts, objective.extras), _ALL)))

    def _differentiate(
        self,
        objective: LabelObjective,
        terms: Coefficients,
        wanted: list[bool],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Gradients:
        backend, axis, columns = self.backend, self.axis, self.weight_shape[self.axis]
        sums: list[Tensor] = []  # of the hidden gradient, slice by slice

        def differentiate(part: Slice) -> list[Tensor]:
            labels, class_weight = objective.labels - part.shard.start, objective.column_weight
            gradient = backend.gradient(part.logits, labels, part.of(class_weight), terms)
            assert not isinstance(gradient, RowScaled)
            results = []
            if wanted[0]:
                share = cast(part.projection.input_gradient(gradient), backend.sum_dtype)
                sums.append(sums[-1] + share if sums else share)
                results.append(sums[-1])
            if wanted[1]:
                rows = cast(x, backend.matmul_dtype)
                results.append(part.projection.weight_gradient(gradient, rows))
            if wanted[2]:
                results.append(gradient.sum(0))
            return results

        found = iter(self.over_slices(x, weight, bias, differentiate))
        return [
            castable(next(found)[-1], dtype_name(self.hidden)) if wanted[0] else None,
            pad(join(next(found), axis), axis, columns) if wanted[1] else None,
            pad(join(next(found), 0), 0, columns) if wanted[2] else None,
        ]

    def counted(self, row: Tensor) -> Tensor:
        return paddle.where(self.counts, row, paddle.zeros_like(row))

    def weighted(self, row: Tensor) -> Tensor:
        return self.counted(row) * self.weight

    def like_labels(self, row: Tensor) -> Tensor:
        return row[:-1].reshape(shape_of(self.call.targets.labels))

    def ids(self, row: Tensor) -> Tensor:
        """Predicted ids in the labels' shape, with `ignore_index` where a token does not count."""
        ids = row.detach().astype("int64")
        ignored = paddle.full_like(ids, self.call.options.ignore_index)
        return self.like_labels(paddle.where(self.counts, ids, ignored))

    def loss(self, row: Tensor) -> Tensor:
        reduction, weight = self.call.options.reduction, self.weight
        if reduction == "none":
            return self.like_labels(self.weighted(row))
        if reduction == "mean":
            shares = weight * self.class_weight.of_labels if self.class_weight else weight
            weight = mean_factors(paddle, weight, shares, accurate_sum(shares, 0))
        return accurate_sum(self.counted(row) * weight, 0)


def refuse_static_graph(name: str) -> None:
    if not paddle.in_dynamic_mode():
        raise NotImplementedError(
            f"{name} cannot be part of a static graph. Call it eagerly, outside of "
            "to_static(full_graph=True), jit.save and enable_static()."
        )
