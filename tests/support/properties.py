"""Seeded random combinations of shapes, strides, dtypes, shards, frozen inputs and options."""

import numpy as np

import paddle_tp as tp
from support import reference
from support.cases import (
    TOLERANCE,
    assert_close,
    check_cross_entropy,
    check_distillation,
    check_log_probs,
    even_sizes,
    own,
    random_case,
    random_head,
    rounded,
    tensor,
)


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
