"""A single linear under the style `Columns` or `Rows`."""

from collections.abc import Callable

from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.tensors import narrow
from paddle_tp.comm import collectives
from paddle_tp.comm.placement import Placement, in_dense_order
from paddle_tp.nn.linear import gather_features
from paddle_tp.ops.linear import add_bias
from paddle_tp.plan.changes import OnRanks
from paddle_tp.plan.projections import ModelLinear
from paddle_tp.plan.sequence import running_tokens


class SingleLinear(OnRanks):
    """Runs it. With `whole`, the features on its split side are all there outside of it."""

    def __init__(
        self,
        name: str,
        linear: ModelLinear,
        placement: Placement,
        group: Group,
        *,
        whole: bool,
        sliced: bool,
    ) -> None:
        super().__init__(group)
        self._name, self._linear, self._placement = name, linear, placement
        self._whole, self._sliced = whole, sliced

    def columns(self, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
        (cut,) = self._placement.cuts
        if (tokens := running_tokens(self._name, self._sliced)) is None:
            y = stock(collectives.copy(x, self.group))
            return gather_features(y, cut) if self._whole else y
        y = stock(tokens.all_gather(tokens.only_slice(self._name, x)))
        if not self._whole:
            return y
        y = collectives.all_gather(y, self.group, -1, cut.sizes)
        return tokens.own(in_dense_order(y, y.ndim - 1, cut))

    def rows(self, stock: Callable[..., Tensor], x: Tensor) -> Tensor:
        if (tokens := running_tokens(self._name, self._sliced)) is None:
            if self._whole:
                x = collectives.split(x, self.group, -1, self._placement.cuts[0].sizes)
            term, bias = self._linear.partial_product(stock, x)
            return add_bias(collectives.all_reduce(term, self.group), bias, [])
        if self._whole:
            x = tokens.all_gather(tokens.only_slice(self._name, x))
            x = narrow(x, x.ndim - 1, *self._placement.spans[0])
        term, bias = self._linear.partial_product(stock, x)
        return add_bias(tokens.reduce_scatter(self._name, term), bias, [self.group])
