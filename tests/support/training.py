"""A tiny training run for the tests of checkpoints and clipping."""

from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import tensor_fusion_helper

from paddle_tp import nn
from paddle_tp.comm.agreement import share_objects
from paddle_tp.comm.groups import world_group


def build(outputs=7, dtype="float32", rate=None, optimizer=paddle.optimizer.AdamW, **options):
    model = paddle.nn.Sequential(
        nn.ColumnParallelLinear(4, outputs, has_bias=True), nn.LayerNorm(outputs)
    )
    model.to(dtype=dtype)
    rate = rate or paddle.optimizer.lr.StepDecay(0.1, 1)
    return model, optimizer(rate, parameters=model.parameters(), **options)


def distributed(optimizer, split_param=False):
    """Fleet's optimizer. `split_param` aligns its buffers as on a GPU, and knows no CPU's way."""
    configs = fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"]
    configs.split_param = split_param
    try:
        with mock.patch.object(tensor_fusion_helper, "get_current_device_type", lambda: "gpu"):
            return fleet.distributed_optimizer(optimizer)
    finally:
        configs.split_param = False


def step(model, optimizer, x=None):
    (model(paddle.eye(4) if x is None else x) ** 3).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
    if not isinstance(optimizer._learning_rate, float):
        optimizer._learning_rate.step()


def snapshot(model, optimizer=None):
    """This rank's bytes of each tensor, the optimizer's included, and the learning rate."""
    tensors = list(model.state_dict().values())
    if optimizer is not None:
        tensors += [x for kind in optimizer._accumulators.values() for x in kind.values()]
        tensors += optimizer._master_weights.values()
    return [x.numpy().tobytes() for x in tensors], optimizer and optimizer.get_lr()


def from_all(value):
    """Every rank's value. It also serves as a barrier."""
    return share_objects(value, world_group())


def on_first_rank(function):
    """Change files while the other ranks wait, and give them the result."""
    from_all(None)
    return from_all(function() if dist.get_rank() == 0 else None)[0]


def varied():
    """One tensor of each kind that a checkpoint stores in a way of its own."""
    model = paddle.nn.Layer()
    model.packed = nn.ColumnParallelLinear(5, 14, has_bias=False, gather_output=False, parts=[8, 6])
    model.half = nn.RowParallelLinear(9, 31, has_bias=False).to(dtype="bfloat16")
    model.frozen = nn.RMSNorm(3)
    model.tied = model.packed.weight
    model.register_buffer("long", paddle.zeros([70, 1000], "uint8"))  # pickle gives it no frame
    model.register_buffer("number", paddle.zeros([], "float64"))
    return model, paddle.optimizer.AdamW(0.1, parameters=model.parameters(), multi_precision=True)
