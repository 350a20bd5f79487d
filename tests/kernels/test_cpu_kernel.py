"""Each pass of the C kernel against float64, at each instruction set, and its use of threads."""

import platform
import subprocess
import sysconfig
import threading
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import paddle_tp as tp
from paddle_tp.kernels.cpu import blas, rows, sparse
from paddle_tp.kernels.cpu.rows import Pass, RowKernel
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Sampling,
    Transform,
)
from support import reference
from support.cases import assert_close, numbers, random_head, tensor

ROWS = 6
WIDTHS = (1, 3, 16, 31, 33, 511, 512, 513, 1100)  # around a vector, a group and a block
TRANSFORMS = (Transform(), Transform(temperature=0.7), Transform(8.0, 2.0))
GUARD = 12345.0


@pytest.fixture(scope="module", params=["baseline", "avx2", "avx512", "16 lanes, emulated"])
def kernel(request, tmp_path_factory):
    if request.param != "16 lanes, emulated":
        level = ["baseline", "avx2", "avx512"].index(request.param)
        if RowKernel().level < level:
            pytest.skip(f"this CPU has no {request.param}")
        return RowKernel(level=level)
    if platform.machine().lower() not in ("x86_64", "amd64"):
        pytest.skip("only x86-64 builds have the 16-lane code")
    path = str(tmp_path_factory.mktemp("kernel") / "emulated.so")
    flags = ["-O1", "-std=gnu11", "-ffp-contract=off", "-DEMULATE_AVX512", "-Wno-psabi"]
    source = str(Path(rows.__file__).with_name("rows.c"))
    compiler = sysconfig.get_config_var("CC").split()
    subprocess.run([*compiler, *flags, "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    emulated = RowKernel(rows.load_library(path), 2)
    assert emulated.level == 2
    return emulated


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On arrays this small, PyTorch's threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def floats(array):
    return np.array(
        array.detach().numpy() if isinstance(array, torch.Tensor) else array, np.float32
    )


class Chunk:
    """Random logits amid guard values, and their scores in float64."""

    def __init__(self, width, transform, seed=0, scale=3.0):
        self.rng = rng = np.random.default_rng([width, seed])
        self.buffer = np.full((ROWS, width + 40), GUARD, np.float32)
        raw = self.buffer[:, 3 : 3 + width]
        raw[:] = rng.normal(size=raw.shape) * scale
        bias = None if transform == Transform() else floats(rng.normal(size=width))
        self.logits = Logits(raw, bias, transform)
        self.leaf = reference.leaf(raw)
        z = self.leaf if bias is None else self.leaf + torch.tensor(bias)
        if transform.softcap:
            z = transform.softcap * torch.tanh(z / transform.softcap)
        self.scores = z / transform.temperature
        self.labels = np.array([0, width - 1, -1, width, *rng.integers(0, width, 2)])
        self.one_hot = self.labels[:, None] == np.arange(width)
        self.top = floats(self.scores.max(1).values)
        self.shifted = self.scores.detach().numpy() - self.top[:, None]
        self.exp = np.exp(self.shifted)

    def per_row(self):
        return floats(self.rng.normal(size=ROWS))

    def through_transform(self, gradient):
        return torch.autograd.grad(self.scores, self.leaf, torch.tensor(gradient))[0].numpy()

    def distribution(self):
        return Distribution(self.logits, self.top, floats(np.log(self.exp.sum(1))))

    def guards_stand(self):
        return (self.buffer[:, :3] == GUARD).all() and (self.buffer[:, -37:] == GUARD).all()


def chunks(**options):
    return (Chunk(width, transform, **options) for width in WIDTHS for transform in TRANSFORMS)


@pytest.mark.parametrize("scale", [3.0, 60.0])
@pytest.mark.parametrize("extras", [Extras(), Extras(True, True, True)])
def test_statistics(kernel, extras, scale):
    for i, chunk in enumerate(chunks(scale=scale)):
        s, before = chunk.scores.detach().numpy(), chunk.buffer.copy()
        weight = floats(chunk.rng.uniform(0.1, 2, s.shape[1])) if i % 2 else None
        result = kernel.statistics(chunk.logits, chunk.labels, weight, extras)
        assert (chunk.buffer == before).all()
        assert_close(result.max, s.max(1), 1e-6, floor=1)
        assert_close(result.sum, np.exp(s - s.max(1, keepdims=True)).sum(1))
        assert_close(result.label, (s * chunk.one_hot).sum(1), 1e-6, floor=1)
        if extras.total:
            terms = s if weight is None else s * weight
            assert_close(result.total, terms.sum(1), 1e-6, floor=np.abs(terms).sum(1).max())
            assert_close(result.moment, (chunk.exp * chunk.shifted).sum(1), floor=1)
            assert_close(s[range(ROWS), result.argmax.astype(int)], s.max(1), 1e-6, floor=1)


def test_statistics_show_nan_and_pass_over_minus_infinity(kernel):
    chunk = Chunk(1100, Transform())
    raw = chunk.logits.raw
    raw[0, 1099] = raw[1, 0] = np.nan
    raw[2, :600] = raw[3] = -np.inf
    raw[4, [700, 1050]] = 50
    result = kernel.statistics(chunk.logits, chunk.labels, None, Extras(False, True, True))
    assert np.isnan(result.sum[:2]).all()
    s = raw[2, 600:].astype(float) - raw[2].max()
    assert_close([result.sum[2], result.moment[2]], [np.exp(s).sum(), (np.exp(s) * s).sum()])
    assert (result.max[3], result.sum[3], result.argmax[4]) == (-np.inf, 0, 700)


@pytest.mark.parametrize("all_terms", [False, True])
def test_gradient(kernel, all_terms):
    for i, chunk in enumerate(chunks()):
        terms = Coefficients(chunk.top, *(chunk.per_row() for _ in range(4 if all_terms else 2)))
        weight = floats(chunk.rng.uniform(0.1, 2, chunk.exp.shape[1])) if i % 2 else None
        expected = chunk.exp * terms.exp[:, None] + chunk.one_hot * terms.label[:, None]
        if all_terms:
            expected += chunk.exp * chunk.shifted * terms.moment[:, None]
            expected += terms.total[:, None] * (1 if weight is None else weight)
        actual = kernel.gradient(chunk.logits, chunk.labels, weight, terms)
        assert_close(actual, chunk.through_transform(expected))
        assert chunk.guards_stand()


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_divergence_and_its_gradient(kernel, share):
    for student, teacher in zip(chunks(), chunks(seed=1), strict=True):
        log_p, log_q = student.scores.log_softmax(1), teacher.scores.log_softmax(1)
        mixture = (share * log_q.exp() + (1 - share) * log_p.exp()).log()
        log_r = {0: log_q, 1: log_p}.get(share, mixture)
        of_q, of_p = ((x.exp() * (x - log_r)).sum(1) for x in (log_q, log_p))
        pair = student.distribution(), teacher.distribution(), Divergence(share)
        for actual, expected in zip(kernel.divergence(*pair), (of_q, of_p), strict=True):
            assert_close(actual, expected, floor=1)
        scale = student.per_row()
        (share * of_q + (1 - share) * of_p).backward(torch.tensor(scale).double())
        actual = kernel.divergence_gradient(*pair, floats(of_p), scale)
        assert_close(actual, student.leaf.grad, floor=1)
        assert student.guards_stand()


def densified(gradient):
    dense = np.zeros(gradient.shape)
    columns = np.repeat(np.arange(gradient.shape[1]), np.diff(gradient.starts))
    np.add.at(dense, (gradient.entries["row"], columns), gradient.entries["value"])
    return dense


@pytest.mark.parametrize("threshold", [1e-300, 2**-8, 2**-4, 0.9])
@pytest.mark.parametrize("entropy", [False, True])
def test_the_sample_is_the_entries_under_evenly_spaced_marks(kernel, threshold, entropy):
    for chunk in chunks():
        total = floats(chunk.exp.sum(1) * 1.25)  # other shards hold a fifth of the probability
        sampling = Sampling(threshold, total, chunk.rng.random(ROWS))
        p = chunk.exp / total[:, None]
        counts = sparse.expected_counts(kernel, chunk.logits, chunk.top, sampling)
        assert_close(counts, np.minimum(p / threshold, 1).sum(1))

        exact = (p >= threshold) | chunk.one_hot
        marks = np.floor(sampling.offsets[:, None] + (p * ~exact / threshold).cumsum(1))
        estimate = np.where(exact, p, np.diff(marks, prepend=0) * threshold) * total[:, None]
        moment = chunk.per_row() if entropy else None
        terms = Coefficients(chunk.top, chunk.per_row(), chunk.per_row(), moment=moment)
        factor = terms.exp[:, None] + (chunk.shifted * moment[:, None] if entropy else 0)
        expected = estimate * factor + chunk.one_hot * terms.label[:, None]
        gradient = sparse.sample(kernel, chunk.logits, chunk.labels, terms, sampling)
        assert_close(densified(gradient), chunk.through_transform(expected))
        assert len(gradient.entries) == (estimate > 0).sum()
        assert chunk.guards_stand()


def test_every_entry_averages_to_its_gradient_over_the_offsets(kernel):
    draws, threshold = 4096, 2**-5
    chunk = Chunk(600, TRANSFORMS[2], scale=5.0)
    total, ones = floats(chunk.exp.sum(1)), np.ones(draws, np.float32)
    logits = Logits(np.tile(chunk.logits.raw[4], (draws, 1)), chunk.logits.bias, TRANSFORMS[2])
    terms = Coefficients(ones * chunk.top[4], ones / total[4], -ones)
    sampling = Sampling(threshold, ones * total[4], np.arange(draws) / draws)
    gradient = sparse.sample(kernel, logits, np.full(draws, chunk.labels[4]), terms, sampling)
    expected = chunk.through_transform(chunk.exp / total[:, None] - chunk.one_hot)[4]
    # On an even grid of offsets, an entry's count is off by less than one draw.
    assert np.abs(gradient.column_sums() / draws - expected).max() < threshold / draws


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("hidden", "width"), [(1, 1), (1, 9), (7, 1), (19, 131), (261, 390)])
def test_sparse_products(kernel, order, hidden, width):
    chunk = Chunk(width, Transform())
    terms = Coefficients(chunk.top, chunk.per_row(), chunk.per_row())
    sampling = Sampling(2**-7, floats(chunk.exp.sum(1)), chunk.rng.random(ROWS))
    gradient = sparse.sample(kernel, chunk.logits, chunk.labels, terms, sampling)
    dense, x = densified(gradient), floats(chunk.rng.normal(size=(ROWS, hidden)))
    padded = np.array(chunk.rng.normal(size=(hidden, width + 5)), np.float32, order=order)
    assert_close(gradient.input_gradient(padded[:, :width]), dense @ padded[:, :width].T)
    assert_close(gradient.column_sums(), dense.sum(0))
    expected = padded + np.pad(x.T @ dense, ((0, 0), (0, 5)))
    gradient.add_weight_gradient(padded[:, :width], x)
    assert_close(padded, expected)


def large_case(**options):
    """Large enough that every pass and every matmul is shared among threads."""
    return random_head((400,), 150, 6001, bias_scale=1.0, scale=3.0, backend="cpu", **options)


def step(case):
    tensors = case.tensors(None)
    loss = tp.linear_cross_entropy(
        *tensors[:2], tensor(case.labels), tensors[2], **case.keywords(None)
    )
    loss.backward()
    return [numbers(loss), *(numbers(x.grad) for x in tensors)]


@pytest.fixture
def asked(monkeypatch):
    """For each pass, the most threads that it was given."""
    most, run = {}, RowKernel.run

    def recording(self, which, task, parts, threads):
        most[which] = max(most.get(which, 0), threads)
        run(self, which, task, parts, threads)

    monkeypatch.setattr(RowKernel, "run", recording)
    return most


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("sparse_grad", [None, 2**-8])
def test_results_do_not_depend_on_the_thread_count(monkeypatch, asked, sparse_grad, transpose_y):
    case, results = large_case(transpose_y=transpose_y, sparse_grad=sparse_grad), []
    for threads in (1, 2, 5):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        paddle.seed(3)
        results.append(step(case))
    passes = [Pass.SAMPLE, Pass.INPUT_PRODUCT, Pass.WEIGHT_PRODUCT]
    assert all(asked[which] > 1 for which in (passes if sparse_grad else [Pass.GRADIENT]))
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            assert_close(actual, expected, 0 if sparse_grad else 5e-6)


@pytest.mark.parametrize("sparse_grad", [None, 2**-8])
@pytest.mark.parametrize(("setting", "allowed"), [("1", 1), ("3", 3), ("2,8", 2), ("", 1)])
def test_no_more_threads_are_used_than_omp_num_threads(
    monkeypatch, asked, sparse_grad, setting, allowed
):
    alive, blas_threads, matmul = [], set(), blas.matmul

    def recording(*arrays, **options):
        alive.append(threading.active_count())
        if len(alive) == 1:
            pools = (pool for pool in threadpool_info() if pool["user_api"] == "blas")
            blas_threads.update(pool["num_threads"] for pool in pools)
        return matmul(*arrays, **options)

    blas.load_sgemm()
    monkeypatch.setattr(blas, "matmul", recording)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    others = threading.active_count() - 1
    with threadpool_limits(allowed, "blas"):  # as in a process that started with this setting
        step(large_case(sparse_grad=sparse_grad))
    assert max(asked.values()) == allowed
    assert min(allowed, 2) <= max(alive) - others <= allowed
    assert blas_threads == {1}
