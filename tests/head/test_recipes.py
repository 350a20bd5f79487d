"""The code in docs/recipes.md, and the token count that it relies on."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed import fleet

import paddle_tp as tp
from support import reference
from support.cases import assert_close, numbers, random_head, tensor

RECIPES = {}
for block in re.findall(
    r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/recipes.md").read_text()
):
    exec(block, RECIPES)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("trainable", [("hidden", "weight"), ("hidden",)], ids="+".join)
class TestPreferenceLosses:
    def test_dpo(self, group, trainable):
        case = random_head((4, 6), bias=None, trainable=trainable)
        fixed = random_head((4, 6), bias=None, seed=1)
        tensors, dense = case.tensors(group), case.dense()
        loss = RECIPES["dpo_loss"](
            *tensors[:2], *fixed.tensors(group)[:2], tensor(case.labels), group=group
        )
        policy, before = (
            reference.log_probs(each.scores(leaves), case.labels, shift=True)[0].sum(-1)
            for each, leaves in ((case, dense), (fixed, fixed.dense()))
        )
        margin = (policy - before)[:2] - (policy - before)[2:]
        case.compare(loss, torch.log1p(torch.exp(-0.1 * margin)).mean(), tensors, dense, group)

    def test_grpo(self, group, trainable):
        case = random_head((4, 6), bias=None, trainable=trainable)
        tensors, dense, counts = case.tensors(group), case.dense(), case.labels != -100
        new = reference.log_probs(case.scores(dense), case.labels)[0]
        noise = np.random.default_rng(0).normal(0, 0.3, (2, 4, 6)) * counts
        old, before = new.detach() + torch.tensor(noise)
        advantages = torch.tensor([1.0, -0.5, 0.3, -2.0])
        given = (tensor(x.numpy()) for x in (advantages, old, before))
        loss = RECIPES["grpo_loss"](*tensors[:2], tensor(case.labels), *given, group=group)
        ratio = (new - old).exp()
        gain = torch.minimum(
            ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None]
        )
        kl = (before - new).exp() - (before - new) - 1
        case.compare(loss, (0.04 * kl - gain)[counts].mean(), tensors, dense, group)

    def test_a_policy_that_is_renormalised_over_the_kept_ids(self, group, trainable):
        case = random_head((4, 6), bias=None, trainable=trainable)
        tensors, dense, counts = case.tensors(group), case.dense(), case.labels != -100
        kept = np.where(counts[..., None], (case.labels[..., None] + np.arange(4)) % 33, -100)
        kept[::2, :, -1] = -100
        allowed = torch.tensor((kept[..., None] == np.arange(33)).any(-2))
        new = reference.log_probs(case.scores(dense) - 1e4 * ~allowed, case.labels)[0]
        old = new.detach() + torch.tensor(np.random.default_rng(0).normal(0, 0.3, (4, 6)) * counts)
        advantages = torch.tensor([[1.0], [-0.5], [0.3], [-2.0]])
        given = (tensor(x) for x in (case.labels, kept, advantages[:, 0].numpy(), old.numpy()))
        loss = RECIPES["truncated_policy_loss"](*tensors[:2], *given, group=group)
        ratio = (new - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        case.compare(loss, -gain[counts].mean(), tensors, dense, group)


@pytest.mark.on(1, 2)
def test_a_student_learns_a_stored_teacher(group, tmp_path):
    teacher, path = random_head((40,), bias=None, scale=3), str(tmp_path / "teacher.pdtensors")
    hidden, weight, _ = teacher.tensors(group)
    RECIPES["store_teacher"](path, hidden, weight, k=8, group=group)
    student = paddle.create_parameter(
        weight.shape, "float32", attr=paddle.nn.initializer.Constant()
    )
    optimizer = paddle.optimizer.Adam(0.1, parameters=[student])
    step = RECIPES["distillation_step"]
    losses = [step(path, hidden.detach(), student, optimizer, group=group) for _ in range(40)]

    top = teacher.scores(teacher.dense()).detach().log_softmax(-1).topk(8)
    uniform = torch.zeros(40, 33, dtype=torch.float64)
    first = reference.top_k_distillation(uniform, np.zeros(40, int), *(x.numpy() for x in top))
    assert losses[0] == pytest.approx(first.item(), rel=2**-10)
    assert losses[-1] < losses[0] / 20


@pytest.mark.on(1, 2, "data2-tensor2-pipeline2")
def test_accumulated_training_equals_the_full_batch(group):
    rng = np.random.default_rng(0)
    ids = rng.integers(13, size=(6, 2, 9))
    labels = np.where(np.arange(9) < np.array([2, 8, 5, 0, 0, 1])[:, None, None], ids, -100)
    embedding = tp.nn.VocabParallelEmbedding(13, 6)
    table = reference.leaf(numbers(tp.nn.dense_state_dict(embedding)["weight"]))
    reference.cross_entropy(table[ids] @ table.T, labels, shift=True).backward()

    optimizer, replicas = paddle.optimizer.SGD(1.0, embedding.parameters()), None
    if group is not None:
        optimizer = fleet.distributed_optimizer(optimizer)
        replicas = fleet.get_hybrid_communicate_group().get_data_parallel_group()
    own = range(*tp.shard_range(6, replicas))  # the second of two replicas has no token that counts
    RECIPES["accumulate"](
        embedding, embedding.tied_head(), [(tensor(ids[i]), tensor(labels[i])) for i in own]
    )
    optimizer.step()
    assert_close(
        table.detach().numpy() - numbers(tp.nn.dense_state_dict(embedding)["weight"]), table.grad
    )


def test_the_count_is_the_divisor_of_the_mean():
    labels, weight = paddle.to_tensor([[0, 1, -100, 2]]), paddle.to_tensor([[1, 0.5, 1, 2]])
    by_class = paddle.to_tensor([1.0, 2.0, 3.0])
    assert tp.count_tokens(labels) == tp.TokenCount(3, 1)
    assert (
        tp.count_tokens([labels] * 2, token_weight=[weight] * 2, class_weight=by_class).total == 16
    )
    assert tp.count_tokens(labels, shift=True, ignore_index=2).total == 2
    assert tp.count_tokens([]).scale == 0
    with pytest.raises(ValueError, match="token_weight has 1 micro-batches, and labels has 2"):
        tp.count_tokens([labels] * 2, token_weight=weight)
