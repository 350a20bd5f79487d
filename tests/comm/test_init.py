"""`init`, and fleet's own machinery on CPU ranks after it."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

import paddle_tp as tp
from paddle_tp.comm import startup
from paddle_tp.comm.gloo import stores
from support import plugin, reference
from support.cases import assert_close, even_sizes, own, tensor
from support.jobs import late_exit_job, run_job
from support.layouts import LAYOUTS


def test_before_init_there_is_no_group():
    assert tp.tensor_parallel_group() is None
    assert tp.shard_range(7, None) == (0, 7)


def test_a_layout_that_does_not_fit_the_ranks_is_refused():
    with pytest.raises(ValueError, match="need 2 ranks, but this job has 1"):
        tp.init(tensor=2)
    with pytest.raises(ValueError, match="tensor must be at least 1"):
        tp.init(tensor=0)
    with pytest.raises(ValueError, match="sharding=2 and data=1 need 2 ranks"):
        tp.init(sharding=2)


@pytest.mark.parametrize("options", [{"timeout": 0}, {"timeout": "long"}, {"strict": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        tp.init(**options)


def test_the_first_rank_exits_cleanly_whenever_another_does(tmp_path):
    run_job(late_exit_job, {"folder": str(tmp_path)}, 2, environment=plugin.environment(tmp_path))
    assert (tmp_path / "destroyed").exists()


@pytest.mark.on(2)
def test_ranks_wait_for_a_busy_one_until_the_timeout():
    usual = dist.collective._get_global_env().pg_timeout / 1000
    assert usual == 1800
    patient = dist.new_group([0, 1])
    startup.set_group_timeout(0.2)
    hasty = dist.new_group([0, 1])
    startup.set_group_timeout(usual)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"(?i)time"):
            dist.barrier(hasty)
    assert tp.comm.all_reduce(paddle.ones([1]), patient).item() == 2


def test_a_build_whose_gloo_timeout_cannot_be_set_only_warns(monkeypatch):
    monkeypatch.setattr(stores, "_MANAGER", "7Renamed")
    with pytest.warns(RuntimeWarning, match="only 30 seconds.*undefined symbol"):
        stores.extend_timeout(0, 0, 2)


@pytest.mark.on(3)
def test_the_first_ranks_take_the_remainder(group):
    assert tp.shard_range(8, group) == [(0, 3), (3, 6), (6, 8)][group.rank]
    assert tp.shard_range(1, group) == [(0, 1), (1, 1), (1, 1)][group.rank]


@pytest.mark.on(2, "sharding2-tensor2", "data2-tensor2-pipeline2", "plain")
def test_every_group_joins_the_right_ranks(group, running_on):
    hybrid = fleet.get_hybrid_communicate_group()
    assert tp.init(**LAYOUTS[running_on]) is hybrid and group is hybrid.get_model_parallel_group()
    with pytest.raises(ValueError, match="already runs"):
        tp.init(tensor=1)
    for kind in ("model", "data", "sharding", "pipe"):
        peers = getattr(hybrid, f"get_{kind}_parallel_group")()
        found = tp.comm.gather(paddle.to_tensor([dist.get_rank()]), peers)
        assert found.tolist() == peers.ranks


@pytest.mark.on(4, "plain")
def test_later_groups_work_and_refuse_outsiders():
    pairs = [dist.new_group([0, 3]), dist.new_group([1, 2])]
    mine, other = pairs if dist.get_rank() in (0, 3) else reversed(pairs)
    assert tp.comm.all_reduce(paddle.to_tensor([dist.get_rank()]), mine).tolist() == [3]
    with pytest.raises(ValueError, match="group holds ranks"):
        tp.shard_range(4, other)


@pytest.mark.on(2, "plain")
@pytest.mark.parametrize(
    "style",
    # On a GPU, and so on strict ranks, the gradient of fleet's `_c_split` has the wrong shape.
    ["1d", pytest.param("gathered", marks=pytest.mark.on("plain")), "sequence"],
)
def test_fleets_own_layers_run(group, style):
    rng = np.random.default_rng(0)
    dense = [reference.leaf(rng.normal(size=shape)) for shape in [(8, 1, 4), (4, 8), (8, 4)]]
    if style == "sequence":
        first = sequence.ColumnSequenceParallelLinear(4, 8, has_bias=False, gather_output=False)
        second = sequence.RowSequenceParallelLinear(8, 4, has_bias=False, input_is_parallel=True)
    else:
        layers, gathered = fleet.meta_parallel, style == "gathered"
        first = layers.ColumnParallelLinear(4, 8, has_bias=False, gather_output=gathered)
        second = layers.RowParallelLinear(8, 4, has_bias=False, input_is_parallel=not gathered)
    sizes = even_sizes(8, group)
    first.weight.set_value(tensor(own(dense[1].detach().numpy(), 1, sizes, group)))
    second.weight.set_value(tensor(own(dense[2].detach().numpy(), 0, sizes, group)))
    x = tensor(dense[0].detach().numpy(), trainable=True)
    if style == "sequence":
        y = sequence.GatherOp.apply(second(first(sequence.ScatterOp.apply(x))))
    else:
        y = second(first(x))
    y.square().sum().backward()
    expected = dense[0] @ dense[1] @ dense[2]
    expected.square().sum().backward()
    assert_close(y, expected)
    assert_close(x.grad, dense[0].grad)
    assert_close(first.weight.grad, own(dense[1].grad.numpy(), 1, sizes, group))
