"""Under fleet's GPU defaults, Paddle's wrappers keep each rank's tokens and shards, or refuse."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication as p2p
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils import hybrid_parallel_util

import paddle_tp as tp
from support.cases import assert_close, tensor
from support.fleet_init import as_after, either_start

pytestmark = pytest.mark.on(2)
X = np.random.default_rng(0).normal(size=(2, 3, 4))  # each rank's tokens


class Calls(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@either_start
def test_layers_on_token_slices_get_each_ranks_own_input(group, start, monkeypatch):
    as_after(start, monkeypatch)
    dense = paddle.nn.Linear(4, 6, bias_attr=False)
    layer = tp.nn.ColumnParallelLinear.from_dense(
        dense, sequence_parallel=True, gather_output=False
    )
    y = fleet.distributed_model(layer)(tensor(X[group.rank]))
    assert_close(tp.comm.gather(y, group, -1), X.reshape(6, 4) @ dense.weight.numpy())


def test_other_models_still_get_the_first_ranks_input(group):
    dense = paddle.nn.Linear(4, 6, bias_attr=False)
    layer = tp.nn.ColumnParallelLinear.from_dense(dense, gather_output=True)
    model = fleet.distributed_model(layer)
    assert_close(model(tensor(X[group.rank])), X[0] @ dense.weight.numpy())
    model(tensor(X[0]))


class Embeds(paddle.nn.Layer):
    """Whole ids, and a term for each of this rank's tokens."""

    def __init__(self, ours):
        super().__init__()
        self.ours = ours
        kind = tp.nn if ours else fleet.meta_parallel
        self.table = kind.VocabParallelEmbedding(
            6, 4, **{"sequence_parallel": True} if ours else {}
        )
        self.table.weight.set_value(tensor(X[dist.get_rank()]))

    def forward(self, positions, input_ids):
        group, x = tp.tensor_parallel_group(), self.table(input_ids)
        x = x if self.ours else tp.comm.split(x, group)
        return tp.comm.all_gather(x + positions.astype("float32")[..., None], group)


@pytest.mark.parametrize("ours", [True, False])
def test_a_model_that_embeds_whole_ids_may_rely_on_the_broadcast(group, ours):
    model, table, rank = fleet.distributed_model(Embeds(ours)), X.reshape(6, 4), group.rank
    ids = np.array([[[4], [1]], [[0], [5]]])
    y = model(positions=tensor(np.array([[rank]])), input_ids=tensor(ids[rank]))
    assert_close(y, table[ids[0]])
    if ours:  # with equal ids, the other inputs are slices
        y = model(positions=tensor(np.array([[rank]])), input_ids=tensor(ids[0]))
        assert_close(y, table[ids[0]] + [[[0]], [[1]]])


def test_partial_sends_are_refused_only_where_they_would_splice(group, monkeypatch):
    """With one stage, so that a refusal leaves nobody waiting."""
    monkeypatch.setattr(p2p, "_hcg", fleet.get_hybrid_communicate_group())
    monkeypatch.setattr(p2p, "_enable_partial_send_recv", True)
    for name in ("_batched_p2p_ops", "_p2p_ops"):
        monkeypatch.setattr(p2p, name, lambda *_: [])
    meta, rank = p2p.SendRecvMeta(), group.rank

    def send(forward, backward=None, **options):
        p2p._p2p_helper(forward, backward, False, False, send_recv_meta=meta, **options)

    for sent in (
        [tensor(X[rank])],
        [None, tensor(X[rank], "bfloat16")],
        [(tensor(X[0]), tensor(X[rank] > 0, "bool"))],
        [paddle.ones([2 + rank])],
    ):
        with pytest.raises(ValueError, match="enable_partial_send_recv"):
            send(*sent)
    send(tensor(X[0] * (1 + rank / 256)))
    send(tensor(X[rank, :, 0]))  # an odd size goes whole
    send(tensor(X[rank]), batch_p2p_comm=False)


@pytest.mark.parametrize("op", ["all_gather", "linear", "loss"])
def test_an_op_on_token_slices_refuses_inputs_that_were_overwritten(group, op):
    weight, sliced = paddle.ones([4, 2]), {"group": group, "sequence_parallel": True}
    function = {
        "all_gather": lambda x: tp.comm.all_gather(x, group),
        "linear": lambda x: tp.ops.column_parallel_linear(x, weight, None, **sliced),
        "loss": lambda x: tp.linear_cross_entropy(x, weight, paddle.zeros([6], "int64"), **sliced),
    }[op]
    model = fleet.distributed_model(Calls(function))
    with pytest.raises(ValueError, match="need_broadcast_data = False"):
        model(tensor(X[group.rank]))
    assert_close(model(tensor(X[0])), function(tensor(X[0])).numpy())


@pytest.mark.on(2, "sharding2-tensor2")
@pytest.mark.parametrize("layers", [tp.nn, fleet.meta_parallel], ids=["ours", "fleets"])
def test_data_parallel_keeps_the_shards(group, layers):
    hybrid = fleet.get_hybrid_communicate_group()
    replicas = hybrid.get_sharding_parallel_group()
    if replicas.nranks == 1:
        replicas = hybrid.get_data_parallel_group()
    layer = layers.ColumnParallelLinear(4, 6, has_bias=False, gather_output=False)
    layer.weight.set_value(paddle.full([4, 3], dist.get_rank()))
    model = paddle.DataParallel(layer, group=replicas)
    assert_close(layer.weight, np.full((4, 3), group.rank), 0)
    model(tensor(X[max(replicas.rank, 0)])).sum().backward()
    expected = X[: replicas.nranks].sum(1).mean(0)
    assert_close(layer.weight.grad, np.repeat(expected[:, None], 3, 1))


@either_start
def test_wrappers_that_would_mix_shards_are_refused(group, start, monkeypatch):
    as_after(start, monkeypatch)
    layer = tp.nn.RowParallelLinear(4, 6)
    before, parameters = layer.weight.numpy(), layer.parameters()
    optimizer = paddle.optimizer.SGD(1.0, parameters)
    for wrap in (
        lambda: paddle.DataParallel(layer),
        lambda: paddle.DataParallel(layer, None, 25, 1, False, group),
        lambda: GroupShardedOptimizerStage2(parameters, optimizer, group=group),
        lambda: GroupShardedStage3(layer, optimizer),
    ):
        with pytest.raises(ValueError, match="hold different shards"):
            wrap()
    assert_close(layer.weight, before, 0)


@pytest.mark.on("data2")
def test_shards_over_fleets_data_group_are_refused():
    hybrid = fleet.get_hybrid_communicate_group()
    layer = tp.nn.RowParallelLinear(4, 6, mp_group=hybrid.get_data_parallel_group())
    with pytest.raises(ValueError, match="hold different shards"):
        fleet.distributed_model(layer)
    with pytest.raises(ValueError, match="hold different shards"):
        hybrid_parallel_util.broadcast_dp_parameters(layer, hybrid)
