"""The plain mode: what `init` repairs on gloo, and that the repairs are still needed."""

import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp.comm.gloo import mailboxes
from support.cases import assert_close, own, tensor

pytestmark = pytest.mark.on("plain")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("sizes", [[2, 2], [3, 1], [0, 4]])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_collectives_make_up_for_what_gloo_lacks(group, dtype, sizes, axis):
    values = np.random.default_rng(0).integers(-9, 9, (2, 4, 4)).astype(float)
    x = tensor(values[group.rank], dtype, trainable=True, strided=True)
    part = tp.comm.reduce_scatter(tp.comm.copy(x, group), group, axis, sizes)
    assert_close(part, own(values.sum(0), axis, sizes, group), 0)
    whole = tp.comm.gather(part, group, axis, sizes)
    assert_close(whole, values.sum(0), 0)
    whole.backward(tensor(values[0], dtype))
    assert_close(x.grad, 2 * values[0], 0)


def test_float16_is_added_up_rightly(group):
    summed, reduced, bare = (paddle.full([4], 1.5).astype("float16") for _ in range(3))
    dist.all_reduce(summed, group=group)
    dist.reduce(reduced, group.ranks[0], group=group)
    group.process_group.allreduce(bare).wait()
    assert summed.astype("float32").tolist() == [3.0] * 4 != bare.astype("float32").tolist()
    assert group.rank != 0 or reduced.astype("float32").tolist() == [3.0] * 4


@pytest.mark.on("data2")
def test_data_parallel_refuses_the_float16_that_it_would_get_wrong():
    with pytest.raises(ValueError, match="float16 gradients"):
        paddle.DataParallel(paddle.nn.Linear(2, 2).to(dtype="float16"))


def test_fleets_kernels_still_raise_on_a_cpu(group):
    with pytest.raises(RuntimeError, match="cpu kernel"):
        paddle._C_ops.c_identity(paddle.ones([2]), group.id, True, True)


def test_a_stage_that_runs_ahead_queues_only_so_much():
    group = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    count, sent = 3 * mailboxes.QUEUED_MESSAGES, []

    def send_all():
        for i in range(count):
            dist.isend(paddle.full([2], i), group.ranks[1], group).wait()
            sent.append(i)

    if group.rank == 0:
        (sender := threading.Thread(target=send_all)).start()
        sender.join(0.3)
        assert len(sent) <= mailboxes.QUEUED_MESSAGES + 1
        dist.barrier()
        sender.join()
    else:
        dist.barrier()
        buffers = paddle.zeros([2, count])
        tasks = [dist.irecv(buffers[:, i], group.ranks[0], group) for i in range(count)]
        for task in reversed(tasks):
            task.wait()
        assert buffers.tolist() == [list(range(count))] * 2
