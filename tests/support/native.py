"""Stand-ins for what Paddle offers only on GPUs and XPUs, on top of real gloo ranks.

They sit below Paddle's Python wrappers, so those run as they are, and they enforce the rules of
the native kernels. An asynchronous result appears only at `wait()`.
"""

import importlib.util
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.layers.mpu import mp_ops


class Task:
    def __init__(self, log, out, value, sync):
        self.log, self.out, self.value = log, out, value.astype(out.dtype).reshape(out.shape)
        if sync:
            self.wait()
        else:
            out.copy_(paddle.full(out.shape, -77, "float32").astype(out.dtype), False)

    def wait(self):
        if self.value is not None:
            self.log.append("wait")
            self.out.copy_(self.value, False)
            self.value = None


class ProcessGroup:
    def __init__(self, gloo):
        self.gloo, self.log = gloo, []

    def name(self):
        return "NCCL"

    def everyones(self, call, x):
        self.log.append(call)
        assert x.is_contiguous(), f"{call} needs a contiguous tensor"
        assert 0 not in x.shape, f"{call} needs a tensor that is not empty"
        shapes, parts = [], []
        dist.all_gather(shapes, paddle.to_tensor([*x.shape, *[0] * (8 - x.ndim)]), self.gloo)
        assert all(np.array_equal(s, shapes[0]) for s in shapes), f"{call} needs equal parts"
        wide = x.dtype in (paddle.int64, paddle.float64)
        dist.all_gather(parts, x.detach() if wide else x.detach().astype("float32"), self.gloo)
        return paddle.stack(parts)

    def all_reduce(self, x, op, sync_op):
        assert op == paddle.base.core.ReduceOp.SUM
        return Task(self.log, x, self.everyones("all_reduce", x).sum(0), sync_op)

    def all_reduce_on_calc_stream(self, x, op):
        return self.all_reduce(x, op, True)

    def all_gather_into_tensor(self, out, x, sync_op):
        assert list(out.shape) == [x.shape[0] * self.gloo.nranks, *x.shape[1:]]
        assert out.dtype == x.dtype
        return Task(self.log, out, self.everyones("all_gather", x), sync_op)

    def reduce_scatter_tensor(self, out, x, op, sync_op):
        assert list(x.shape) == [out.shape[0] * self.gloo.nranks, *out.shape[1:]]
        assert out.dtype == x.dtype and op == paddle.base.core.ReduceOp.SUM
        total = self.everyones("reduce_scatter", x).sum(0)
        return Task(self.log, out, total.split(self.gloo.nranks)[self.gloo.rank], sync_op)


def native_group(gloo, monkeypatch):
    """A group that says it is NCCL's. `group.process_group.log` lists the calls that it got."""
    process_group = ProcessGroup(gloo)
    group = Group(gloo.rank, 4242, gloo.ranks, process_group)

    def c_identity(x, ring_id, use_calc_stream, use_model_parallel):
        assert (ring_id, use_calc_stream, use_model_parallel) == (group.id, True, True)
        process_group.log.append("c_identity")
        return x.clone()

    def c_concat(x, rank, nranks, ring_id, use_calc_stream, use_model_parallel):
        assert (rank, nranks, ring_id) == (group.rank, group.nranks, group.id)
        assert x.ndim >= 2 and use_calc_stream and use_model_parallel
        return paddle.concat(process_group.everyones("c_concat", x).unbind(), -1).astype(x.dtype)

    # A second copy of Paddle's module, which `init` has not repaired for gloo.
    spec = importlib.util.find_spec(mp_ops.__name__)
    pristine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pristine)
    pristine._C_ops = SimpleNamespace(c_identity=c_identity, c_concat=c_concat)
    for name in ("_c_identity", "_c_concat"):
        monkeypatch.setattr(mp_ops, name, getattr(pristine, name))
    return group
