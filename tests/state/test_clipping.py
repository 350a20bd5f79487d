"""The clipped norm is the dense model's, or an error."""

import math

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.nn import ClipGradByGlobalNorm

from paddle_tp import nn
from paddle_tp.comm import guards
from paddle_tp.comm.groups import world_group
from support.cases import assert_close, numbers, tensor
from support.fleet_init import as_after
from support.training import build, distributed, from_all

WHOLE = np.random.default_rng(0).normal(size=(3, 4))


def layer_with(gradient, dtype="float32", main=False, **options):
    """A column-parallel weight with this dense gradient, and its columns on this rank."""
    layer = nn.ColumnParallelLinear(*gradient.shape, has_bias=False, **options)
    group = options.get("mp_group") or layer.group
    own = np.split(gradient, group.nranks, 1)[group.rank] if group else gradient
    layer.to(dtype="bfloat16" if main else dtype)
    setattr(layer.weight, "main_grad" if main else "grad", tensor(own, dtype))
    return layer, own


@pytest.mark.on(1, 2)
@pytest.mark.parametrize(
    ("dtype", "size", "main", "tolerance"),
    [
        ("float32", 1, False, 1e-6),
        ("float32", 1, True, 1e-6),
        ("float32", 1e30, False, 1e-6),
        ("float32", 1e-30, False, 1e-6),
        ("float16", 1e4, False, 2**-10),
        ("bfloat16", 1e30, False, 2**-7),
        ("float64", 1, False, 1e-14),
        ("float64", 1e200, False, 1e-14),
        ("float64", 1e-200, False, 1e-14),
    ],
)
def test_every_precision_and_magnitude_clips_to_the_dense_norm(dtype, size, main, tolerance):
    rounded = numbers(tensor(WHOLE * size, dtype)).astype(float)
    layer, own = layer_with(rounded, dtype, main)
    expected, limit = math.hypot(*rounded.flat), min(size, 1) / 2
    norm = nn.clip_grad_norm_(layer.parameters(), limit)
    assert norm.dtype == (paddle.float64 if dtype == "float64" else paddle.float32)
    assert_close(norm, expected, min(tolerance, 1e-6))
    clipped = layer.weight.main_grad if main else layer.weight.grad
    assert_close(clipped, own / expected * limit, tolerance)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_one_entry_that_is_not_finite_shows_on_every_rank(bad):
    layer, _ = layer_with(np.array([[1, 2, 3, bad]]))
    np.testing.assert_equal(float(nn.clip_grad_norm_(layer.parameters(), 1.0)), bad)


def test_small_zero_missing_and_exempt_gradients_stay_as_they_are():
    (small, _), (zero, _), (exempt, _) = map(layer_with, (WHOLE, 0 * WHOLE, 100 * WHOLE))
    exempt.weight.need_clip = False
    small.weight.main_grad = None  # as on a head that has not run
    parameters = [small.weight, small.weight, zero.weight, exempt.weight, nn.RMSNorm(2).weight]
    assert_close(nn.clip_grad_norm_(iter(parameters), 10.0), np.linalg.norm(WHOLE))
    assert float(nn.clip_grad_norm_(zero.weight, 1.0)) == float(nn.clip_grad_norm_([], 1.0)) == 0
    for layer, factor in ((small, 1), (zero, 0), (exempt, 100)):
        assert_close(layer.weight.grad, (factor * WHOLE).astype("float32"), 0)


def test_a_long_vector_loses_no_accuracy():
    weight = paddle.create_parameter([1_000_003], "float32")
    weight.grad = tensor(values := np.random.default_rng(0).uniform(0.9, 1, weight.shape))
    assert_close(nn.clip_grad_norm_(weight, None), np.linalg.norm(values), 1e-6)


def test_a_sparse_embedding_adds_up_the_rows_of_one_id():
    table = paddle.nn.Embedding(5, 2, sparse=True)
    table.weight.set_value(paddle.zeros([5, 2]))
    optimizer = paddle.optimizer.SGD(1.0, table.parameters())
    for _ in range(2):
        table(paddle.to_tensor([1, 1, 3])).sum().backward()
    assert_close(nn.clip_grad_norm_(table.parameters(), 1.0), math.sqrt(40))
    optimizer.step()
    assert_close(table.weight, -np.outer([0, 4, 0, 2, 0], [1, 1]) / math.sqrt(40))
    optimizer.clear_grad()
    assert float(nn.clip_grad_norm_(table.parameters(), 1.0)) == 0


def test_what_has_no_one_norm_is_refused():
    layer, _ = layer_with(WHOLE)
    with pytest.raises(TypeError, match="must hold Tensors, got a dict"):
        nn.clip_grad_norm_([{"params": layer.parameters()}], 1.0)
    layer.weight.main_grad = tensor(2 * WHOLE)
    with pytest.raises(ValueError, match="both a main_grad and a grad"):
        nn.clip_grad_norm_(layer.parameters(), 1.0)


@pytest.mark.parametrize("left", [0, 1], ids=["moved", "copied"])
def test_a_loop_may_fill_main_grad_itself(left):
    layer, _ = layer_with(left * WHOLE)
    layer.weight.main_grad = tensor(WHOLE)
    assert_close(nn.clip_grad_norm_(layer.parameters(), 1.0), np.linalg.norm(WHOLE))
    assert_close(layer.weight.main_grad, WHOLE / np.linalg.norm(WHOLE))


@pytest.mark.on("sharding2", "data2", "sharding2-tensor2")
@pytest.mark.parametrize("split", [False, pytest.param(True, marks=pytest.mark.on("sharding2"))])
def test_a_step_of_fleets_optimizer_takes_the_clipped_mean_gradient(split):
    hybrid = fleet.get_hybrid_communicate_group()
    replica = hybrid.get_sharding_parallel_rank() + hybrid.get_data_parallel_rank()
    model, optimizer = build(rate=1.0, optimizer=paddle.optimizer.SGD)
    dense = paddle.nn.Sequential(paddle.nn.Linear(4, 7), paddle.nn.LayerNorm(7))
    nn.load_dense_state_dict(model, dense.state_dict())
    optimizer = distributed(optimizer, split)
    batches = [tensor(WHOLE), tensor(WHOLE[:, ::-1] + 1)]
    sum((dense(x) ** 3).sum() / 2 for x in batches).backward()
    expected = math.hypot(*np.concatenate([numbers(p.grad).ravel() for p in dense.parameters()]))
    (model(batches[replica]) ** 3).sum().backward()
    assert_close(nn.clip_grad_norm_(model.parameters(), 0.5), expected)
    assert_close(nn.clip_grad_norm_(model.parameters(), None), 0.5)
    optimizer.step()
    for x, p in zip(nn.dense_state_dict(model).values(), dense.parameters(), strict=True):
        assert_close(x, numbers(p) - numbers(p.grad) * 0.5 / expected)


@pytest.mark.on("sharding2")
@pytest.mark.parametrize("split", [False, True])
def test_gradients_that_sharding_has_reduced_are_refused_until_they_are_cleared(split):
    model, optimizer = build(rate=1.0, optimizer=paddle.optimizer.SGD)
    optimizer = distributed(optimizer, split)
    model(tensor(WHOLE * (1 + dist.get_rank()))).square().sum().backward()
    optimizer.reduce_gradients(model.parameters(), fleet.get_hybrid_communicate_group())
    with pytest.raises(ValueError, match="reduce_gradients has left each rank"):
        nn.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.clear_grad()
    assert math.isfinite(nn.clip_grad_norm_(model.parameters(), 1.0))


@pytest.mark.on("sharding2")
def test_measuring_gives_the_norm_of_the_mean_and_changes_no_gradient():
    for other in (-WHOLE, WHOLE[::-1], WHOLE[:, ::-1]):  # the replicas' own norms are equal
        layer, own = layer_with([WHOLE, other][dist.get_rank()])
        norm = nn.clip_grad_norm_(layer.parameters(), None)
        assert_close(norm, np.linalg.norm(WHOLE + other) / 2)
        assert_close(layer.weight.grad, own.astype("float32"), 0)


@pytest.mark.on("data2")
def test_data_parallel_accumulates_and_one_rank_may_measure_alone():
    layer = paddle.nn.Linear(4, 1, bias_attr=False)
    model, rank = paddle.DataParallel(layer), dist.get_rank()
    with model.no_sync():
        model(tensor(WHOLE[rank : rank + 1])).sum().backward()
    model(tensor(WHOLE[2:])).sum().backward()
    mean = WHOLE[:2].mean(0) + WHOLE[2]
    if rank == 0:
        assert_close(nn.clip_grad_norm_(model.parameters(), None), np.linalg.norm(mean))
    assert_close(nn.clip_grad_norm_(model.parameters(), 0.1), np.linalg.norm(mean))
    assert_close(layer.weight.grad, mean[:, None] * 0.1 / np.linalg.norm(mean))


@pytest.mark.on("sharding2")
def test_replicas_that_cannot_be_averaged_are_refused_on_all_ranks():
    layer, _ = layer_with(WHOLE)
    layer.weight.no_sync = True
    with pytest.raises(ValueError, match="marked no_sync"):
        nn.clip_grad_norm_(layer.parameters(), 1.0)
    layer = layer_with(WHOLE)[0] if dist.get_rank() else nn.ColumnParallelLinear(3, 4)
    with pytest.raises(ValueError, match="gradients for different parameters"):
        nn.clip_grad_norm_(layer.weight, 1.0)
    with pytest.raises(ValueError, match="gradients for different parameters"):
        nn.clip_grad_norm_(layer_with(WHOLE[dist.get_rank() :])[0].weight, 1.0)
    table = paddle.nn.Embedding(5, 2, sparse=True)
    table(paddle.to_tensor([dist.get_rank()])).sum().backward()
    with pytest.raises(ValueError, match="sparse embeddings"):
        nn.clip_grad_norm_(table.parameters(), 1.0)
    stranger = paddle.create_parameter([2], "float32")
    stranger.is_distributed = True
    with pytest.raises(ValueError, match="names no group"):
        nn.clip_grad_norm_(stranger, 1.0)


@pytest.mark.on("data2", "sharding2-tensor2")
def test_a_layer_may_be_divided_over_all_ranks():
    (wide, own), (usual, _) = layer_with(WHOLE, mp_group=world_group()), layer_with(2 * WHOLE)
    model, expected = paddle.nn.LayerList([wide, usual]), np.linalg.norm(WHOLE) * math.sqrt(5)
    assert_close(nn.clip_grad_norm_(model.parameters(), 1.0), expected)
    assert_close(wide.weight.grad, own / expected)
    usual.weight.grad = usual.weight.grad * (1 + 2 * dist.get_rank() // dist.get_world_size())
    with pytest.raises(ValueError, match="average the replicas' gradients yourself"):
        nn.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.on(4)
def test_a_layer_may_be_divided_over_a_part_of_the_tensor_group(folder):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
    (narrow, _), (usual, _) = layer_with(WHOLE, mp_group=pair), layer_with(2 * WHOLE)
    parameters, norm = [narrow.weight, usual.weight], np.linalg.norm(WHOLE)
    for marked, expected in ((True, 5), (dist.get_rank() < 2, 5), (False, 4)):
        narrow.weight.is_firstly_shared = marked
        assert_close(nn.clip_grad_norm_(parameters, None), norm * math.sqrt(expected))
    theirs = fleet.meta_parallel.ColumnParallelLinear(3, 4, has_bias=False, mp_group=pair)
    theirs.weight.grad = narrow.weight.grad
    assert_close(nn.clip_grad_norm_([theirs.weight, usual.weight], None), norm * math.sqrt(5))
    optimizer = paddle.optimizer.SGD(1.0, [theirs.weight], grad_clip=ClipGradByGlobalNorm(1.0))
    with pytest.raises(ValueError, match=f"fleet's groups, and {theirs.weight.name} lies on ranks"):
        fleet.distributed_optimizer(optimizer).step()
    nn.save_checkpoint(folder, narrow)
    nn.load_checkpoint(folder, theirs)
    assert from_all(theirs.weight.tolist())[:2] == from_all(narrow.weight.tolist())[:2]


@pytest.mark.on(4)
@pytest.mark.parametrize("guarded_later", [True, False])
def test_fleets_layer_keeps_its_own_group_when_it_is_older_than_the_guards(
    guarded_later, monkeypatch
):
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
    as_after("fleet.init", monkeypatch)
    layer = fleet.meta_parallel.ColumnParallelLinear(3, 4, has_bias=False, mp_group=pair)
    layer.weight.grad = tensor(np.split(WHOLE, 2, 1)[pair.rank], "float32")
    if guarded_later:
        guards.install(on_every_rank=True)
    assert_close(nn.clip_grad_norm_(layer.parameters(), None), np.linalg.norm(WHOLE))
