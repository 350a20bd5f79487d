"""Paddle's `sharded_state_dict` protocol, on which its distributed checkpoints build."""

from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from paddle_tp.comm.agreement import checksum
from paddle_tp.comm.placement import Placement, placement_of


def sharded_state_dict(layer: paddle.nn.Layer, structured_name_prefix: str = "") -> dict[str, Any]:
    """`Layer.sharded_state_dict` for a layer that holds shards."""
    state = paddle.nn.Layer.sharded_state_dict(layer, structured_name_prefix)
    for name, x in own_shards(layer).items():
        placement = placement_of(x)
        if placement is not None and state.pop(structured_name_prefix + name, None) is not None:
            weight = _sharded_weight(structured_name_prefix + name, x, placement)
            state[weight.key] = weight
    return state


def own_shards(layer: paddle.nn.Layer) -> dict[str, Tensor]:
    """The shards among a layer's own parameters and buffers."""
    own = layer.named_parameters(include_sublayers=False, remove_duplicate=False)
    tensors = (*own, *layer.named_buffers(include_sublayers=False))
    return {name: x for name, x in tensors if is_shard(x)}


def is_shard(x: Any) -> bool:
    return isinstance(x, Tensor) and bool(getattr(placement_of(x), "cuts", None))


def _sharded_weight(key: str, x: Tensor, placement: Placement) -> Any:
    """Paddle knows one box for each tensor and rank, and a packed weight's shard is several.

    Such shards are described as lying side by side, as fleet's are. That is not the dense order, so
    their key names the split, and a load under any other split fails for want of it.
    """
    splits = [(cut.axis, cut.ranges) for cut in placement.cuts if cut.ranges is not None]
    shape = list(placement.dense_shape)
    if any(len(own) != 1 for _, ranges in splits for own in ranges):
        ranks = "x".join(str(group.nranks) for group in placement.groups)
        listed = [[axis, [[*map(list, own)] for own in ranges]] for axis, ranges in splits]
        key += f".packed_for_{ranks}_ranks_{checksum(repr(listed).encode()) % 16**6:06x}"
        for cut in placement.cuts:
            shape[cut.axis] = max(shape[cut.axis], sum(cut.sizes))
        cuts = tuple(replace(cut, ranges=None) for cut in placement.cuts)
        placement = Placement(tuple(shape), cuts)
    offset = tuple(start for start, _ in placement.spans)
    return paddle.distributed.ShardedWeight(key, x, tuple(x.shape), tuple(shape), offset)
