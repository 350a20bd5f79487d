"""Norms whose parameters get their full gradient under sequence parallelism."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp._checks import flag, integer, number
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.layers import layer_norm_shape, norm_epsilon
from paddle_tp._paddle.modes import entry_point, is_tensor
from paddle_tp.comm.placement import Placement
from paddle_tp.nn.sharded import Self, ShardedLayer, check_twin, layer_group
from paddle_tp.ops.norm import layer_norm, rms_norm


class Norm(ShardedLayer):
    def _build(
        self, placement: Placement, epsilon: float, weight_attr: Any, bias_attr: Any
    ) -> None:
        self.epsilon = number("epsilon", epsilon, 0)
        self.weight = self.bias = None
        if weight_attr is not False:
            ones = paddle.nn.initializer.Constant(1.0)
            self._add_shard("weight", placement, weight_attr, default_initializer=ones)
        if bias_attr is not False:
            self._add_shard("bias", placement, bias_attr, is_bias=True)


class DenseTwinIsLayerNorm(Norm):
    @classmethod
    def from_dense(cls: type[Self], dense: paddle.nn.LayerNorm, **options: Any) -> Self:
        """This rank's part of `dense`. `options` are the constructor's other arguments."""
        check_twin(dense, paddle.nn.LayerNorm)
        weights = {"weight": dense.weight, "bias": dense.bias}
        absent = {f"{name}_attr": False for name, weight in weights.items() if weight is None}
        shape, epsilon = layer_norm_shape(dense), norm_epsilon(dense)
        return cls._from_weights(weights, shape, epsilon, **absent, **options)


class DenseTwinIsRMSNorm(Norm):
    @classmethod
    def from_dense(cls: type[Self], dense: paddle.nn.Layer, **options: Any) -> Self:
        """This rank's part of an RMS norm that has a weight, an epsilon and no bias."""
        weight, epsilon = getattr(dense, "weight", None), norm_epsilon(dense)
        if "rms" not in type(dense).__name__.lower() or not is_tensor(weight) or epsilon is None:
            raise TypeError(f"from_dense needs an RMS norm, got {type(dense).__name__}.")
        return cls._from_weights({"weight": weight}, list(dense.weight.shape), epsilon, **options)


class LayerNorm(DenseTwinIsLayerNorm):
    """`nn.LayerNorm` over the last axis, whose parameters are whole on every rank.

    With `sequence_parallel`, the ranks of `mp_group` hold different tokens, split along any other
    axis. Backward then sums the parameters' gradients itself, so do not mark them for fleet's
    sequence-parallel hooks. The other arguments are those of `nn.LayerNorm`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        sequence_parallel: bool = False,
        mp_group: Group | None = None,
    ) -> None:
        super().__init__()
        self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
        self.group = layer_group(mp_group) if self.sequence_parallel else None
        self._build(Placement((last_axis(normalized_shape),), ()), epsilon, weight_attr, bias_attr)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.group, epsilon=self.epsilon)


class RMSNorm(DenseTwinIsRMSNorm):
    """`x / sqrt(mean(x**2) + epsilon) * weight`. `sequence_parallel` is as in `LayerNorm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-6,
        weight_attr: Any = None,
        name: str | None = None,
        *,
        sequence_parallel: bool = False,
        mp_group: Group | None = None,
    ) -> None:
        super().__init__()
        self.sequence_parallel = flag("sequence_parallel", sequence_parallel)
        self.group = layer_group(mp_group) if self.sequence_parallel else None
        self._build(Placement((last_axis(normalized_shape),), ()), epsilon, weight_attr, False)

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.group, epsilon=self.epsilon)


def last_axis(normalized_shape: int | Sequence[int]) -> int:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if len(sizes) != 1:
        raise ValueError(f"normalized_shape must be the last axis alone, got {normalized_shape}.")
    return integer("normalized_shape", sizes[0], minimum=1)
