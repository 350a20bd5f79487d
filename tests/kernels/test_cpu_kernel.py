"""Each pass of the C kernel against float64, at each instruction set, and its use of threads."""

import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest
import threadpoolctl
import torch

import paddle_tp as tp
from paddle_tp.kernels.cpu import library, sparse
from paddle_tp.kernels.cpu.library import Kernel, Pass
from paddle_tp.kernels.cpu.softmax import TilePasses
from paddle_tp.kernels.interface import (
    Coefficients,
    Distribution,
    Divergence,
    Extras,
    Logits,
    Sampling,
    Transform,
)
from support import properties, reference, tiles
from support.cases import (
    NAMES,
    assert_close,
    check_distillation,
    numbers,
    random_case,
    random_head,
    run,
    tensor,
)

ROWS = 6
WIDTHS = (1, 3, 33, 191, 192, 193, 1100)  # around a word of bits and a block
TRANSFORMS = (Transform(), Transform(temperature=0.7), Transform(8.0, 2.0))
GUARD = 12345.0


@pytest.fixture(scope="module", params=[0, 1, 2], ids=["baseline", "avx2", "avx512"])
def kernel(request):
    if Kernel().level < request.param:
        pytest.skip("this CPU lacks that instruction set; the sanitizer's test emulates it")
    return TilePasses(level=request.param)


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


@pytest.fixture
def any_density(monkeypatch):
    monkeypatch.setattr(sparse, "DENSEST", 1)


@pytest.mark.parametrize("threshold", [1e-300, 2**-8, 2**-4, 0.9])
@pytest.mark.parametrize("entropy", [False, True])
def test_the_sample_is_the_entries_under_evenly_spaced_marks(
    kernel, any_density, threshold, entropy
):
    for chunk in chunks():
        total = floats(chunk.exp.sum(1) * 1.25)  # other shards hold a fifth of the probability
        sampling = Sampling(threshold, total, chunk.rng.random(ROWS))
        p = chunk.exp / total[:, None]
        exact = (p >= threshold) | chunk.one_hot
        marks = np.floor(sampling.offsets[:, None] + (p * ~exact / threshold).cumsum(1))
        estimate = np.where(exact, p, np.diff(marks, prepend=0) * threshold) * total[:, None]
        moment = chunk.per_row() if entropy else None
        terms = Coefficients(chunk.top, chunk.per_row(), chunk.per_row(), moment=moment)
        factor = terms.exp[:, None] + (chunk.shifted * moment[:, None] if entropy else 0)
        expected = estimate * factor + chunk.one_hot * terms.label[:, None]
        gradient = sparse.sample_if_cheaper(kernel, chunk.logits, chunk.labels, terms, sampling)
        assert_close(tiles.densified(gradient, p.shape), chunk.through_transform(expected))
        assert len(gradient.entries) == (estimate > 0).sum()
        assert chunk.guards_stand()


def test_every_entry_averages_to_its_gradient_over_the_offsets(kernel, any_density):
    draws, threshold = 4096, 2**-5
    chunk = Chunk(600, TRANSFORMS[2], scale=5.0)
    total, ones = floats(chunk.exp.sum(1)), np.ones(draws, np.float32)
    logits = Logits(np.tile(chunk.logits.raw[4], (draws, 1)), chunk.logits.bias, TRANSFORMS[2])
    terms = Coefficients(ones * chunk.top[4], ones / total[4], -ones)
    sampling = Sampling(threshold, ones * total[4], np.arange(draws) / draws)
    gradient = sparse.sample_if_cheaper(
        kernel, logits, np.full(draws, chunk.labels[4]), terms, sampling
    )
    expected = chunk.through_transform(chunk.exp / total[:, None] - chunk.one_hot)[4]
    # On an even grid of offsets, an entry's count is off by less than one draw.
    assert (
        np.abs(tiles.densified(gradient, (draws, 600)).mean(0) - expected).max() < threshold / draws
    )


@pytest.mark.parametrize("shape", tiles.SHAPES, ids=str)
def test_whole_steps_at_the_edges_of_every_tile(kernel, any_density, shape):
    tiles.check_variants(kernel, *shape)


@pytest.fixture
def pairing(kernel):
    if kernel.level == 2 and not kernel.pairs:
        pytest.skip("this CPU lacks AVX512-BF16; the other levels and the sanitizer emulate it")
    kernel = TilePasses(level=kernel.level)
    kernel.pairs = True
    return kernel


@pytest.mark.parametrize("shape", tiles.SHAPES, ids=str)
def test_bfloat16_steps_round_only_the_operands_of_their_products(pairing, any_density, shape):
    tiles.check_bfloat16_variants(pairing, *shape)


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_float32_weight_is_rounded_as_pytorch_rounds_it(pairing, tokens, transpose_y):
    """Around ties, up to infinity, and with NaNs whose bits would carry into the sign."""
    upper = np.array([0x3F80, 0x3F81, 0xBFFF, 0x7F7F, 0x7F80, 0x7FFF, 0xFFFF], np.uint32) << 16
    values = (upper[:, None] | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32)
    weight, out = np.zeros((values.size, 2), np.float32), np.empty((tokens, values.size), "f")
    weight[:, 1] = values.ravel()
    stored = weight if transpose_y else weight.T.copy()
    projection = tiles.CpuProjection(pairing, stored, transpose_y, values.size)
    projection.logits(np.ones((tokens, 2), np.float32).view(tiles.Widened)).make_in(out)
    np.testing.assert_array_equal(out[-1], torch.tensor(weight[:, 1]).bfloat16().float())


@pytest.fixture
def emulated_pairs(monkeypatch):
    """The back end multiplies bfloat16 as it is, on any processor."""
    stock = Kernel.__init__

    def with_pairs(self):
        stock(self)
        if not self.pairs:
            stock(self, level=min(self.level, 1))
            self.pairs = True

    monkeypatch.setattr(Kernel, "__init__", with_pairs)


@pytest.mark.on(1, 2)
@pytest.mark.parametrize(
    "objective",
    ["cross_entropy", "log_probs", "selected", "distillation", "top_k_distillation", "top_k"],
)
def test_random_calls_with_bfloat16_products(emulated_pairs, monkeypatch, group, objective):
    monkeypatch.setattr(properties, "random_case", lambda *a: random_case(*a[:2], ["bfloat16"]))
    for seed in range(2):
        getattr(properties, f"check_random_{objective}")(seed, group, "cpu")


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("step", [-1, 0], ids=["reversed", "repeated"])
def test_bfloat16_products_read_a_view_with_any_row_stride(emulated_pairs, step, transpose_y):
    case = random_head(vocab=34, bias=None, dtype="bfloat16", transpose_y=transpose_y)
    hidden, stored, _ = case.tensors(None)
    view = stored[::-1] if step else paddle.as_strided(stored, stored.shape, [0, 1])
    assert view.strides[0] == step * stored.shape[1]
    rows = numbers(stored)[np.arange(len(stored))[::-1] * -step]
    case = case.but(weight=rows.T if transpose_y else rows)
    dense = case.dense()
    expected = reference.cross_entropy(case.scores(dense), case.labels)
    loss = tp.linear_cross_entropy(hidden, view.detach(), tensor(case.labels), **case.options)
    case.compare(loss, expected, [hidden, None, None], dense, None)


def test_only_bfloat16_hidden_states_round_their_weight(emulated_pairs):
    """A float32 teacher keeps its digits beside such a student, as on CUDA."""
    student, teacher = (random_head(seed=seed, bias=None, backend="cpu") for seed in (0, 1))
    check_distillation(student.but(dtype="bfloat16"), teacher)
    hidden, labels = tensor(student.hidden, "bfloat16"), tensor(student.labels)
    losses = [
        numbers(tp.linear_cross_entropy(hidden, tensor(student.weight, dtype), labels))
        for dtype in ("float32", "bfloat16")
    ]
    assert losses[0] == losses[1]


def test_a_large_bfloat16_gradient_is_its_float32_sum_scaled_and_rounded_once():
    """The sum spans several huge pages, which the cast gives back as it goes."""
    case, gradients = random_head((9,), 40, 50001, bias=None, dtype="bfloat16"), []
    for weight_dtype in ("bfloat16", "float32"):
        loss, (_, weight, _) = run(case.but(weight_dtype=weight_dtype), None)
        (loss * 3).backward()
        gradients.append(numbers(weight.grad))
    np.testing.assert_array_equal(gradients[0], torch.tensor(gradients[1]).bfloat16().float())


def test_bfloat16_gradients_are_closer_than_pytorchs(emulated_pairs):
    case = random_head((300,), 64, 2000, scale=4.0, bias=None, dtype="bfloat16", backend="cpu")
    exact, labels = case.dense()[:2], torch.tensor(case.labels)
    theirs = [x.detach().bfloat16().requires_grad_() for x in exact]
    for hidden, weight in (exact, theirs):
        logits = hidden @ weight
        torch.nn.functional.cross_entropy(logits.double(), labels).backward()
    loss, ours = run(case, None)
    loss.backward()
    for right, own, peer in zip(exact, ours, theirs, strict=False):
        error = np.linalg.norm(numbers(own.grad) - right.grad.numpy())
        assert error < (peer.grad - right.grad).norm()


@pytest.mark.parametrize("tokens", [1, 5])
def test_every_float16_is_widened_exactly(kernel, tokens):
    weight = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    out = np.empty((tokens, 2**16), np.float32)
    projection = tiles.CpuProjection(kernel, weight, False, 2**16)
    projection.logits(np.ones((tokens, 1), np.float32)).make_in(out)
    np.testing.assert_array_equal(out[-1], weight[0].astype(np.float32))


@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_few_tokens_logits_keep_their_digits_over_a_long_sum(kernel, tokens, transpose_y):
    """One float32 chain over these hidden units is off by 4e-7 or more."""
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=(rows, 8200)).astype(np.float32) for rows in (tokens, 403))
    stored, logits = weight if transpose_y else weight.T.copy(), np.empty((tokens, 403), np.float32)
    tiles.CpuProjection(kernel, stored, transpose_y, 403).logits(x).make_in(logits)
    expected = x.astype(float) @ weight.astype(float).T
    assert np.linalg.norm(logits - expected) < 2.5e-7 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads the sanitizer as Linux does")
def test_no_pass_leaves_its_arrays_under_address_sanitizer(tmp_path):
    compiler = sysconfig.get_config_var("CC").split()
    runtime = subprocess.check_output([*compiler, "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("the compiler has no libasan")
    built, source = tmp_path / "sanitized.so", Path(library.__file__).with_name("kernel.c")
    flags = "-Og -std=gnu11 -ffp-contract=off -fsanitize=address -DEMULATE_AVX512 -Wno-psabi"
    subprocess.run([*compiler, *flags.split(), "-shared", "-fPIC", source, "-o", built], check=True)
    environment = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "OMP_NUM_THREADS": "3"}
    result = subprocess.run(
        [sys.executable, "-m", "support.tiles", built],
        cwd=Path(tiles.__file__).parents[1],
        env=os.environ | environment | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == sorted(which.name for which in Pass)


def large_case(**options):
    return random_head((100,), 150, 6001, bias_scale=1.0, scale=3.0, backend="cpu", **options)


def step(case):
    tensors = case.tensors(None)
    loss = tp.linear_cross_entropy(
        *tensors[:2], tensor(case.labels), tensors[2], **case.keywords(None)
    )
    loss.backward()
    return [numbers(loss), *(numbers(x.grad) for x in tensors)]


@pytest.fixture
def asked(monkeypatch):
    """For each pass, the most threads that it was given. Any work is worth a thread."""
    most, run = {}, Kernel.run

    def recording(self, which, parts, fields):
        most[which] = max(most.get(which, 0), parts)
        run(self, which, parts, fields)

    monkeypatch.setattr(Kernel, "run", recording)
    monkeypatch.setattr(library, "_PRODUCTS_PER_THREAD", 1)
    return most


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transpose_y", [False, True])
@pytest.mark.parametrize("sparse_grad", [None, 2**-8])
def test_results_do_not_depend_on_the_thread_count(
    request, monkeypatch, asked, sparse_grad, transpose_y, dtype
):
    if dtype == "bfloat16":
        request.getfixturevalue("emulated_pairs")
    case, results = large_case(transpose_y=transpose_y, sparse_grad=sparse_grad, dtype=dtype), []
    for threads in (1, 2, 5):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        paddle.seed(3)
        results.append(step(case))
    passes = [Pass.SAMPLE, Pass.SPARSE_BACKWARD]
    assert all(asked[which] > 1 for which in (passes if sparse_grad else [Pass.BACKWARD]))
    for result in results[1:]:
        for name, actual, expected in zip(("loss", *NAMES), result, results[0], strict=True):
            rounding = {"float32": 5e-6, "bfloat16": 2**-7}[dtype]
            assert_close(actual, expected, rounding if name == "hidden" and not sparse_grad else 0)


@pytest.mark.parametrize("sparse_grad", [None, 2**-8])
@pytest.mark.parametrize(("setting", "allowed"), [("1", 1), ("3", 3), ("2,8", 2), ("", 1)])
def test_no_more_threads_are_used_than_omp_num_threads(
    monkeypatch, asked, sparse_grad, setting, allowed
):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    step(large_case(sparse_grad=sparse_grad))
    assert set(asked.values()) == {allowed}


def test_calls_from_two_python_threads_share_nothing(monkeypatch, asked):
    """The kernel calls no BLAS, so it has no reason to touch the size of that library's pool."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    cases = [large_case(seed=seed) for seed in range(2)]

    def loss(case):
        hidden, weight, bias = (x.detach() for x in case.tensors(None))
        labels, keywords = tensor(case.labels), case.keywords(None)
        return [
            float(tp.linear_cross_entropy(hidden, weight, labels, bias, **keywords)) for _ in "123"
        ]

    with threadpoolctl.threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before = threadpoolctl.threadpool_info()
        assert list(pool.map(loss, cases)) == list(map(loss, cases))
        assert threadpoolctl.threadpool_info() == before


POOL_PROGRAM = """
import os
from paddle_tp.kernels.cpu import library
from support import tiles

def threads_after_steps():
    tiles.check_step(tiles.TilePasses(), 9, 8, 600, True, "float32", [tiles.labelled] * 3,
                     [True] * 3, tiles.UNCAPPED)
    return set(os.listdir("/proc/self/task"))

library._PRODUCTS_PER_THREAD = 1
first = threads_after_steps()
assert len(first) == 3 and threads_after_steps() == first
if os.fork() == 0:
    os._exit(len(threads_after_steps()))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 3
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads as Linux does")
def test_all_passes_share_one_pool_and_a_forked_child_starts_its_own():
    subprocess.run(
        [sys.executable, "-c", POOL_PROGRAM],
        cwd=Path(tiles.__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"},
        check=True,
        timeout=60,
    )


def test_kept_exponentials_of_far_lower_blocks_give_no_denormal_gradient(kernel):
    """Each of the two factors is a normal number here, and their product is not."""
    bias = np.repeat(np.float32([0, -45, -np.inf]), library.BLOCK)
    bias[1::2] -= 45
    weight, x = np.zeros((len(bias), 1), np.float32), np.ones((8, 1), np.float32)
    projection = tiles.CpuProjection(kernel, weight, True, len(bias))
    logits, labels = Logits(projection.logits(x), bias, Transform()), np.full(8, -1)
    row = kernel.statistics(logits, labels, None, Extras(last_read=True))
    terms = Coefficients(row.max, np.ones(8), np.zeros(8))
    shapes = tiles.GradientShapes(None, None, bias.shape)
    accumulator = tiles.TileAccumulator(projection, shapes, lambda s: np.empty(s, np.float32))
    accumulator.add(np.arange(8), x, kernel.gradient(logits, labels, None, terms))
    expected = np.where(bias > -50, 8 * np.exp(bias.astype(float)), 0)
    np.testing.assert_allclose(accumulator.finish().bias, expected, rtol=1e-6)
