"""Each loss through the real chunk loop against float64, on both tiles and in each dtype."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from heads import TOLERANCE, assert_close, cross_entropy, finished, random_head, run

from paddle_tp.head.loop import PairSource
from paddle_tp.head.objectives import CrossEntropy, Distillation, LogProbabilities
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.interface import Coefficients, Divergence, Extras, Logits, Transform
from support import reference

UPSTREAM = np.array([0.5, -1.0, 0.0, 2.0, 0.7])
each_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE))
each_tile = pytest.mark.parametrize("vocab", [301, 4099])


@each_dtype
@pytest.mark.parametrize(
    ("vocab", "exchanging"), [(1, False), (301, False), (8192, True), (32771, False)]
)
def test_plain_cross_entropy(device, dtype, vocab, exchanging):
    head = random_head(dtype, hidden=16, vocab=vocab, transpose_y=vocab == 301)
    head.bias, head.exchanging = None, exchanging
    for actual, expected in cross_entropy(device, head, UPSTREAM):
        assert_close(actual, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "vocab", "exchanging"),
    [(dtype, *rest) for dtype in TOLERANCE for rest in [(301, True), (4099, False)]]
    + [("bfloat16", 301, False), ("float16", 4099, True)],
)
def test_every_option_at_once_on_a_padded_float32_weight(device, dtype, vocab, exchanging):
    options = {"padding": 13, "transpose_y": vocab < 4096, "transform": Transform(3.0, 0.7)}
    head = random_head(dtype, vocab=vocab, weight_dtype="float32", exchanging=exchanging, **options)
    by_class = np.linspace(0.1, 2, vocab)
    for actual, expected in cross_entropy(device, head, UPSTREAM, 3, by_class, 0.1, 0.01):
        assert_close(actual, expected, TOLERANCE[dtype])


@each_dtype
@each_tile
def test_log_probs_entropy_and_predictions_with_entries_ruled_out(device, dtype, vocab):
    head, backend = random_head(dtype, vocab=vocab, padding=3), CudaBackend(device, dtype)
    head.transform = Transform(3.0 if dtype == "float32" else None)
    head.bias[:-20], head.labels = -np.inf, vocab - 1 - np.arange(5)
    source, upstream = head.source(backend), np.stack([UPSTREAM, UPSTREAM[::-1], UPSTREAM + 1])
    objective = LogProbabilities(backend, head.shard, backend.upload(head.labels), entropy=True)
    results = run(backend, source, objective, upstream)
    leaves, scores = head.dense()
    expected = reference.log_probs(scores, head.labels)
    assert_close(results[:3], expected, TOLERANCE["float32"])
    assert results[3].tolist() == scores.argmax(1).tolist()
    expected.backward(torch.tensor(upstream))
    for pair in head.gradients(source, leaves):
        assert_close(*pair, TOLERANCE[dtype])


@each_tile
@pytest.mark.parametrize(
    ("name", "share", "dtype", "teacher_dtype"),
    [
        ("forward_kl", 1.0, "bfloat16", "float32"),
        ("reverse_kl", 0.0, "float32", "float16"),
        ("jsd", 0.3, "float16", "bfloat16"),
    ],
)
def test_distillation_from_a_teacher_of_another_dtype(
    device, vocab, name, share, dtype, teacher_dtype
):
    head, backend = random_head(dtype, vocab=vocab, padding=3), CudaBackend(device, dtype)
    teacher = random_head(teacher_dtype, 5, 8, vocab, 1, transform=Transform(5.0))
    source = PairSource(head.source(backend), teacher.source(backend))
    objective = Distillation(backend, head.shard, backend.upload(head.labels), Divergence(share))
    losses = run(backend, source, objective, UPSTREAM[None])[0]
    leaves, scores = head.dense()
    expected = reference.distillation(scores, teacher.dense()[1], head.labels, name, share, "none")
    assert_close(losses, expected, TOLERANCE["float32"], floor=1)
    expected.backward(torch.tensor(UPSTREAM))
    for pair in head.gradients(source, leaves):
        assert_close(*pair, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("transpose_y", [False, True])
def test_float32_logits_give_the_loss_of_unrounded_logits(device, dtype, transpose_y):
    head = random_head(dtype, padding=3, transpose_y=transpose_y, float32_logits=True)
    head.exchanging = transpose_y
    for actual, expected in cross_entropy(device, head, UPSTREAM):
        assert_close(actual, expected, TOLERANCE[dtype])
    rounded = replace(head, float32_logits=False).dense()[1]
    assert (head.dense()[1] - rounded).abs().max() > 10 * TOLERANCE["float32"]


def test_each_lane_follows_scores_that_rise_fall_and_jump(device):
    backend, width, lowest = CudaBackend(device, "float32"), 1024, np.finfo(np.float32).min
    ramp = np.linspace(-200, 200, width, dtype=np.float32)
    jump = np.where(np.arange(width) < 600, lowest, ramp / 100)
    raw = np.stack([ramp, -ramp, jump, jump[::-1], np.full(width, lowest)])
    logits = Logits(backend.upload(np.r_[raw, np.full((1, width), -np.inf)]), None, Transform())
    extras = Extras(moment=True, argmax=True)
    row = backend.statistics(logits, backend.upload(np.full(6, -1)), None, extras)
    below = raw.astype(float) - raw.max(1, keepdims=True)
    assert row.max.tolist() == [*raw.max(1), -np.inf]
    assert row.argmax.tolist() == [*raw.argmax(1), 0]
    np.testing.assert_allclose(row.sum.cpu(), [*np.exp(below).sum(1), 0], 2e-6)
    np.testing.assert_allclose(row.moment.cpu(), [*(np.exp(below) * below).sum(1), 0], 2e-6)


@each_dtype
@pytest.mark.parametrize(("softcap", "scored_first"), [(None, False), (3.0, True)])
def test_picks_are_treated_apart_from_the_rest_of_their_row(device, dtype, softcap, scored_first):
    """70 slots are two tiles. Row 0 has no picks, and row 1 has nothing else."""
    vocab, rng = 60, np.random.default_rng(1)
    head = random_head(dtype, vocab=vocab, padding=4, transform=Transform(softcap, 0.7))
    picks = np.stack([rng.permutation(100)[:70] - 20 for _ in range(5)])
    picks[0], picks[1] = -1, rng.permutation(70)
    here, backend = (picks >= 0) & (picks < vocab), head.backend(device)
    source, rows = head.source(backend), backend.upload(np.arange(5))
    logits, labels = replace(source.logits(rows), picks=backend.upload(picks)), rows * 0 - 1

    leaves, scores = head.dense()
    picked = scores.gather(1, torch.tensor(picks.clip(0, vocab - 1))) * torch.tensor(here)
    others = torch.tensor((picks[:, :, None] != np.arange(vocab)).all(1))
    masses = (scores.exp() * others).sum(1)
    if scored_first:
        row = backend.statistics(logits, labels, None, Extras(argmax=True))
        assert_close(row.picked, picked, TOLERANCE["float32"])
        assert_close(row.sum * row.max.exp(), masses, TOLERANCE["float32"])
        assert (row.max[1], row.sum[1]) == (-np.inf, 0)
        assert row.argmax.tolist() == scores.where(others, -np.inf).argmax(1).tolist()

    # The picks' gradient is far larger than the rest's, which float16's units must allow for.
    of_masses, of_picked = np.full(5, 1e-6), rng.normal(size=(70, 5)) * [1, 1, 1, 1e-4, 1e-4]
    zeros = backend.zeros((5,))
    terms = Coefficients(
        zeros, backend.upload(of_masses), zeros, picked=backend.upload(of_picked).T
    )
    source.backpropagate(rows, backend.gradient(logits, labels, None, terms))
    (masses @ torch.tensor(of_masses) + (picked * torch.tensor(of_picked.T)).sum()).backward()
    hidden, *parameters = head.gradients(source, leaves)
    for pair in [*zip(*hidden, strict=True), *parameters]:
        assert_close(*pair, TOLERANCE[dtype])


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e5])
def test_the_softcap_keeps_float32_accuracy_near_zero_and_far_from_it(device, softcap):
    backend, raw = CudaBackend(device, "float32"), np.geomspace(1e-4, 300, 200, dtype=np.float32)
    raw = np.r_[raw, -raw]
    logits = Logits(backend.upload(raw[:, None]), None, Transform(softcap))
    scores = backend.statistics(logits, backend.upload(np.zeros(400, int)), None, Extras()).label
    np.testing.assert_allclose(scores.cpu(), softcap * np.tanh(raw.astype(float) / softcap), 2e-6)


@each_tile
def test_the_lowest_id_wins_a_tie_within_and_across_blocks(device, vocab):
    backend, raw = CudaBackend(device, "float32"), np.zeros((2, vocab))
    raw[0, [70, 71, vocab - 1]] = raw[1, -2:] = 1
    logits, labels = Logits(backend.upload(raw), None, Transform()), backend.upload(np.arange(2))
    row = backend.statistics(logits, labels, None, Extras(argmax=True))
    assert row.argmax.tolist() == [70, vocab - 2]


@each_dtype
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_logit_shows_in_the_loss_and_every_gradient(device, dtype, value):
    head, backend = random_head(dtype, vocab=301), CudaBackend(device, dtype)
    head.bias[7] = value
    source = head.source(backend)
    objective = CrossEntropy(backend, head.shard, backend.upload(head.labels))
    losses = run(backend, source, objective, np.ones((1, 5)))[0]
    assert all(x.isnan().all() for x in (losses, *finished(source)))


def test_per_row_arguments_may_be_strided_or_broadcast(device):
    backend, raw = CudaBackend(device, "float32"), np.random.default_rng(0).normal(size=(4, 9))
    table = backend.upload(np.arange(12.0).reshape(4, 3) / 8)
    labels = backend.upload(np.array([0, -1, 3, -1, 2**32 + 1, -1, 8, -1]))[::2]
    terms = Coefficients(table[:, 0], table[:, 1], table[0, 2].expand(4))
    result = backend.gradient(Logits(backend.upload(raw), None, Transform()), labels, None, terms)
    table = table.cpu().double().numpy()
    expected = np.exp(raw - table[:, :1]) * table[:, 1:2]
    expected[[0, 1, 3], [0, 3, 8]] += table[0, 2]
    assert_close(result.values, expected, TOLERANCE["float32"])


def test_arrays_that_a_kernel_would_misread_are_refused(device):
    backend = CudaBackend(device, "float32")
    raw, labels = backend.zeros((4, 9)), backend.upload(np.arange(4))
    for message, logits, given in [
        (r"needs int64 of shape \[4\], and got int32", raw, labels.int()),
        (r"needs int64 of shape \[4\], and got int64 of shape \[3\]", raw, labels[:3]),
        ("row of logits must be packed", raw[:, ::2], labels),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.statistics(Logits(logits, None, Transform()), given, None, Extras())
