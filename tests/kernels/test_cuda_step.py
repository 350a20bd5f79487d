"""A whole step on the CUDA back end, through the public functions: its cost and its result."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import paddle_tp as tp
from paddle_tp._paddle.modes import dtype_name
from paddle_tp._pending import Pending
from paddle_tp.comm import transport
from support import reference
from support.cases import TOLERANCE, assert_close, check_cross_entropy, numbers, random_head, run

pytest.importorskip("triton")
from paddle_tp.kernels.cuda.paddle_backend import PaddleDevice

pytestmark = pytest.mark.backends("cuda")
ROOT = Path(__file__).parents[2]


@pytest.fixture
def count_cuda():
    return runpy.run_path(str(ROOT / "scripts/count_cuda.py"))


def test_a_step_moves_at_most_8_5_gb_outside_its_matmuls_and_blocks_once(count_cuda):
    tokens, size, vocab = count_cuda["SHAPES"][0]
    count = count_cuda["count_step"](tokens, size, vocab)
    unavoidable = (tokens * vocab * (2 + 2) + size * vocab * (4 + 2)) / 1e9
    assert unavoidable < count.gigabytes <= 8.5
    assert (count.matmuls, count.blocking_copies) == (6, 1)


def test_the_docs_show_todays_bytes(count_cuda):
    count = count_cuda["count_step"](*count_cuda["SHAPES"][0], main_grad=True)
    assert f"| {count.gigabytes:.2f} |" in (ROOT / "docs/cuda.md").read_text()


@pytest.mark.on(2)
def test_a_sharded_step_blocks_once_when_unchecked(count_cuda, group):
    case = random_head(dtype="bfloat16", backend="cuda")
    tensors, keywords = case.tensors(group), case.keywords(group)
    hidden, weight, bias = tensors
    labels = paddle.to_tensor(case.labels)
    with count_cuda["counting"]() as count, tp.unchecked():
        tp.linear_cross_entropy(hidden, weight, labels, bias, **keywords).backward()
    assert count.blocking_copies == 1


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("dtype", "reduction", "sequence_parallel"),
    [("bfloat16", "mean", False), ("bfloat16", "none", True), ("float16", "mean", True)],
)
def test_the_sum_of_dx_is_in_flight_during_the_last_dw_matmul(
    backend, group, monkeypatch, dtype, reduction, sequence_parallel
):
    name = "start_reduce_scatter" if sequence_parallel else "start_all_reduce"
    start_sum, accumulate, log = getattr(transport, name), PaddleDevice.accumulate, []

    def start(x, *args, **kwargs):
        log.append(dtype_name(x))
        pending = start_sum(x, *args, **kwargs)
        return Pending(lambda: log.append("wait") or pending.wait())

    monkeypatch.setattr(transport, name, start)
    monkeypatch.setattr(PaddleDevice, "accumulate", lambda *a: log.append("dW") or accumulate(*a))
    options = {"reduction": reduction, "sequence_parallel": sequence_parallel, "chunk_size": 4}
    case = random_head((8,), labels=np.arange(8), dtype=dtype, backend=backend, **options)
    check_cross_entropy(case, group)
    assert log == ["dW", "bfloat16" if dtype == "bfloat16" else "float32", "dW", "wait"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_scaled_gradients_add_up_in_main_grad_unrounded(backend, dtype):
    case = random_head((6,), bias=None, dtype=dtype, backend=backend, chunk_size=4)
    loss, (_, wide, _) = run(case.but(weight_dtype="float32"), None)
    loss.backward()
    hidden, weight, bias = case.tensors(None)
    weight = paddle.nn.Parameter(wide.detach().astype(dtype))
    weight.main_grad, labels = None, paddle.to_tensor(case.labels)
    for scale in (0.3, 1.2):
        loss = tp.linear_cross_entropy(hidden, weight, labels, bias, **case.keywords(None))
        (loss * scale).backward()
    assert weight.grad is None
    assert_close(weight.main_grad, 1.5 * numbers(wide.grad), 1e-6)


@pytest.mark.parametrize("transpose_y", [False, True])
def test_float32_logits_give_a_float32_samplers_log_probs(backend, transpose_y):
    case = random_head((7,), labels=np.arange(7), dtype="bfloat16", transpose_y=transpose_y)
    hidden, weight, bias = case.tensors(None)
    expected = reference.log_probs(reference.scores(*case.dense()), case.labels)[0]

    def error(**options):
        keywords = case.keywords(None) | options | {"backend": backend}
        result = tp.linear_log_probs(
            hidden, weight, paddle.to_tensor(case.labels), bias, **keywords
        )
        return (torch.tensor(numbers(result.log_probs)) - expected).abs().max()

    assert error(float32_logits=True) < TOLERANCE["float32"] < error() / 10
