"""The plug-in's counters, on which the other tests' claims of cost rest."""

import paddle
import pytest

import paddle_tp as tp
from support.plugin import Costs, counting


@pytest.mark.on("device1", "device2")
def test_only_what_a_gpu_would_pay_is_counted(group):
    x = paddle.ones([256, 256])
    assert x.place.is_custom_place()
    with counting() as costs:
        (x @ x).tanh().sum()  # the last two fall back to the CPU
    assert costs == Costs(peak_bytes=costs.peak_bytes)
    assert 2 * x.size * 4 <= costs.peak_bytes < 3 * x.size * 4
    with counting() as costs:
        x.numpy()
        paddle.to_tensor([1.0, 2.0])
    assert (costs.reads, costs.read_bytes, costs.writes) == (1, x.size * 4, 1)
    if group:
        with counting() as costs, tp.unchecked():
            total = tp.comm.all_reduce(x, group)
        assert costs.collectives == 1 and (total == 2).all()
