"""The CUDA back end behind the public functions, on the other back ends' cases.

Its kernels run in Triton's interpreter on Paddle's CPU tensors. Stand-ins replace the calls that
Paddle has on GPUs only, and enforce their rules. `tests/cuda` holds the tests that need no Paddle.
"""

import os
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from paddle_tp._pending import Pending
from paddle_tp.comm import transport
from paddle_tp.head.loop import ChunkLoop
from paddle_tp.kernels import select
from paddle_tp.kernels.cuda import availability
from support import cases, properties, reference
from support.cases import (
    check_cross_entropy,
    numbers,
    random_head,
    run,
)

pytest.importorskip("triton")
import triton

from paddle_tp.kernels.cuda import launch, paddle_backend
from support.gpu import (
    REAL_STREAM,
    PaddleWithGpu,
    fused_linear_param_grad_add,
    matmul,
    pretended_gpu,
)

pytestmark = pytest.mark.backends("cuda")
PaddleDevice = paddle_backend.PaddleDevice
STEP = 1 if os.environ.get("PADDLE_TP_TEST_ALL_SEEDS") else 5  # the interpreter is slow


@pytest.fixture
def gpu(monkeypatch):
    with pretended_gpu(monkeypatch):
        yield


@pytest.mark.parametrize("seed", range(0, 60, STEP))
def test_random_cross_entropy(seed, backend):
    properties.check_random_cross_entropy(seed, None, backend)


@pytest.mark.parametrize("seed", range(100, 140, STEP))
def test_random_log_probs(seed, backend):
    properties.check_random_log_probs(seed, None, backend)


@pytest.mark.parametrize("seed", range(200, 240, STEP))
def test_random_distillation(seed, backend):
    properties.check_random_distillation(seed, None, backend)


@pytest.mark.parametrize("seed", range(300, 325, STEP))
def test_random_stored_logits(seed, backend):
    properties.check_random_stored_logits(seed, None, backend)


@pytest.mark.parametrize("seed", range(400, 425, STEP))
def test_random_top_k(seed, backend):
    properties.check_random_top_k(seed, None, backend)


@pytest.mark.on(2, 3)
@pytest.mark.parametrize("seed", [1, 2])
def test_sharded_heads(seed, group, backend):
    properties.check_random_cross_entropy(seed, group, backend)
    properties.check_random_log_probs(100 + seed, group, backend)
    properties.check_random_distillation(200 + seed, group, backend)


def test_decoding_reads_only_the_true_columns(backend):
    case = random_head((9,), dtype="bfloat16", padding=7, backend=backend)
    greedy = case.scores(case.dense()).argmax(-1).numpy()
    assert (
        tp.linear_sample(*case.tensors(None), **case.keywords(None), top_p=1e-6).numpy() == greedy
    ).all()


def test_bfloat16_chunks_add_up_in_float32(backend):
    case = random_head((16,), labels=np.arange(16), dtype="bfloat16", weight_dtype="float32")
    gradients = []
    for chunk_size in (16, 1):
        loss, (_, weight, _) = run(case.but(backend=backend, chunk_size=chunk_size), None)
        loss.backward()
        gradients.append(numbers(weight.grad))
    cases.assert_close(*gradients, 1e-6)


@pytest.mark.parametrize("strided", [False, "transposed"])
@pytest.mark.parametrize("transpose_y", [False, True])
def test_a_packed_weight_or_its_transpose_is_not_copied(backend, monkeypatch, strided, transpose_y):
    case, read = random_head(backend=backend, strided=strided, transpose_y=transpose_y), []

    def spy(x, y, transpose_y):
        read.append(y.data_ptr())
        return matmul(x, y, transpose_y)

    monkeypatch.setattr(PaddleWithGpu, "matmul", staticmethod(spy))
    loss, tensors = run(case, None)
    assert read == [tensors[1].data_ptr()] * 2
    dense = case.dense()
    case.compare(
        loss, reference.cross_entropy(case.scores(dense), case.labels), tensors, dense, None
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_loop_moves_nothing_between_host_and_device(backend, monkeypatch, dtype):
    """Only the stand-ins, which play the GPU, may."""
    loop, crossings, loops = ChunkLoop.evaluate_with_gradients, [], []

    def watched(name, function):
        def wrapper(*args, **kwargs):
            if sys._getframe(1).f_globals["__name__"].startswith("paddle_tp"):
                crossings.append(name)
            return function(*args, **kwargs)

        return wrapper

    def watched_loop(*args):
        loops.append(args)
        with monkeypatch.context() as patch:
            for name in ["numpy", "item", "tolist", "cpu", "__bool__", "__float__", "__int__"]:
                patch.setattr(paddle.Tensor, name, watched(name, getattr(paddle.Tensor, name)))
            patch.setattr(paddle, "to_tensor", watched("to_tensor", paddle.to_tensor))
            return loop(*args)

    monkeypatch.setattr(ChunkLoop, "evaluate_with_gradients", watched_loop)
    options = {"class_weight": np.linspace(1, 2, 33), "label_smoothing": 0.1, "z_loss": 0.01}
    check_cross_entropy(random_head(dtype=dtype, backend=backend, chunk_size=16, **options))
    assert len(loops) == 1 and not crossings


@pytest.mark.on(2)
def test_an_exchange_is_in_flight_during_the_previous_chunks_matmuls(backend, group, monkeypatch):
    start_stack, accumulate, log = transport.start_stack, PaddleDevice.accumulate, []

    def start(x, group):
        log.append("start")
        pending = start_stack(x, group)
        return Pending(lambda: log.append("wait") or pending.wait())

    monkeypatch.setattr(transport, "start_stack", start)
    monkeypatch.setattr(PaddleDevice, "accumulate", lambda *a: log.append("dW") or accumulate(*a))
    case = random_head((9,), labels=np.arange(9), backend=backend, chunk_size=3)
    check_cross_entropy(case, group)
    assert log[-9:] == ["start", "wait", *["start", "dW", "wait"] * 2, "dW"]


def test_each_launch_takes_paddles_current_device_and_stream(backend, monkeypatch):
    enqueue, seen, current = launch.enqueue, [], SimpleNamespace(cuda_stream=111)
    streams = SimpleNamespace(
        current_stream=lambda: SimpleNamespace(stream_base=current),
        cuda=SimpleNamespace(get_device_capability=lambda index: (8, index)),
    )
    monkeypatch.setattr(PaddleDevice, "stream", REAL_STREAM)
    monkeypatch.setattr(paddle_backend.paddle, "device", streams)
    monkeypatch.setattr(paddle_backend.paddle, "get_device", lambda: "gpu:3")
    monkeypatch.setattr(paddle_backend.PaddleCudaBackend, "from_tensor", lambda self, x: x)
    monkeypatch.setattr(launch, "enqueue", lambda *a: seen.append(a[0]) or enqueue(*a))
    loss = run(random_head(backend=backend, reduction="none"), None)[0]
    assert set(seen) == {(3, 111, (8, 3))}
    seen.clear()
    current.cuda_stream = 222
    loss.sum().backward()
    assert set(seen) == {(3, 222, (8, 3))}


def test_a_tensor_on_another_device_is_refused(backend, monkeypatch):
    monkeypatch.setattr(paddle_backend.paddle, "get_device", lambda: "gpu:1")
    with pytest.raises(ValueError, match=r"current device, gpu:1, but a tensor is on Place\(cpu"):
        check_cross_entropy(random_head(backend=backend))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_gpu_picks_it_after_one_trial_that_draws_no_random_number(gpu, monkeypatch, dtype):
    before = paddle.rand([2]).tolist()
    paddle.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert select.select_backend(None, dtype, "gpu").name == "cuda"
        monkeypatch.setattr(launch, "enqueue", None)
        assert select.select_backend(None, dtype, "gpu").name == "cuda"
        assert select.select_backend(None, "float64", "gpu").name == "portable"
    assert paddle.rand([2]).tolist() == before


def overwriting(x, dout, dweight, *rest):
    return fused_linear_param_grad_add(x, dout, None if dweight is None else dweight.zero_(), *rest)


def copying(x, dout, dweight, *rest):
    return fused_linear_param_grad_add(x, dout, None if dweight is None else dweight.clone(), *rest)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (paddle._C_ops, "fused_linear_param_grad_add", overwriting, "weight gradient .* differs"),
        (paddle._C_ops, "fused_linear_param_grad_add", copying, "does not add in place"),
        (launch, "enqueue", lambda *_: None, "maximum differs .* by nan"),
        (sys.modules, paddle_backend.__name__, None, r"could not start \(ModuleNotFoundError"),
        (paddle.device.cuda, "get_device_capability", lambda: (7, 5), "capability 8.0 or more"),
        (triton, "__version__", "3.3.1", "Triton 3.6 or later, and found 3.3.1"),
    ],
    ids=["wrong sum", "not in place", "no launch", "no Triton", "old GPU", "old Triton"],
)
def test_a_failed_trial_falls_back_with_a_warning_unless_it_was_named(
    gpu, monkeypatch, owner, name, fault, reason
):
    (monkeypatch.setitem if owner is sys.modules else monkeypatch.setattr)(owner, name, fault)
    with pytest.warns(RuntimeWarning, match=f"slower portable back end.*{reason}"):
        check_cross_entropy(random_head())
    with pytest.raises(ValueError, match=f"backend='cuda' cannot run: .*{reason}"):
        check_cross_entropy(random_head(backend="cuda"))


def test_without_a_gpu_it_is_neither_tried_nor_warned_of(monkeypatch):
    monkeypatch.setattr(availability, "failure", None)
    assert "needs tensors on an NVIDIA GPU" in select.obstacle("cuda", "float32", "cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert select.select_backend(None, "float32", "cpu").name == "cpu"
