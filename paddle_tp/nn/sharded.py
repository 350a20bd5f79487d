"""The base of Layers that hold parts of dense parameters."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._paddle import Group, dtype_name, eager_mode, in_static_graph, to_param_attr
from paddle_tp._tensors import contiguous, narrow, to_host
from paddle_tp.comm import transport
from paddle_tp.comm.groups import check_group, shard_sizes, span, tensor_parallel_group


@dataclass(frozen=True)
class Cut:
    """One axis of a tensor, divided among a group's ranks."""

    axis: int
    group: Group
    sizes: list[int]


@dataclass(frozen=True)
class Placement:
    """Which block of a dense tensor this rank holds. Each cut divides what the one before left."""

    dense_shape: tuple[int, ...]
    cuts: tuple[Cut, ...]

    @classmethod
    def even(
        cls, dense_shape: Sequence[int], cuts: Sequence[tuple[int, Group | None]]
    ) -> "Placement":
        """Each (axis, group) cuts as `shard_range` does."""
        placement = cls(tuple(dense_shape), ())
        for axis, group in cuts:
            if group is not None:
                cut = Cut(axis, group, shard_sizes(placement.shape[axis], group.nranks))
                placement = cls(placement.dense_shape, (*placement.cuts, cut))
        return placement

    @property
    def spans(self) -> list[tuple[int, int]]:
        """(start, stop) on each axis."""
        spans = [(0, size) for size in self.dense_shape]
        for cut in self.cuts:
            start, stop = span(cut.sizes, cut.group.rank)
            spans[cut.axis] = (spans[cut.axis][0] + start, spans[cut.axis][0] + stop)
        return spans

    @property
    def shape(self) -> list[int]:
        return [stop - start for start, stop in self.spans]

    def take(self, dense: Tensor) -> Tensor:
        for axis, (start, stop) in enumerate(self.spans):
            dense = narrow(dense, axis, start, stop)
        return contiguous(dense)

    def join(self, block: Tensor) -> Tensor:
        """The dense tensor, on every rank. One all-gather for each cut."""
        for cut in reversed(self.cuts):
            block = transport.start_all_gather(block, cut.group, cut.axis, cut.sizes)()
        return block


class ShardedLayer(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self._placements: dict[str, Placement] = {}

    @property
    def placements(self) -> Mapping[str, Placement]:
        """By parameter name."""
        return self._placements

    def add_shard(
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
        for axis, size in enumerate(placement.dense_shape):
            ranks = math.prod(cut.group.nranks for cut in placement.cuts if cut.axis == axis)
            if ranks > size:
                raise ValueError(
                    f"{type(self).__name__} cannot divide axis {axis} of its {name}, of shape "
                    f"{list(placement.dense_shape)}, among {ranks} ranks."
                )
        attr, dtype = copy.copy(to_param_attr(attr)), paddle.get_default_dtype()
        static = in_static_graph()
        with eager_mode(), paddle.no_grad():
            dense = paddle.create_parameter(
                list(placement.dense_shape),
                # CPUs have no random kernels for half precision.
                "float64" if dtype == "float64" else "float32",
                attr=paddle.ParamAttr(initializer=attr.initializer),
                is_bias=is_bias,
                default_initializer=default_initializer,
            )
            if not dense._is_initialized():
                raise RuntimeError(f"{type(self).__name__} cannot be built under LazyGuard.")
            block = placement.take(dense.detach())
            values = to_host(block, dtype_name(block)) if static else None
        initializers = paddle.nn.initializer
        attr.initializer = initializers.Assign(values) if static else initializers.Constant()
        parameter = self.create_parameter(placement.shape, attr, dtype)
        if not static:
            parameter.set_value(block.astype(dtype))
            # Fleet reads these to skip shards when it broadcasts, and to add up their norms.
            parameter.is_distributed = bool(placement.cuts)
            if len(placement.cuts) == 1:
                parameter.split_axis = placement.cuts[0].axis
        self.share(name, parameter, placement)

    def share(self, name: str, parameter: Tensor, placement: Placement) -> None:
        """Hold a parameter that exists already."""
        setattr(self, name, parameter)
        self._placements[name] = placement


def layer_group(mp_group: Group | None) -> Group | None:
    """As in fleet's layers, None means fleet's model-parallel group."""
    return tensor_parallel_group() if mp_group is None else check_group(mp_group)
