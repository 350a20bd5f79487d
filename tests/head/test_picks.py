"""Log-probs at chosen ids, top-k teachers and metrics: what post-training needs without logits."""

import math

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp.comm import traffic
from paddle_tp.head import autograd
from paddle_tp.head.loop import LinearSource
from support import properties, reference
from support.cases import assert_close, check_cross_entropy, numbers, random_head, run, tensor
from support.properties import check_top_k_distillation, seeds

pytestmark = pytest.mark.on(1, 2, 3)
DIVERGENCES = ["forward_kl", "reverse_kl", "jsd"]


@pytest.mark.parametrize("seed", seeds(500, 30))
def test_selected_log_probs_match_the_dense_head(seed, group, backend):
    properties.check_random_selected(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(600, 36))
def test_top_k_distillation_matches_the_dense_head(seed, group, backend):
    properties.check_random_top_k_distillation(seed, group, backend)


@pytest.mark.parametrize("seed", seeds(700, 21))
def test_metrics_match_the_dense_head(seed, group, backend):
    properties.check_random_metrics(seed, group, backend)


@pytest.mark.on(1)
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("seed", range(3))
def test_random_cases_on_cuda(seed, backend):
    properties.check_random_selected(500 + seed, None, backend)
    properties.check_random_top_k_distillation(600 + seed, None, backend)
    properties.check_random_metrics(700 + seed, None, backend)


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_a_top_k_of_the_whole_vocabulary_is_plain_distillation(group, backend, divergence):
    case = random_head((9,), vocab=12, padding=4, backend=backend, divergence=divergence)
    teacher = random_head((9,), vocab=12, padding=4, seed=1, bias_scale=1)
    hidden, weight, bias = teacher.tensors(group)
    stored = tp.linear_top_k(hidden, weight, 12, bias, **teacher.keywords(group))
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    keywords = case.keywords(group) | {"labels": tensor(case.labels)}
    loss = tp.linear_top_k_distillation(hidden, weight, *stored, bias, **keywords)
    pair = case.scores(dense), teacher.scores(teacher.dense()).detach()
    case.compare(
        loss, reference.distillation(*pair, case.labels, divergence), tensors, dense, group
    )


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_a_student_that_is_sure_of_the_picks_keeps_an_exact_tail(group, backend, divergence):
    """1 minus the picks' probabilities is 0 in float32, and the tail's is about 1e-16."""
    case = random_head((5,), bias_scale=0, backend=backend, divergence=divergence)
    case.bias[[3, 20]] = 40
    log_q, ids = np.log(np.tile([0.6, 0.3], (5, 1))), np.tile([20, 3], (5, 1))
    check_top_k_distillation(case, log_q, ids, group)


@pytest.mark.on(1)
def test_one_hot_soft_labels_give_the_cross_entropy(group, backend):
    case = random_head(backend=backend)
    (hidden, weight, bias), dense = (tensors := case.tensors(group)), case.dense()
    teacher = paddle.zeros([37, 1]), tensor(case.labels[:, None])
    loss = tp.linear_top_k_distillation(hidden, weight, *teacher, bias, **case.keywords(group))
    case.compare(
        loss, reference.cross_entropy(case.scores(dense), case.labels), tensors, dense, group
    )


@pytest.mark.on(1)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_teacher_stored_in_half_precision_may_sum_above_one(dtype):
    hidden, weight, _ = random_head((200,), vocab=8).tensors(None)
    log_q, ids = tp.linear_top_k(hidden * 2, weight, 8)
    assert np.exp(numbers(log_q.astype(dtype))).sum(1).max() > 1.0002
    exact = tp.linear_top_k_distillation(hidden, weight, log_q, ids)
    assert_close(
        tp.linear_top_k_distillation(hidden, weight, log_q.astype(dtype), ids),
        numbers(exact),
        2**-7,
    )


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_ruled_out_id_has_no_probability_under_a_softcap_too(group, backend, softcap):
    case = random_head((40,), vocab=8, labels=np.full(40, 7), backend=backend, softcap=softcap)
    case.bias[:] = [-np.inf] * 6 + [-60, -60]
    (hidden, weight, bias), keywords = case.tensors(group), case.keywords(group)
    assert tp.linear_sample(hidden, weight, bias, **keywords).min() >= 6
    ids = paddle.tile(paddle.to_tensor([[0, 6, 7]]), [40, 1])
    result = tp.linear_log_probs(hidden, weight, tensor(case.labels), bias, ids=ids, **keywords)
    assert (result.selected.numpy()[:, 0] == -np.inf).all()
    assert_close(result.selected[:, 1:].exp().sum(1), np.ones(40))
    banned = tp.linear_log_probs(hidden, weight, ids[:, 0], bias, **keywords)
    assert (banned.log_probs.numpy() == -np.inf).all()
    result.log_probs.sum().backward()
    assert not tp.comm.gather(bias.grad, group).numpy()[:6].any()
    assert np.isfinite(hidden.grad.numpy()).all()


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("tokens", [0, 4])
def test_where_no_token_counts_all_is_zero(group, backend, tokens):
    case = random_head((tokens,), labels=np.full(tokens, -100), backend=backend)
    (hidden, weight, _), keywords = case.tensors(group), case.keywords(group)
    ids, labels = tensor(np.full((tokens, 2), -100)), tensor(case.labels)
    selected = tp.linear_log_probs(hidden, weight, labels, ids=ids, **keywords).selected
    distilled = tp.linear_top_k_distillation(hidden, weight, ids.astype("float32"), ids, **keywords)
    loss, metrics = tp.linear_cross_entropy(hidden, weight, labels, metrics=True, **keywords)
    assert list(selected.shape) == [tokens, 2] and not numbers(selected).any()
    assert [
        float(x) for x in (distilled, loss, metrics.tokens, metrics.accuracy, metrics.entropy)
    ] == [0] * 5
    assert metrics.prediction.tolist() == [-100] * tokens
    (distilled + loss + (selected.sum() if tokens else 0)).backward()
    assert not weight.grad.numpy().any()


@pytest.mark.on(1)
@pytest.mark.also_on_cuda
def test_paddles_views_may_be_switched_off(backend):
    case = random_head((6,), backend=backend, token_weight=np.arange(6.0))
    paddle.set_flags({"FLAGS_use_stride_kernel": False})
    try:
        check_cross_entropy(case)
        check_top_k_distillation(case, LOG_Q, IDS, None)
    finally:
        paddle.set_flags({"FLAGS_use_stride_kernel": True})


@pytest.mark.on(2)
def test_a_teacher_of_another_dtype_on_one_rank_is_refused_on_both(group):
    """It sums to 1.0008, which float16's rounding explains and float32's does not."""
    hidden, weight, _ = random_head((6,)).tensors(group)
    log_q = tensor(np.full((6, 2), -1418 / 2048), ["float16", "float32"][group.rank])
    with pytest.raises(ValueError, match="The dtype of teacher_log_probs"):
        tp.linear_top_k_distillation(hidden, weight, log_q, tensor(IDS), group=group)


@pytest.mark.on(2)
def test_no_message_grows_with_the_vocabulary(group):
    records = []
    for vocab in (33, 3300):
        hidden, weight, _ = random_head((6,), vocab=vocab).tensors(group)
        ids, log_q = tensor(np.arange(24).reshape(6, 4)), paddle.full([6, 4], math.log(0.2))
        with traffic.recording() as messages:
            losses = [
                tp.linear_log_probs(hidden, weight, ids[:, 0], ids=ids, group=group).selected.sum(),
                tp.linear_top_k_distillation(hidden, weight, log_q, ids, group=group),
                tp.linear_cross_entropy(hidden, weight, ids[:, 0], metrics=True, group=group)[0],
            ]
            sum(losses).backward()
        records.append([(m.collective, m.shape) for m in messages])
    assert records[0] == records[1] and len(records[0]) == 9


IDS, LOG_Q = np.tile([1, 2], (6, 1)), np.log(np.tile([0.5, 0.25], (6, 1)))


@pytest.mark.on(1, 2)
@pytest.mark.parametrize(
    ("message", "log_q", "ids"),
    [
        (r"teacher_ids holds 33, outside the vocabulary \[0, 33\)", LOG_Q, IDS + 31),
        ("teacher_ids holds -1", LOG_Q, IDS - 2),
        ("sum to 1.01, above 1", LOG_Q + math.log(1.01 / 0.75), IDS),
        ("sum to 1.5, above 1", LOG_Q + math.log(2), IDS * 0),
        ("above 1", LOG_Q + np.inf, IDS),
        ("teacher_log_probs holds nan", LOG_Q * np.nan, IDS),
        ("teacher_log_probs has shape", LOG_Q[:, :1], IDS),
        (r"teacher_ids has shape \[5, 2\]", LOG_Q[:5], IDS[:5]),
        ("at least one id", LOG_Q[:, :0], IDS[:, :0]),
        ("nothing to renormalise", LOG_Q - np.inf, IDS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_teacher_is_refused_on_every_rank(group, message, log_q, ids):
    hidden, weight, _ = random_head((6,)).tensors(group)

    def call(log_q, ids):
        teacher = tensor(log_q), tensor(ids)
        return tp.linear_top_k_distillation(hidden, weight, *teacher, tail=False, group=group)

    with pytest.raises(ValueError, match=message):
        call(log_q, ids)
    if group is not None:
        with pytest.raises(ValueError, match=r"must be the same|Rank 1|teacher_"):
            call(*(log_q, ids) if group.rank == 1 else (LOG_Q, IDS))
    assert math.isfinite(call(LOG_Q, IDS))


@pytest.mark.parametrize(
    ("message", "ids"), [("ids holds 33, outside", IDS + 31), (r"ids has shape \[6\]", IDS[:, 0])]
)
def test_bad_ids_are_refused_on_every_rank(group, message, ids):
    hidden, weight, _ = random_head((6,)).tensors(group)
    with pytest.raises(ValueError, match=message):
        tp.linear_log_probs(hidden, weight, tensor(IDS[:, 0]), ids=tensor(ids), group=group)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("equal", [True, False])
def test_a_per_token_loss_that_is_averaged_makes_its_logits_once(
    group, backend, equal, monkeypatch
):
    calls, logits = [], LinearSource.logits
    monkeypatch.setattr(LinearSource, "logits", lambda *a: calls.append(1) or logits(*a))
    case = random_head(backend=backend, reduction="none")
    with autograd.expecting_equal_gradients() as expectation:
        loss, tensors = run(case, group)
    dense, upstream = case.dense(), np.where(case.labels == -100, 7, 0.25)
    upstream[np.flatnonzero(case.labels != -100)[-1]] += 0 if equal else 1e-3
    expected = reference.cross_entropy(case.scores(dense), case.labels, "none")
    case.compare(loss, expected, tensors, dense, group, upstream)
    assert (len(calls), expectation.missed) == ((1, False) if equal else (2, True))
