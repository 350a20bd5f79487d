"""Strict CPU ranks do what NCCL ranks do, and refuse what they refuse."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops

from paddle_tp._paddle import graphs
from paddle_tp._paddle.groups import fleet_strategy
from paddle_tp.comm import transport
from support.cases import assert_close, tensor

pytestmark = pytest.mark.on(2)


def everyones(group, *shape):
    """Small integers, which every dtype adds exactly."""
    return np.random.default_rng(0).integers(1, 6, (group.nranks, *shape)).astype(float)


def test_fleet_keeps_its_gpu_defaults(group):
    ours, default = fleet_strategy(), fleet.DistributedStrategy()
    assert group.backend == "NCCL" and ours.pipeline_configs == default.pipeline_configs
    for name in ("mp_configs", "pp_configs"):
        assert ours.hybrid_configs[name] == default.hybrid_configs[name]


@pytest.mark.on(3)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
@pytest.mark.parametrize("width", [2, 700])  # the second takes several exchanges
def test_the_collectives_give_nccls_results(group, dtype, width):
    values, rank = everyones(group, 3, width), group.rank

    def mine():
        return tensor(values[rank], dtype)

    for op, reduce in {"SUM": np.sum, "MAX": np.max, "MIN": np.min, "PROD": np.prod}.items():
        dist.all_reduce(x := mine(), getattr(dist.ReduceOp, op), group)
        assert_close(x, reduce(values, 0), 0)
    dist.reduce(x := mine(), 1, group=group)
    assert_close(x, values.sum(0) if rank == 1 else values[rank], 0)
    dist.broadcast(x := mine(), 2, group)
    assert_close(x, values[2], 0)
    dist.all_gather(parts := [], mine(), group)
    assert_close(paddle.stack(parts), values, 0)
    dist.gather(mine(), parts := [], 1, group)
    if rank == 1:
        assert_close(paddle.stack(parts), values, 0)
    row = paddle.empty([1, width], dtype)
    dist.stream.reduce_scatter(row, mine(), group=group, use_calc_stream=True)
    assert_close(row[0], values.sum(0)[rank], 0)
    dist.scatter(row, mine().split(3), 1, group)
    assert_close(row[0], values[1, rank], 0)
    dist.alltoall(parts := [], mine().split(3), group)
    assert_close(paddle.concat(parts), values[:, rank], 0)
    uneven = paddle.empty([3 * rank, width], dtype)
    dist.alltoall_single(uneven, mine(), [0, 1, 2], [rank] * 3, group)
    assert_close(uneven, values[:, [[], [0], [1, 2]][rank]].reshape(-1, width), 0)


@pytest.mark.on(3)
def test_half_precision_is_rounded_after_each_term(group):
    dist.all_reduce(
        x := tensor(np.array([[256, 1, 1][group.rank]], float), "bfloat16"), group=group
    )
    assert_close(x, np.array([256.0]), 0)


def test_an_asynchronous_result_appears_only_at_wait(group):
    x, gathered = paddle.ones([2]), paddle.zeros([4])
    task = dist.all_reduce(x, group=group, sync_op=False)
    assert x.isnan().all()
    task.wait()
    assert x.tolist() == [2, 2]
    # The calls of a group run in order, so the second needs no wait for the first.
    dist.all_reduce(x, group=group, sync_op=False)
    task = dist.stream.all_gather(gathered, x, group, sync_op=False)
    assert gathered.isnan().all()
    task.wait()
    assert gathered.tolist() == [4] * 4


def test_a_buffer_that_is_reused_before_wait_is_reported(group):
    task = dist.stream.all_gather(paddle.zeros([4]), x := paddle.ones([2]), group, sync_op=False)
    x.zero_()
    with pytest.raises(RuntimeError, match="race"):
        task.wait()


def test_what_nccl_refuses_is_refused(group):
    strided, peer = paddle.ones([2, 3]).T, 1 - group.rank
    for call in (dist.send, dist.recv, dist.broadcast, dist.reduce):
        with pytest.raises(ValueError, match="contiguous"):
            call(strided, peer, group=group)
    with pytest.raises(ValueError, match="not empty"):
        dist.all_reduce(paddle.zeros([0, 2]), group=group)
    with pytest.raises(TypeError, match="cannot send int16"):
        dist.all_reduce(paddle.zeros([2], "int16"), group=group)
    with pytest.raises(ValueError, match="cannot turn 3 elements into 2"):
        dist.stream.reduce_scatter(paddle.zeros([2]), paddle.zeros([3]), group=group)
    with pytest.raises(ValueError, match="one dtype"):
        dist.stream.all_gather(paddle.zeros([2], "int32"), paddle.zeros([1]), group)


def test_calls_that_do_not_match_raise_where_nccl_would_hang(group):
    with pytest.raises(RuntimeError, match=r"\(4 bytes\) while rank 1 .*\(8 bytes\)"):
        dist.all_reduce(paddle.ones([1 + group.rank]), group=group)
    with pytest.raises(RuntimeError, match=r"all_reduce .* while rank 1 calls barrier"):
        dist.barrier(group) if group.rank else dist.all_reduce(paddle.ones([1]), group=group)
    if group.rank == 0:
        dist.send(paddle.ones([3]), 1, group)
    else:
        with pytest.raises(RuntimeError, match="sent 12 bytes of float32, but recv expects 8"):
            dist.recv(paddle.ones([2]), 0, group)


@pytest.mark.on(3)
def test_a_batch_goes_round_a_ring_in_any_order(group):
    received, rank = paddle.zeros([2]), group.rank
    tasks = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, received, (rank - 1) % 3, group),
            dist.P2POp(dist.isend, paddle.full([2], rank), (rank + 1) % 3, group),
        ]
    )
    assert received.isnan().all()
    for task in tasks:
        task.wait()
    assert received.tolist() == [(rank - 1) % 3] * 2


def test_kernels_take_only_the_dtypes_that_the_gpu_registers(group):
    for op in (mp_ops._c_identity, mp_ops._c_concat, mp_ops._c_split):
        with pytest.raises(TypeError, match="is uint8"):
            op(paddle.ones([2, 2], "uint8"), group=group)
    with pytest.raises(TypeError, match="logits is bfloat16"):
        fleet.meta_parallel.ParallelCrossEntropy()(
            paddle.ones([2, 2]).astype("bfloat16"), paddle.zeros([2, 1], "int64")
        )


def test_a_static_graph_on_a_gpu_registers_its_communicator(group, monkeypatch):
    made, manager = [], paddle.base.core.CommContextManager
    for module in (transport, graphs):
        monkeypatch.setattr(module, "device_type", lambda: "gpu")
    monkeypatch.setattr(transport, "_REGISTERED", "has_a_pretended_communicator")
    monkeypatch.setattr(manager, "create_nccl_comm_context", lambda _, *a: made.append(a), False)
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        transport.start_all_reduce(paddle.ones([2]), group)
    assert made == [(str(group.id), group.rank, 2)]


def test_c_concat_and_its_gradient(group):
    values = everyones(group, 2, 3)
    joined = mp_ops._c_concat(x := tensor(values[group.rank], trainable=True), group)
    assert_close(joined, np.concatenate(values, -1), 0)
    (joined.square().sum() / 2).backward()
    assert_close(x.grad, values[group.rank], 0)
