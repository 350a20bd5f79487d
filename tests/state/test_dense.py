"""Dense state dicts, and weights that are tied, packed or replicated in either stored form."""

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp.comm.placement import Placement, place
from support.cases import assert_close, numbers
from support.training import build, snapshot

pytestmark = pytest.mark.on(1, 2)


def language_model(tied=True, head=True):
    model = paddle.nn.Layer()
    model.table = nn.VocabParallelEmbedding(5, 3)
    if head:
        model.head = model.table.tied_head() if tied else nn.VocabParallelEmbedding(5, 3)
    return model


@pytest.mark.parametrize("name", ["table.weight", "head.weight"])
def test_a_tied_weight_that_is_stored_once_loads(name):
    model, weight = language_model(), np.arange(15, dtype="float32").reshape(5, 3)
    nn.load_dense_state_dict(model, {name: weight})
    assert_close(nn.dense_state_dict(model)["head.weight"], weight, 0)


def test_a_checkpoint_that_holds_a_tied_weight_once_loads(folder):
    saved, model = language_model(head=False), language_model()
    adams = [paddle.optimizer.Adam(parameters=each.parameters()) for each in (saved, model)]
    saved.table(paddle.arange(5)).square().sum().backward()
    adams[0].step()
    nn.save_checkpoint(folder, saved, adams[0])
    nn.load_checkpoint(folder, model, adams[1])
    assert snapshot(model.table, adams[1]) == snapshot(saved, adams[0])
    nn.save_checkpoint(folder, model, adams[1])
    nn.load_checkpoint(folder, untied := language_model(tied=False))
    assert snapshot(untied) == snapshot(model)


def test_two_different_weights_do_not_load_into_a_tied_one(folder):
    untied, model = language_model(tied=False), language_model()
    before, reason = snapshot(model), r"table\.weight and head\.weight are one tied tensor"
    nn.save_checkpoint(folder, untied)
    with pytest.raises(ValueError, match=reason):
        nn.load_checkpoint(folder, model)
    with pytest.raises(ValueError, match=reason):
        nn.load_dense_state_dict(model, nn.dense_state_dict(untied))
    assert snapshot(model) == before


def placed(group, ranges):
    """A layer whose weight is these columns, by rank, of a dense [2, 6], beside a buffer."""
    layer, placement = paddle.nn.Layer(), Placement.of_ranges((2, 6), 1, group, ranges)
    layer.weight = layer.create_parameter(placement.shape)
    layer.register_buffer("count", paddle.zeros([], "int64"))
    place(layer.weight, placement)
    return layer, paddle.optimizer.Momentum(0.5, parameters=layer.parameters())


@pytest.mark.on(3)
def test_packed_and_replicated_shards_convert_into_each_other(folder, group):
    packed = [[(0, 1), (3, 4), (5, 6)], [(1, 2), (4, 5)], [(2, 3)]]
    replicated = [[(0, 4)], [(0, 4)], [(4, 6)]]
    dense = np.arange(12, dtype="float32").reshape(2, 6)
    model, optimizer = placed(group, packed)
    nn.load_dense_state_dict(model, {"weight": dense, "count": np.array(7)})
    weight, velocity = dense, 0
    for ranges in (replicated, packed, None):
        (model.weight.square().sum() / 4).backward()
        norm = nn.clip_grad_norm_(model.parameters(), None)
        assert_close(norm, np.linalg.norm(weight / 2))
        optimizer.step()
        velocity = 0.9 * velocity + weight / 2
        weight = weight - 0.5 * velocity
        nn.save_checkpoint(folder, model, optimizer)
        model, optimizer = placed(group if ranges else None, ranges)
        nn.load_checkpoint(folder, model, optimizer)
        assert_close(nn.dense_state_dict(model)["weight"], weight)
    assert int(model.count) == 7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_survives_as_arrays(dtype):
    model, again = build(dtype=dtype)[0], build(dtype=dtype)[0]
    nn.load_dense_state_dict(again, {k: x.numpy() for k, x in nn.dense_state_dict(model).items()})
    assert snapshot(again) == snapshot(model)


@pytest.mark.on(1)
def test_a_model_whose_state_dict_holds_casts_is_loaded_itself():
    model, state = build()[0], nn.dense_state_dict(build()[0])
    paddle.amp.decorate(model, level="O2", dtype="bfloat16", save_dtype="float32")
    nn.load_dense_state_dict(model, state)
    assert_close(model[0].weight, numbers(state["0.weight"]), 2**-8)


def test_what_does_not_fit_is_refused_and_changes_nothing():
    model, other = build()[0], nn.dense_state_dict(build()[0])
    before = snapshot(model)
    with pytest.raises(ValueError, match=r"1\.bias is stored with shape \[2\]"):
        nn.load_dense_state_dict(model, other | {"1.bias": paddle.ones([2])})
    with pytest.raises(ValueError, match=r"no place for 1 tensors, such as \['stray'\]"):
        nn.load_dense_state_dict(model, other | {"stray": paddle.ones([2])})
    with pytest.raises(ValueError, match=r"lacks 3 tensors, such as \['0\.bias'"):
        nn.load_dense_state_dict(model, {"0.weight": other["0.weight"]})
    with pytest.raises(TypeError, match=r"1\.bias must be a Tensor or an array, got list"):
        nn.load_dense_state_dict(model, other | {"1.bias": [0] * 7})
    assert snapshot(model) == before


@pytest.mark.on(2)
def test_fleets_own_layers_and_wrappers_convert_too():
    theirs = fleet.meta_parallel.ColumnParallelLinear(4, 6, has_bias=True)
    wrapped = fleet.distributed_model(theirs)
    state = nn.dense_state_dict(wrapped)
    assert list(state) == ["weight", "bias"]
    for stored in (state, {f"_layers.{name}": x for name, x in state.items()}):
        nn.load_dense_state_dict(ours := nn.ColumnParallelLinear(4, 6, has_bias=True), stored)
        assert_close(ours.weight, numbers(theirs.weight), 0)


@pytest.mark.on(2)
@pytest.mark.slow
def test_the_dense_copy_of_a_parallelized_model_exports(tmp_path):
    model, ids = paddle.nn.Sequential(), paddle.arange(6).reshape([2, 3])
    model.add_sublayer("embed_tokens", paddle.nn.Embedding(7, 4))
    model.add_sublayer("dropout", nn.Dropout(sharded=False))
    model.add_sublayer("lm_head", paddle.nn.Linear(4, 7))
    model.eval()
    tp.parallelize(model)
    spec = paddle.static.InputSpec([2, 3], "int64")
    paddle.jit.save(nn.to_dense(model), str(tmp_path / "dense"), [spec])
    assert_close(paddle.jit.load(str(tmp_path / "dense"))(ids), model(ids).numpy())
