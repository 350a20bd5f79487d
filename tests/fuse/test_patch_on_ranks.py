"""`patch` on models of no library that fleet has divided among ranks."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3 as stage3
from paddle.distributed.fleet.utils import sequence_parallel_utils

from support.plain_model import Plain, masked_mean, token_losses
from support.steps import (
    HIDDEN,
    VOCAB,
    assert_patch_matches,
    assert_same,
    batch,
    patched,
    randomise,
    step,
    wholly_fused,
)


def sharded_loss(logits, labels):
    return fleet.meta_parallel.ParallelCrossEntropy()(logits, labels).mean()


def with_sharded_head(compute, gathered):
    model = Plain(compute)
    model.lm_head = fleet.meta_parallel.ColumnParallelLinear(
        HIDDEN, VOCAB, has_bias=True, gather_output=gathered
    )
    return randomise(model)


def sequence_parallel(model, hidden, labels):
    """Here the hidden gradient is summed by a reduce-scatter, and not by Megatron's f."""
    part = sequence_parallel_utils.ScatterOp.apply(hidden.flatten(0, 1))
    whole = sequence_parallel_utils.AllGatherOp.apply(part)
    return sharded_loss(whole @ model.lm_head.weight, labels.flatten())


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("compute", "gathered"),
    [
        (lambda m, h, y: sharded_loss(m.lm_head(h) / 2, y), False),
        (lambda m, h, y: masked_mean(m.lm_head(h) + m.offset, y), True),
        (sequence_parallel, False),
    ],
    ids=["shards", "gathered", "sequence"],
)
def test_fleets_sharded_head_is_fused(compute, gathered):
    assert_patch_matches(with_sharded_head(compute, gathered), batch())


@pytest.mark.on(2)
def test_a_plain_loss_on_a_shard_stays_the_models_own():
    model = with_sharded_head(lambda m, h, y: masked_mean(m.lm_head(h), y.clip(max=9)), False)
    expected = step(model, batch())
    with patched(model), pytest.warns(UserWarning, match="full logits"):
        assert_same(step(model, batch()), expected)


@pytest.mark.on(2)
def test_context_parallel_ranks_may_join_their_token_losses(group):
    def compute(model, hidden, labels):
        own = slice(4 * group.rank, 4 * group.rank + 4)
        each = token_losses(model.lm_head(hidden[:, own]), labels[:, own])
        return sequence_parallel_utils.GatherOp.apply(each).mean()

    assert_patch_matches(Plain(compute), batch())


@pytest.mark.on(2)
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("when", ["before the loss", "after the loss", "after the call"])
@pytest.mark.filterwarnings("ignore:paddle_tp.patch")
def test_one_rank_alone_may_read_the_logits(when, gathered, group):
    def compute(model, hidden, labels):
        z = model.lm_head(hidden)
        if group.rank == 1 and when == "before the loss":
            seen.append(z.numpy())
        loss = (masked_mean if gathered else sharded_loss)(z, labels)
        if group.rank == 1 and when != "before the loss":
            seen.append(z.numpy() if when == "after the loss" else z)
        return loss, z

    seen, model = [], with_sharded_head(compute, gathered)
    expected = step(model, batch())
    with patched(model):
        assert_same(step(model, batch()), expected)
    assert group.rank == 0 or np.array_equal(*map(np.asarray, seen))


@pytest.mark.on("sharding2")
def test_sharding_stage_3_trains_alike(monkeypatch):
    """Its one repair for CPU ranks: stage 3 asks whether Paddle was built for a GPU."""
    core = SimpleNamespace(**vars(stage3.core) | {"is_compiled_with_cuda": lambda: True})
    monkeypatch.setattr(stage3, "core", core)
    group = fleet.get_hybrid_communicate_group().get_sharding_parallel_group()

    def train(model):
        optimizer = paddle.optimizer.SGD(0.5, model.parameters())
        wrapped = stage3.GroupShardedStage3(model, optimizer, group, device="cpu", segment_size=64)
        losses = []
        for index in range(4):
            loss = wrapped(**batch(seed=index // 2 + 7 * group.rank))[0]
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
        return losses

    expected, model = train(Plain()), Plain()
    with wholly_fused(model):
        assert train(model) == pytest.approx(expected, rel=1e-5)
    assert expected[1] < expected[0] - 0.1
