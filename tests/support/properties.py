"""Seeded random combinations of shapes, strides, dtypes, shards, frozen inputs and options."""

import numpy as np
import paddle
import pytest
import torch

import paddle_tp as tp
from support import reference
from support.cases import (
    TOLERANCE,
    assert_close,
    assert_predicts_a_best_id,
    check_cross_entropy,
    check_distillation,
    check_log_probs,
    even_sizes,
    own,
    random_case,
    random_head,
    random_sizes,
    rounded,
    tensor,
)


def seeds(start, count):
    """A third of them also on 2 or 3 ranks, in turn, where each costs several times as much.

    `make test-quick` takes the first six.
    """
    cases = []
    for i in range(count):
        on = pytest.mark.on(1, *[2 + i // 2 % 2] * (i < count // 3))
        cases.append(pytest.param(start + i, marks=[on] if i < 6 else [on, pytest.mark.slow]))
    return cases


def case_for(seed, group, backend):
    dtypes = [d for d in TOLERANCE if backend == "portable" or d != "float64"]
    case, rng, slack = random_case(seed, group, ["float32", *dtypes])
    return case.but(backend=backend), rng, slack


def with_loss_options(case, rng):
    vocab = case.weight.shape[1]
    return case.but(
        reduction=rng.choice(["mean", "sum", "none"]).item(),
        class_weight=rng.uniform(0.1, 2, vocab) if rng.random() < 0.4 else None,
        label_smoothing=rng.choice([0, 0, 0.1, 1]).item(),
        z_loss=rng.choice([0, 0, 1e-2]).item(),
    )


def check_random_cross_entropy(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    check_cross_entropy(with_loss_options(case, rng), group, slack=slack)


def check_random_log_probs(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    if seed % 3 == 0:
        case = case.but(trainable=("hidden",))
    used = (1, 0, 0) if seed % 2 else tuple(rng.integers(0, 2, 3))
    check_log_probs(case.but(entropy=bool(rng.integers(2))), group, used, slack=slack)


def check_random_distillation(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    case = case.but(
        divergence=["forward_kl", "reverse_kl", "jsd"][seed % 3],
        beta=rng.uniform(0.05, 0.95),
        reduction=rng.choice(["mean", "sum", "none"]).item(),
    )
    teacher = random_head(case.labels.shape, 11, case.weight.shape[1], seed + 1, scale=3 * slack)
    teacher = teacher.but(
        dtype="float64" if case.dtype == "float64" else rng.choice(["float32", "bfloat16"]).item(),
        transpose_y=bool(rng.integers(2)),
        softcap=5.0 if rng.random() < 0.3 else None,
    )
    if seed % 2:
        padding = int(rng.choice([0, 5, 64]))
        sizes = random_sizes(rng, case.weight.shape[1] + padding, group)
        teacher = teacher.but(padding=padding, sizes=sizes)
    check_distillation(case, teacher, group, slack)


def check_random_stored_logits(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    case = with_loss_options(case, rng)
    dense = reference.leaf(rounded(case.hidden @ case.weight, case.dtype))
    sizes = case.sizes or even_sizes(dense.shape[-1] + case.padding, group)

    def shard(array, fill):
        padding = np.full((*array.shape[:-1], case.padding), fill)
        return own(np.concatenate([array, padding], -1), -1, sizes, group)

    before = shard(dense.detach().numpy(), 1e4)
    logits = tensor(before, case.dtype, True, case.strided)
    before = rounded(before, case.dtype)
    keywords = case.keywords(group)
    for name in ("transpose_y", "sequence_parallel"):
        keywords.pop(name, None)
    actual = tp.vocab_parallel_cross_entropy(logits, tensor(case.labels), **keywords)
    identity = reference.leaf(np.eye(dense.shape[-1]))
    expected = reference.cross_entropy(
        case.scores([dense, identity, None]), case.labels, **case.options
    )
    exact = TOLERANCE["float64" if case.dtype == "float64" else "float32"] * slack
    assert_close(actual, expected, exact, floor=1)
    (3 * actual).sum().backward()
    (3 * expected).sum().backward()
    whole = reference.gradient(dense)
    if before.size:
        floor = max(np.abs(whole).max(), 1e-2)
        assert_close(logits.grad, shard(whole, 0), max(TOLERANCE[case.dtype], exact), floor=floor)
        assert_close(logits, before, 0)


def check_random_top_k(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    k = int(rng.integers(1, min(case.weight.shape[1], 40) + 1))
    keywords = case.keywords(group)
    del keywords["token_weight"], keywords["shift"]
    hidden, weight, bias = case.tensors(group)
    log_probs, ids = tp.linear_top_k(hidden, weight, k, bias, **keywords)
    dense = case.scores(case.dense()).log_softmax(-1).detach().numpy()
    tolerance = TOLERANCE["float64" if case.dtype == "float64" else "float32"] * slack
    assert_close(log_probs, -np.sort(-dense, -1)[..., :k], tolerance, floor=1)
    assert_close(log_probs, np.take_along_axis(dense, ids.numpy(), -1), tolerance, floor=1)
    assert (np.diff(np.sort(ids.numpy(), -1), axis=-1) > 0).all()
    assert log_probs.stop_gradient


def random_ids(rng, case):
    """With repeats, empty slots, and tokens that have only those."""
    vocab, shape = case.weight.shape[1], (*case.labels.shape, rng.choice([1, 3, 9]))
    ids = np.where(rng.random(shape) < 0.2, -100, rng.integers(0, vocab, shape))
    ids[..., -1] = np.where(rng.random(case.labels.shape) < 0.3, ids[..., 0], ids[..., -1])
    return np.where(rng.random((*shape[:-1], 1)) < 0.1, -100, ids)


def check_random_selected(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    case, ids = case.but(entropy=True), random_ids(rng, case)
    ids[..., 0] = np.where(rng.random(case.labels.shape) < 0.3, case.labels, ids[..., 0])
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    result = tp.linear_log_probs(
        hidden, weight, tensor(case.labels), bias, ids=tensor(ids), **case.keywords(group)
    )
    scores = case.scores(dense)
    rows = paddle.stack([result.log_probs, result.logsumexp, result.entropy], -1)
    expected = [
        reference.selected(scores, case.labels, ids, **case.options),
        reference.log_probs(scores, case.labels, **case.options).movedim(0, -1),
    ]
    assert_predicts_a_best_id(result.prediction, scores, case)
    actual = paddle.concat([result.selected, rows], -1)
    case.compare(actual, torch.cat(expected, -1), tensors, dense, group, slack=slack, terms=1)


def check_top_k_distillation(case, log_q, ids, group, slack=1):
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    teacher = tensor(log_q, "float64"), tensor(ids)
    actual = tp.linear_top_k_distillation(
        hidden, weight, *teacher, bias, labels=tensor(case.labels), **case.keywords(group)
    )
    compared = case.scores(dense), case.labels, log_q, ids
    # The reverse KL's gradient is p (log p - log q - KL), whose terms are as large as the KL.
    largest = reference.top_k_distillation(*compared, **case.options | {"reduction": "none"}).max()
    terms = 1e-2 * max(1, 5 * largest.item())
    expected = reference.top_k_distillation(*compared, **case.options)
    case.compare(actual, expected, tensors, dense, group, slack=slack, terms=terms)


def check_random_top_k_distillation(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    case = case.but(
        divergence=["forward_kl", "reverse_kl", "jsd"][seed % 3],
        beta=rng.uniform(0.05, 0.95),
        tail=bool(seed % 4),
        reduction=rng.choice(["mean", "sum", "none"]).item(),
    )
    ids, vocab = random_ids(rng, case), case.weight.shape[1]
    q = rng.uniform(0.05, 1, ids.shape) * (ids != -100)
    mass = rng.choice([0.3, 0.9, 1 - 1e-6, 1], (*ids.shape[:-1], 1))
    covers = np.apply_along_axis(lambda row: len(set(row) - {-100}) == vocab, -1, ids)
    q = q / np.maximum(q.sum(-1, keepdims=True), 1e-9) * np.where(covers[..., None], 1, mass)
    check_top_k_distillation(case, np.log(np.where(q > 0, q, np.nan)), ids, group, slack)


def check_random_metrics(seed, group, backend):
    case, rng, slack = case_for(seed, group, backend)
    likeliest = np.roll(case.scores(case.dense()).argmax(-1).numpy(), case.options["shift"], -1)
    case = with_loss_options(case, rng).but(
        labels=np.where(rng.random(case.labels.shape) < 0.4, likeliest, case.labels)
    )
    found = []

    def call(*arguments, **keywords):
        loss, metrics = tp.linear_cross_entropy(*arguments, **keywords, metrics=True)
        found.append(metrics)
        return loss

    check_cross_entropy(case, group, call, slack=slack)
    assert_metrics(found[0], case, slack)


def assert_metrics(metrics, case, slack=1):
    scores = case.scores(case.dense()).detach()
    labels, weight = (x.numpy() for x in reference.targets(case.labels, **case.options))
    counts = weight != 0
    assert_predicts_a_best_id(metrics.prediction, scores, case)
    entropy = reference.log_probs(scores, np.zeros_like(labels))[2].numpy()
    right, divisor = metrics.prediction.numpy() == labels, max(counts.sum(), 1)
    assert int(metrics.tokens) == counts.sum() and metrics.tokens.dtype == paddle.int64
    assert_close(metrics.accuracy, right[counts].sum() / divisor, 1e-6)
    tolerance = TOLERANCE["float64" if case.dtype == "float64" else "float32"] * slack
    assert_close(metrics.entropy, entropy[counts].sum() / divisor, tolerance, floor=1)
    assert all(x.stop_gradient for x in vars(metrics).values())
