"""Predictions, top-k and sampling."""

import numpy as np
import paddle
import pytest
from scipy import stats

import paddle_tp as tp
from paddle_tp.comm import traffic
from support.cases import check_distillation, check_log_probs, random_head

pytestmark = pytest.mark.on(1, 2, 3)


def with_logits(logits, tokens, **changes):
    """A head whose every token has these logits."""
    case = random_head((tokens,), 2, len(logits), scale=0, labels=np.zeros(tokens, int))
    return case.but(bias=np.array(logits, float), **changes)


def sample(case, group, **options):
    return tp.linear_sample(*case.tensors(group), **case.keywords(group), **options).numpy()


@pytest.mark.also_on_cuda
def test_the_lowest_id_wins_a_tie(group, backend):
    logits = np.zeros(1500)
    logits[[700, 701, 1300]] = 1
    case = with_logits(logits, 2, backend=backend, padding=5)
    assert check_log_probs(case, group).prediction.tolist() == [700, 700]
    hidden, weight, bias = case.tensors(group)
    ids = tp.linear_top_k(hidden, weight, 6, bias, **case.keywords(group))[1]
    assert ids.tolist() == [[700, 701, 1300, 0, 1, 2]] * 2


@pytest.mark.also_on_cuda
def test_padding_is_never_chosen_even_over_entries_that_are_ruled_out(group, backend):
    case = with_logits([-np.inf, -90, -np.inf, -80], 1, backend=backend, padding=5)
    hidden, weight, bias = case.tensors(group)
    assert tp.linear_top_k(hidden, weight, 4, bias, **case.keywords(group))[1].tolist() == [
        [3, 1, 0, 2]
    ]


def test_ruled_out_entries_leave_entropy_and_divergences_finite(group, backend):
    case = random_head(vocab=600, labels=np.arange(560, 597), backend=backend)
    case.bias[:550] = -np.inf
    check_log_probs(case.but(entropy=True), group)
    teacher = random_head(hidden=5, vocab=600, seed=1, bias=case.bias)
    for divergence in ("forward_kl", "reverse_kl", "jsd"):
        check_distillation(case.but(divergence=divergence), teacher, group)


def test_a_tiny_gradient_of_the_entropy_is_not_taken_for_none(group, backend):
    case = random_head(backend=backend, entropy=True, trainable=("hidden",))
    gradients = []
    for factor in (1.0, 2.0**-40):
        hidden, weight, bias = case.tensors(group)
        labels = paddle.to_tensor(case.labels)
        result = tp.linear_log_probs(hidden, weight, labels, bias, **case.keywords(group))
        (result.entropy * factor).sum().backward()
        gradients.append(hidden.grad.numpy() / factor)
    assert gradients[0].any()
    np.testing.assert_allclose(*gradients, atol=1e-6)


def exact_distribution(logits, temperature=1.0, top_k=None, top_p=None):
    p = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-p, kind="stable")[:top_k]
    kept = p[order] / p[order].sum()
    kept = kept * (np.cumsum(kept) - kept < (top_p or 2))
    result = np.zeros(len(p))
    result[order] = kept / kept.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.0},
        {"top_k": 5},
        {"top_p": 0.8},
        {"top_p": 0.35, "temperature": 3.0},
        {"top_k": 9, "top_p": 0.7, "temperature": 1.5},
    ],
    ids=str,
)
@pytest.mark.slow
def test_sampled_frequencies_follow_the_exact_distribution(group, backend, options):
    logits, draws = np.random.default_rng(3).normal(size=23).round(1), 20000
    logits[4] = -np.inf
    case = with_logits(logits, draws, backend=backend, padding=4, chunk_size=8000)
    counts = np.bincount(sample(case, group, **options), minlength=23)
    expected = exact_distribution(logits, **options) * draws
    assert (counts[expected == 0] == 0).all() and (counts[expected > 0] > 0).all()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_the_narrowest_filters_are_greedy(group):
    case = random_head((3, 5), bias=None)
    greedy = (case.hidden @ case.weight).argmax(-1)
    assert (sample(case, group, top_k=1) == greedy).all()
    assert (sample(case, group, top_p=1e-9) == greedy).all()


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 7}], ids=str)
def test_the_first_ranks_seed_decides_on_any_layout(group, options):
    case = random_head((50,), bias=None)
    paddle.seed(5)
    whole = sample(case, None, **options)
    paddle.seed(5 + (group.rank if group else 0))
    assert (sample(case.but(chunk_size=7, padding=40), group, **options) == whole).all()
    assert (sample(case, group, **options) != whole).any()


def test_no_tokens(group):
    hidden, weight, _ = random_head((0,)).tensors(group)
    assert list(tp.linear_sample(hidden, weight, group=group).shape) == [0]
    assert list(tp.linear_top_k(hidden, weight, 3, group=group)[1].shape) == [0, 3]


@pytest.mark.on(2, 3)
def test_no_message_grows_with_the_vocabulary(group):
    largest = []
    for vocab in (60, 6000):
        case = random_head((8,), vocab=vocab, labels=np.arange(8))
        hidden, weight, _ = case.tensors(group)
        with traffic.recording() as messages, paddle.no_grad():
            tp.linear_top_k(hidden, weight, 5, group=group)
            tp.linear_sample(hidden, weight, top_p=0.5, group=group)
            tp.linear_sample(hidden, weight, top_k=5, group=group)
            tp.linear_log_probs(hidden, weight, paddle.arange(8), entropy=True, group=group)
            tp.linear_distillation(hidden, weight, hidden, weight, divergence="jsd", group=group)
        largest.append(max(np.prod(message.shape) for message in messages))
    assert largest == [2 * 8 * 5] * 2
