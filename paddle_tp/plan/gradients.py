"""Full gradients for values that every rank holds but uses for its own share of the work."""

from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from paddle_tp._paddle.autograd import custom_gradient, needs_gradient
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import PARAMETER_TABLE, parameter_table
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._paddle.tensors import cast, computable
from paddle_tp.comm import collectives, transport
from paddle_tp.nn.norm import LayerNorm, RMSNorm
from paddle_tp.nn.sharded import copy_on_same_ranks
from paddle_tp.ops.matmul import widen
from paddle_tp.plan.changes import Changes, OnRanks
from paddle_tp.plan.scope import current_scope, is_local, tensors_in


class GradientSums(OnRanks):
    """Hooks that all-reduce the gradients of whole parameters inside split layers.

    A hook on the parameter itself serves however the layer's code gets at it, also in a recompute.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.exempt: list[Tensor] = []  # parameters whose op sums their gradient
        self._norms: list[Layer] = []
        self.hooked: list[Tensor] = []
        self._handles: dict[int, Any] = {}  # by the id of each parameter that is taken care of

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientSums":
        """A parameter's copy has none of its hooks."""
        memo[id(self._handles)] = {}
        twin = copy_on_same_ranks(self, memo)
        for parameter in twin.hooked:
            twin._hook(parameter)
        return twin

    def cover(self, layer: Layer) -> None:
        """Call it before each forward pass too, for the parameters that were added since."""
        for sublayer in layer.sublayers(include_self=True):
            if isinstance(sublayer, LayerNorm | RMSNorm):  # they may write to `main_grad` directly
                if sublayer.group is None:
                    sublayer.group = self.group
                    self._norms.append(sublayer)
                continue
            for name, parameter in parameter_table(sublayer).items():
                if parameter is None or parameter.is_distributed or id(parameter) in self._handles:
                    continue
                if any(parameter is other for other in self.exempt):
                    self._handles[id(parameter)] = None
                    continue
                if hasattr(parameter, "main_grad"):
                    raise RuntimeError(
                        f"{type(sublayer).__name__}.{name} got its main_grad before its gradient "
                        "was set to be summed over the ranks. Add it before parallelize."
                    )
                self.hooked.append(parameter)
                self._hook(parameter)

    def covers(self, parameter: Tensor) -> bool:
        return id(parameter) in self._handles

    def remove(self) -> None:
        for handle in filter(None, self._handles.values()):
            handle.remove()
        for norm in self._norms:
            norm.group = None

    def _hook(self, parameter: Tensor) -> None:
        group = self.group

        def summed(gradient: Tensor) -> Tensor:
            total = transport.start_all_reduce(widen(gradient), group).wait()
            return cast(total, dtype_name(gradient))

        # Paddle refuses hooks on a frozen parameter, which may be thawed later.
        frozen, parameter.stop_gradient = parameter.stop_gradient, False
        self._handles[id(parameter)] = parameter.register_hook(summed)
        parameter.stop_gradient = frozen


class ViewedParameters(dict[str, Any]):
    """A layer's parameters, which a running parallelized model sees through `view(name, value)`."""

    def __init__(self, table: dict[str, Any], view: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__(table.items())
        self.views = [*getattr(table, "views", []), view]

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if value is not None and current_scope() is not None:
            for view in self.views:
                value = view(name, value)
        return value

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)  # as a ParameterList iterates


def view_parameters(layer: Layer, view: Callable[[str, Tensor], Tensor], changes: Changes) -> None:
    changes.on_revert(_unview, layer, type(parameter_table(layer)))
    vars(layer)[PARAMETER_TABLE] = ViewedParameters(parameter_table(layer), view)


def _unview(layer: Layer, kind: type) -> None:
    if kind is not ViewedParameters:
        vars(layer)[PARAMETER_TABLE] = kind(parameter_table(layer).items())


def copies(arguments: Any, group: Group) -> dict[int, Tensor]:
    """By id, Megatron's f of each replicated argument: identity forward, all-reduce backward."""
    distinct = {id(x): x for x in tensors_in(arguments)}
    return {
        key: collectives.copy(x, group)
        for key, x in distinct.items()
        if needs_gradient(x) and paddle.is_floating_point(x) and not is_local(x)
    }


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return custom_gradient(lambda x: x, lambda g: [computable(g) * factor], [x])
