"""`sparse_grad`: an exact loss, and gradients that average to the exact ones."""

from dataclasses import replace
from functools import partial

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed.fleet.utils import recompute

import paddle_tp as tp
from paddle_tp.kernels.cpu import sparse
from paddle_tp.kernels.cpu.backend import CpuBackend
from support import reference
from support.cases import (
    NAMES,
    assert_close,
    check_cross_entropy,
    check_log_probs,
    numbers,
    random_case,
    random_head,
    rank_and_size,
    tensor,
)

pytestmark = pytest.mark.on(1, 2)

TOKENS, VOCAB, CALLS = 40, 1500, 32
RNG = np.random.default_rng(0)


def peaked_head(**changes):
    """A few likely entries, and a tail that holds a good part of the probability."""
    case = random_head((TOKENS,), 20, VOCAB, bias_scale=1.0, scale=2.5, sparse_grad=2**-5)
    return case.but(**changes)


@pytest.fixture
def sampled(monkeypatch):
    """For each chunk that the CPU back end was offered, whether it sampled."""
    choices, method = [], CpuBackend.sampled_gradient

    def recording(*arguments):
        result = method(*arguments)
        choices.append(result is not None)
        return result

    monkeypatch.setattr(CpuBackend, "sampled_gradient", recording)
    return choices


def result_of(case, group, tensors):
    """With the option `outputs`, that many of `linear_log_probs`' results; else the loss."""
    keywords = case.keywords(group)
    inputs = *tensors[:2], tensor(case.labels), tensors[2]
    if not (outputs := keywords.pop("outputs", 0)):
        return tp.linear_cross_entropy(*inputs, **keywords)
    result = tp.linear_log_probs(*inputs, entropy=outputs == 3, **keywords)
    return paddle.stack([result.log_probs, result.logsumexp, result.entropy][:outputs])


def upstream_for(result):
    return np.random.default_rng(1).normal(size=tuple(result.shape))


def run(case, group, tensors=None):
    """The result, and the trainable inputs' gradients."""
    tensors = tensors or case.tensors(group)
    result = result_of(case, group, tensors)
    result.backward(tensor(upstream_for(result)))
    trained = [x for x in tensors if x is not None and not x.stop_gradient]
    gradients = [numbers(x.grad if 0 not in x.shape else x) for x in trained]
    for x in trained:
        x.clear_gradient(False)
    return numbers(result), gradients


def exact(case, group):
    """What `run` estimates, in float64."""
    dense = case.dense()
    if outputs := case.options.get("outputs"):
        result = reference.log_probs(case.scores(dense), case.labels, **case.options)[:outputs]
    else:
        result = reference.cross_entropy(case.scores(dense), case.labels, **case.options)
    result.backward(torch.tensor(upstream_for(result)))
    parts = case.shard([reference.gradient(x) for x in dense], group, 0.0)
    return result, [x for x, name in zip(parts, NAMES, strict=True) if name in case.trainable]


def assert_unbiased(case, group, calls=CALLS):
    """Without a bias, the mean of k calls is off by one call's error over the root of k."""
    tensors, (result, expected) = case.tensors(group), exact(case, group)
    runs = [run(case, group, tensors) for _ in range(calls)]
    assert_close(runs[0][0], result, floor=1)
    assert all((other == runs[0][0]).all() for other, _ in runs)
    for i, gradient in enumerate(expected):
        errors = np.array([gradients[i] - gradient for _, gradients in runs])
        single = np.sqrt(np.square(errors).sum() / calls)
        assert single <= 0.5 * np.linalg.norm(gradient)
        rounding = 2e-5 * np.linalg.norm(gradient)
        assert np.linalg.norm(errors.mean(0)) <= 1.5 * single / calls**0.5 + rounding


VARIANTS = {
    "plain": {},
    "tied, padded, in chunks": {"transpose_y": True, "padding": 37, "chunk_size": 16},
    "all options": {
        "reduction": "sum",
        "softcap": 6.0,
        "temperature": 0.6,
        "z_loss": 0.02,
        "shift": True,
        "class_weight": RNG.uniform(0.1, 2, VOCAB),
        "token_weight": RNG.normal(size=TOKENS),
    },
    "per token, sequence parallel": {"reduction": "none", "sequence_parallel": True},
    "frozen head": {"outputs": 1, "trainable": ["hidden"]},
    "frozen head, logsumexp": {"outputs": 2, "trainable": ["hidden"]},
    "entropy": {"outputs": 3, "temperature": 0.8},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_sampled_gradients_are_unbiased(group, sampled, variant):
    assert_unbiased(peaked_head(**VARIANTS[variant]), group)
    assert sampled and all(sampled)


@pytest.mark.on(1)
def test_the_error_of_the_mean_falls_as_the_root_of_the_calls():
    case = peaked_head()
    tensors, expected = case.tensors(None), exact(case, None)[1]
    runs = [run(case, None, tensors)[1] for _ in range(256)]
    for i in range(2):
        errors = np.array([gradients[i] - expected[i] for gradients in runs]).reshape(256, -1)
        for k in (4, 16, 256):
            of_mean = np.square(errors.reshape(256 // k, k, -1).mean(1)).mean()
            assert (of_mean * k / np.square(errors).mean()) ** 0.5 == pytest.approx(1, abs=0.15)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize("seed", range(16))
def test_a_threshold_that_keeps_everything_is_exact(group, monkeypatch, seed):
    """This takes any shape, stride, dtype, shard and option through the sparse kernels."""
    monkeypatch.setattr(sparse, "DENSEST", 2)
    monkeypatch.delattr(CpuBackend.__base__, "gradient")
    case, rng, slack = random_case(seed, group, ("float32", "float16", "bfloat16"))
    case = case.but(backend="cpu", sparse_grad=1e-30)
    if seed % 2:
        check_log_probs(case.but(entropy=True), group, slack=slack)
    else:
        reduction = rng.choice(["mean", "sum", "none"]).item()
        check_cross_entropy(case.but(reduction=reduction, z_loss=0.01), group, slack=slack)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rounds_the_float32_sample_once(group, sampled, dtype):
    case = peaked_head(dtype=dtype, reduction="sum")
    hidden, weight, bias = (x.detach().numpy() for x in case.dense())
    results = []
    for variant in (case, replace(case, hidden=hidden, weight=weight, bias=bias, dtype="float32")):
        paddle.seed(1)
        results.append(run(variant, group)[1])
    assert all(sampled)
    for half, wide in zip(*results, strict=True):
        np.testing.assert_array_equal(half, numbers(tensor(wide, dtype)))


def test_a_seed_repeats_the_draws_and_each_call_draws_afresh(group):
    case, results = peaked_head(), []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        results.append([run(case, group)[1][1] for _ in range(2)])
    np.testing.assert_array_equal(results[0], results[1])
    assert (results[0][0] != results[0][1]).any() and (results[0][0] != results[2][0]).any()


@pytest.mark.on(1)
def test_equal_tokens_draw_apart_in_every_chunk():
    case = peaked_head(chunk_size=8, sparse_grad=2**-6)
    case = case.but(hidden=np.tile(case.hidden[0], (TOKENS, 1)), labels=np.zeros(TOKENS, int))
    assert len(np.unique(run(case, None)[1][0], axis=0)) > 0.9 * TOKENS


@pytest.mark.on(1)
def test_a_token_keeps_the_sum_of_its_gradient():
    case = peaked_head(reduction="sum", sparse_grad=2**-6)
    for row in range(5):
        one = case.but(hidden=case.hidden[row : row + 1], labels=np.array([7]))
        scale = abs(upstream_for(np.zeros(())))
        assert abs(run(one, None)[1][2].sum()) < 2**-6 * scale


def test_only_sparse_grad_draws_from_the_generator_and_always_alike(group):
    def next_number(case):
        paddle.seed(5)
        result_of(case, group, case.tensors(group))
        return float(paddle.rand([]))

    paddle.seed(5)
    untouched, case = float(paddle.rand([])), peaked_head()
    assert next_number(case.but(sparse_grad=None)) == untouched
    assert next_number(case.but(sparse_grad=None, outputs=1)) == untouched
    after = next_number(case)
    assert after != untouched
    assert next_number(case.but(backend="portable")) == after
    assert paddle.no_grad()(next_number)(case) == after


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("changes", [{}, {"reduction": "none"}, VARIANTS["frozen head"]])
def test_recompute_changes_neither_this_step_nor_the_next(group, reentrant, changes):
    case = peaked_head(**changes)

    def two_steps(call):
        paddle.seed(2)
        for _ in range(2):
            hidden, *head = case.tensors(group)
            call(partial(block, head), hidden).sum().backward()
            yield numbers(hidden.grad)

    def block(head, x):
        result = result_of(case, group, [x * 1, *head])
        return result * paddle.rand(result.shape)  # as dropout would, after the head has drawn

    plain = list(two_steps(lambda function, x: function(x)))
    again = list(two_steps(lambda function, x: recompute(function, x, use_reentrant=reentrant)))
    np.testing.assert_array_equal(again, plain)


@pytest.mark.parametrize(
    "changes",
    [
        {"label_smoothing": 0.1},
        {"backend": "portable"},
        {"dtype": "float64"},
        {"weight": np.zeros((20, VOCAB)), "sparse_grad": 2**-9},
    ],
    ids=["smoothing", "portable", "float64", "untrained"],
)
def test_what_has_no_sparse_form_or_no_gain_is_exact(group, sampled, changes):
    check_cross_entropy(peaked_head(**changes), group)
    assert not any(sampled)


@pytest.mark.on(1)
def test_a_static_graph_is_exact():
    case = peaked_head(trainable=["hidden", "weight"], bias=None)

    def loss(hidden, weight, labels):
        return tp.linear_cross_entropy(hidden, weight, labels, sparse_grad=2**-5)

    static = paddle.jit.to_static(loss, full_graph=True, backend=None)
    check_cross_entropy(case, call=lambda *inputs, **_: static(*inputs[:3]))


@pytest.mark.on(1)
def test_each_chunk_chooses_for_itself(sampled):
    case = peaked_head(chunk_size=20, sparse_grad=2**-8, labels=RNG.integers(0, VOCAB, TOKENS))
    assert_unbiased(case.but(hidden=case.hidden * np.repeat([0.01, 2], 20)[:, None]), None)
    assert sampled == [False, True] * CALLS


@pytest.mark.on(1)
def test_the_choice_does_not_depend_on_the_draw(sampled):
    """At the limit, some draws keep more entries than it allows and some fewer."""
    flat = peaked_head(weight=np.zeros((20, VOCAB)), bias=np.zeros(VOCAB))
    for excess in (-0.25, 0.25):
        case = flat.but(sparse_grad=1 / (VOCAB * sparse.DENSEST + excess))
        sampled.clear()
        for _ in range(8):
            run(case, None)
        assert sampled == [excess < 0] * 8


@pytest.mark.on(2, 3)
def test_each_shard_chooses_for_itself(group, sampled):
    rank, size = rank_and_size(group)
    case = peaked_head(sizes=[30, *[0] * (size - 2), VOCAB - 30])
    case.bias[:30] += 4
    assert_unbiased(case, group)
    assert set(sampled) == ({False} if rank == 0 else {True} if rank == size - 1 else set())


@pytest.mark.on(2)
def test_ranks_may_differ_in_back_end_and_seed(group, sampled):
    paddle.seed(group.rank)
    assert_unbiased(peaked_head(backend="cpu" if group.rank else "portable"), group)
    assert sampled == [True] * (CALLS if group.rank else 0)


@pytest.mark.on(2)
def test_ranks_must_agree_on_the_threshold(group):
    with pytest.raises(ValueError, match="sparse_grad must be the same on every rank"):
        run(peaked_head(sparse_grad=0.1 if group.rank else None), group)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", ["hidden", "weight", "bias", "upstream"])
def test_nan_reaches_all_that_it_does_in_the_exact_gradient(group, place, value):
    case = peaked_head(reduction="none", labels=np.arange(TOKENS))
    upstream = np.ones(TOKENS)
    (upstream if place == "upstream" else getattr(case, place)).flat[-1] = value
    spoiled = []
    for variant in (case, case.but(sparse_grad=None)):
        tensors = variant.tensors(group)
        result_of(variant, group, tensors).backward(tensor(upstream))
        spoiled.append([~np.isfinite(numbers(x.grad)) for x in tensors])
    for actual, expected in zip(*spoiled, strict=True):
        assert expected.any()
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.on(1, 2, 3)
def test_what_takes_no_part_gets_no_gradient(group, sampled):
    """Ignored tokens, padding, and entries that a bias of -inf rules out."""
    case = peaked_head(padding=9, outputs=3)
    ruled_out = np.setdiff1d(np.arange(0, VOCAB, 3), case.labels)
    case.bias[ruled_out], case.hidden[case.labels == -100] = -np.inf, np.nan
    hidden, weight, bias = run(case, group)[1]
    assert all(sampled) and all(np.isfinite(x).all() for x in (hidden, weight, bias))
    absent = ~np.isfinite(case.shard([case.hidden, case.weight, case.bias], group, np.nan)[2])
    assert not (hidden[case.labels == -100].any() or weight[:, absent].any() or bias[absent].any())


@pytest.mark.on(1)
@pytest.mark.parametrize("outputs", [0, 1])
def test_a_threshold_outside_zero_to_one_is_refused(outputs):
    for value in (0, 1, -0.1, 12, np.nan, np.inf):
        with pytest.raises(ValueError, match=r"sparse_grad must be in \(0, 1\)"):
            run(peaked_head(sparse_grad=value, outputs=outputs), None)
    with pytest.raises(TypeError, match="sparse_grad must be a number"):
        run(peaked_head(sparse_grad=True, outputs=outputs), None)
