"""Paddle's own ways to save and load, on split models and on `tp.nn` Layers."""

import copy
import warnings

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp.comm import roll_call
from support.plain_models import Llama, batch, randomised
from support.training import from_all, snapshot


@pytest.fixture(autouse=True)
def loader_on_a_cpu(monkeypatch):
    monkeypatch.setattr(paddle.Tensor, "cuda", lambda self: self)  # Paddle's loader calls it


def arrays(state):
    return {name: x.numpy() for name, x in state.items()}


def layers(parts=1):
    return paddle.nn.Sequential(
        nn.ColumnParallelLinear(4, 14, has_bias=True, parts=parts), nn.RowParallelLinear(14, 5)
    )


def after_a_step(model):
    optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    model(batch(), batch()).backward()
    optimizer.step()
    optimizer.clear_grad()
    state = model.sharded_state_dict()
    return state | optimizer.sharded_state_dict(state)


@pytest.mark.on(2, 4)
@pytest.mark.parametrize("packing", [None, "parts"])
def test_a_distributed_checkpoint_restores_weights_and_moments(packing, folder):
    """On 4 ranks, key-value heads have replicas."""
    plan = None if packing is None else {"mlp": tp.plan.MLP()}
    saved, fresh = (tp.parallelize(Llama(packing=packing, blocks=1), plan) for _ in range(2))
    state, target = after_a_step(saved), after_a_step(copy.deepcopy(fresh))
    dist.save_state_dict(state, str(folder))
    dist.load_state_dict(target, str(folder))
    np.testing.assert_equal(
        *({k: w.local_tensor.numpy() for k, w in s.items()} for s in (target, state))
    )
    dense = Llama(packing=packing, blocks=1)
    if packing is None:
        dist.load_state_dict(dense.sharded_state_dict(), str(folder))
        np.testing.assert_equal(arrays(dense.state_dict()), arrays(nn.dense_state_dict(saved)))
    else:  # its blocks are not in the dense order
        with pytest.raises(KeyError, match="gate_up_proj"):
            dist.load_state_dict(dense.sharded_state_dict(), str(folder))


@pytest.mark.on(3)
def test_layers_load_a_dense_models_distributed_checkpoint(folder):
    dense = randomised(paddle.nn.Sequential(paddle.nn.Linear(4, 14), paddle.nn.Linear(14, 5)))
    dist.save_state_dict(dense.sharded_state_dict(), str(folder))
    dist.load_state_dict((model := layers()).sharded_state_dict(), str(folder))
    np.testing.assert_equal(arrays(nn.dense_state_dict(model)), arrays(dense.state_dict()))
    with pytest.raises(KeyError, match="packed_for_3_ranks"):
        dist.load_state_dict(layers(parts=2).sharded_state_dict(), str(folder))


@pytest.mark.on(2)
def test_full_gives_the_dense_tensors():
    model = paddle.nn.LayerDict({"mlp": layers(parts=2)})
    expected = arrays(nn.dense_state_dict(model))
    np.testing.assert_equal(arrays(dict(model.full())), expected)
    # As PaddleFormers writes them. Paddle misnames a dense weight's parts that no statement reads.
    rules = ["mlp.0.weight -> gate, up, fused_ffn", "gate^T -> gate", "up^T -> up"]
    found = arrays(dict(model.full({"aoa_statements": [*rules, "mlp.1.weight^T -> down"]})))
    np.testing.assert_equal([found["gate"], found["up"]], np.split(expected["mlp.0.weight"].T, 2))
    np.testing.assert_equal(found["down"], expected["mlp.1.weight"].T)


@pytest.mark.on(2, "device2")
def test_set_state_dict_takes_dense_tensors_or_the_ranks_own():
    twin, plan = randomised(Llama(packing="parts", blocks=1)), {"mlp": tp.plan.MLP()}
    model, other = (tp.parallelize(Llama(packing="parts", blocks=1), plan) for _ in range(2))
    plain = randomised(paddle.nn.Sequential(paddle.nn.Linear(4, 14), paddle.nn.Linear(14, 5)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for target, source in (
            (other.layers[0].mlp, twin.layers[0].mlp),
            (model, twin),
            (layers(parts=2), plain),
            (layers()[1], plain[1]),
        ):
            assert target.set_state_dict(source.state_dict()) == ([], [])
            np.testing.assert_equal(
                arrays(nn.dense_state_dict(target)), arrays(source.state_dict())
            )
        other.set_dict(arrays(model.state_dict()))
    assert snapshot(other) == snapshot(model)
    wrong = arrays(plain.state_dict()) | {"1.weight": np.ones((5, 5), "float32")}
    before = snapshot(model := layers())
    with pytest.raises(ValueError, match=r"1\.weight has shape \[5, 5\].*\[14, 5\].*\[7, 5\]"):
        model.load_dict(wrong)
    assert snapshot(model) == before


@pytest.mark.on(2)
def test_paddle_save_keeps_every_ranks_shards_or_raises(folder, group, monkeypatch):
    model, path = layers(), str(folder / "model.pdparams")
    with pytest.raises(ValueError, match=r"Several ranks would write.*dense_state_dict"):
        paddle.save(model.state_dict(), path)
    with monkeypatch.context() as patch:
        patch.setattr(roll_call, "SECONDS", 0.2)
        if group.rank == 0:
            with pytest.raises(RuntimeError, match=r"1 did not.*dense_state_dict"):
                paddle.save({"model": model.state_dict()}, path)
    assert from_all(folder.exists()) == [False, False]
    paddle.save(model.state_dict(), f"{path}.{group.rank}")
    (other := layers()).set_state_dict(paddle.load(f"{path}.{group.rank}"))
    assert snapshot(other) == snapshot(model)
