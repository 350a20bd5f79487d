"""The base of Layers that hold parts of dense parameters."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import paddle
from paddle import Tensor

from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import to_param_attr
from paddle_tp._paddle.modes import dtype_name, eager_mode, has_data, in_static_graph
from paddle_tp._paddle.names import lookup
from paddle_tp._paddle.tensors import sum_dtype, to_host
from paddle_tp.comm import guards
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.grid import Layout
from paddle_tp.comm.groups import check_group, tensor_parallel_group
from paddle_tp.comm.placement import Placement, place
from paddle_tp.nn.sharded_weights import sharded_state_dict

Self = TypeVar("Self", bound="ShardedLayer")
Copied = TypeVar("Copied")


class ShardedLayer(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self._placements: dict[str, Placement] = {}
        self._agreeing = False
        guards.install()
        if paddle.distributed.get_world_size() > 1:
            lookup("paddle_tp.state.libraries:install", "saving")()  # `state` builds on this folder

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """Paddle's description of this rank's shards, for `dist.save_state_dict`."""
        return sharded_state_dict(self, structured_name_prefix)

    @property
    def takes_token_slices(self) -> bool:
        """Whether the tensor-parallel ranks hold different tokens here, which fleet must know."""
        return bool(getattr(self, "sequence_parallel", False)) or hasattr(self, "layout")

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        return copy_on_same_ranks(self, memo)

    @contextmanager
    def _together(self, groups: Sequence[Group | None]) -> Iterator[None]:
        """Build in this block, so that all ranks of these groups succeed or all of them raise."""
        with ExitStack() as stack:
            call = type(self).__name__
            agreements = [
                stack.enter_context(Agreement(group, call, skippable=True))
                for group in ([] if self._agreeing else groups)
            ]
            stack.callback(setattr, self, "_agreeing", self._agreeing)
            self._agreeing = True
            yield
            for agreement in agreements:
                for name, placement in self._placements.items():
                    agreement.same(**{f"The dense shape of {name}": list(placement.dense_shape)})
                    for cut in placement.cuts[:1]:
                        agreement.same(**{f"The split of {name}": cut.ranges or cut.sizes})

    def _add_shard(
        self,
        name: str,
        placement: Placement,
        attr: Any = None,
        *,
        is_bias: bool = False,
        default_initializer: Any = None,
    ) -> None:
        """Create the parameter `name`, as a block of what a dense layer would start with.

        The initializer runs on the dense shape, so fan-in, fan-out and `Assign` mean what they
        do there, and one seed gives one model on every layout. The dense tensor is then freed.
        """
        with self._together(placement.groups):
            attr = copy.copy(to_param_attr(attr))
            dtype, static = paddle.get_default_dtype(), in_static_graph()
            with eager_mode(), paddle.no_grad():
                block = self._first_value(
                    name,
                    placement,
                    sum_dtype(dtype),  # CPUs have no random kernels for half precision
                    attr=paddle.ParamAttr(initializer=attr.initializer),
                    is_bias=is_bias,
                    default_initializer=default_initializer,
                )
                values = to_host(block, dtype_name(block)) if static else None
            initializers = paddle.nn.initializer
            attr.initializer = initializers.Assign(values) if static else initializers.Constant()
            parameter = self.create_parameter(placement.shape, attr, dtype)
            if not static:
                parameter.set_value(block.astype(dtype))
                place(parameter, placement)
            self._share(name, parameter, placement)

    def _first_value(self, name: str, placement: Placement, dtype: str, **options: Any) -> Tensor:
        layer, shape = type(self).__name__, list(placement.dense_shape)
        for axis, size in enumerate(shape):
            ranks = math.prod(cut.group.nranks for cut in placement.cuts if cut.axis == axis)
            if ranks > size:
                raise ValueError(
                    f"{layer} cannot divide axis {axis} of its {name}, of shape {shape}, among "
                    f"{ranks} ranks."
                )
        value = paddle.create_parameter(shape, dtype, **options)
        if not has_data(value):
            raise RuntimeError(f"{layer} cannot be built under LazyGuard.")
        # `Assign` gives the parameter the shape of its values. Fleet's layers take a shard's.
        if list(value.shape) == shape:
            return placement.take(value.detach())
        if list(value.shape) == placement.shape:
            return value.detach()
        raise ValueError(
            f"The initializer of {layer}'s {name} has shape {list(value.shape)}. It must have the "
            f"dense shape, {shape}, or that of this rank's shard, {placement.shape}."
        )

    def _share(self, name: str, parameter: Tensor, placement: Placement) -> None:
        """Hold a parameter that exists already."""
        setattr(self, name, parameter)
        self._placements[name] = placement

    @classmethod
    def _from_weights(
        cls: type[Self], weights: Mapping[str, Tensor | None], *args: Any, **kwargs: Any
    ) -> Self:
        """Build the layer with this rank's blocks of these dense parameters, and their settings."""
        present = {name: weight for name, weight in weights.items() if weight is not None}
        random_state = paddle.get_rng_state()
        with default_dtype(next(map(dtype_name, present.values()), paddle.get_default_dtype())):
            layer = cls(*args, **kwargs)
        paddle.set_rng_state(random_state)
        for name, dense in present.items():
            parameter = getattr(layer, name)
            parameter.set_value(layer._placements[name].take(dense.detach()))
            for setting in ("trainable", "optimize_attr", "regularizer", "need_clip"):
                setattr(parameter, setting, copy.copy(getattr(dense, setting)))
        return layer


def placements_of(layer: paddle.nn.Layer) -> Mapping[str, Placement]:
    """By name, those of the layer's own parameters."""
    return layer._placements if isinstance(layer, ShardedLayer) else {}


def copy_on_same_ranks(original: Copied, memo: dict[int, Any]) -> Copied:
    """A `__deepcopy__` whose result shares the process groups, which cannot be copied."""
    for value in vars(original).values():
        if isinstance(value, Group | Layout):
            memo.setdefault(id(value), value)
    twin = memo[id(original)] = object.__new__(type(original))
    vars(twin).update(copy.deepcopy(vars(original), memo))
    return twin


def layer_group(mp_group: Group | None) -> Group | None:
    """As in fleet's layers, None means fleet's model-parallel group."""
    return tensor_parallel_group() if mp_group is None else check_group(mp_group)


def check_twin(dense: Any, *kinds: type) -> None:
    if not isinstance(dense, kinds):
        names = " or ".join(f"paddle.nn.{kind.__name__}" for kind in kinds)
        raise TypeError(f"from_dense needs a {names}, got {type(dense).__name__}.")


@contextmanager
def default_dtype(dtype: str) -> Iterator[None]:
    before = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(before)
