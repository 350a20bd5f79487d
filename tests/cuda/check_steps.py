"""Whole steps, as the benchmark runs them: small in the interpreter, and full size on a GPU."""

import weakref

import gpu_contenders
import numpy as np
import pytest
import torch
from heads import TOLERANCE, assert_close, cross_entropy, random_head, run

from paddle_tp.head.objectives import CrossEntropy
from paddle_tp.kernels.cuda import launch
from paddle_tp.kernels.cuda.backend import CudaBackend


def inputs(device, on_gpu):
    return gpu_contenders.inputs(*((6, 16, 300) if device.place == "cpu" else on_gpu), device.place)


def assert_exact(result, hidden, weight, labels):
    """Within bfloat16's rounding of the logits, of their gradient and of dX."""
    expected = gpu_contenders.exact(hidden, weight, labels)
    assert all(error < 2**-7 for error in gpu_contenders.errors(result, expected))


def test_the_benchmarks_reference_is_torchs_float64_cross_entropy(device):
    hidden, weight, labels = gpu_contenders.inputs(1500, 8, 50, device.place)
    leaves = [x.double().requires_grad_() for x in (hidden, weight)]
    loss = torch.nn.functional.cross_entropy(leaves[0] @ leaves[1].T, labels)
    expected = loss, *torch.autograd.grad(loss, leaves)
    torch.testing.assert_close(gpu_contenders.exact(hidden, weight, labels), expected)


@pytest.mark.parametrize("name", ["paddle_tp", "torch, unfused"])
def test_contenders_make_the_same_step(device, name):
    head = inputs(device, (2048, 896, 151936))
    assert_exact(gpu_contenders.CONTENDERS[name](device)(*head), *head)


def test_one_chunk_of_more_than_2_to_the_31_logits_on_a_gpu(device):
    head = inputs(device, (8448, 64, 256000))
    assert_exact(gpu_contenders.ours(device, 8448)(*head), *head)


def test_tokens_that_do_not_count_get_a_gradient_of_zero(device):
    hidden, weight, labels = gpu_contenders.inputs(6, 16, 300, device.place)
    labels[::2] = -100
    loss, of_hidden, of_weight = gpu_contenders.ours(device)(hidden, weight, labels)
    assert not of_hidden[::2].any()
    assert_exact((loss, of_hidden[1::2], of_weight), hidden[1::2], weight, labels[1::2])


def test_a_step_has_one_row_kernel_a_chunk_one_pass_over_dw_and_no_large_fill(device, monkeypatch):
    enqueue, zeros, kernels, filled = launch.enqueue, device.zeros, [], []

    def spy(stream, kernel, programs, warps, arguments):
        over_dw = any(getattr(x, "owner", np.empty(0)).shape == (300, 16) for x in arguments)
        kernels.append("over dW" if over_dw else kernel.fn.__name__)
        enqueue(stream, kernel, programs, warps, arguments)

    monkeypatch.setattr(launch, "enqueue", spy)
    monkeypatch.setattr(device, "zeros", lambda *a: filled.append(a[0]) or zeros(*a))
    gpu_contenders.ours(device, 3)(*gpu_contenders.inputs(6, 16, 300, device.place))
    assert [name for name in kernels if name != "copy"] == [
        *["statistics_and_gradient"] * 2,
        "over dW",
    ]
    assert filled == [(3, 6)]  # the per-token results


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_dw_is_scaled_and_cast_or_scaled_and_added(device, dtype):
    head, upstream = random_head(dtype, padding=3), np.linspace(1, 2, 5)
    backend = head.backend(device)
    unscaled, scale = cross_entropy(device, head, upstream)[1][0], backend.upload(np.array([0.3]))

    def gradient():
        source = head.source(backend)
        objective = CrossEntropy(backend, head.shard, backend.upload(head.labels))
        run(backend, source, objective, upstream[None])
        return source.gradients[1]

    expected = torch.tensor(unscaled) * scale.cpu()
    assert torch.equal(gradient().scaled(scale, dtype).cpu(), expected.to(getattr(torch, dtype)))
    total = backend.upload(np.full(unscaled.shape, 0.25))
    gradient().add_to(total, scale)
    assert_close(total, expected + 0.25, 0)


@pytest.mark.parametrize(("exchanging", "expected"), [(False, [1] * 4), (True, [1, 2, 2, 2])])
def test_two_chunks_of_logits_are_alive_at_most_and_fit_the_budget(
    device, monkeypatch, exchanging, expected
):
    matmul, made, alive = device.matmul, [], []

    def counting(a, b, transpose_b):
        product = matmul(a, b, transpose_b)
        if product.shape[1] == 300:
            made.append(weakref.ref(product))
            alive.append(sum(reference() is not None for reference in made))
        return product

    monkeypatch.setattr(device, "matmul", counting)
    cross_entropy(device, random_head("bfloat16", 8, 16, 300, exchanging=exchanging), np.ones(8), 2)
    assert alive == expected
    for vocab in (128256, 151936, 256000):
        tokens = CudaBackend(device, "bfloat16").chunk_tokens(vocab)
        assert tokens >= 2048 and 2 * tokens * vocab * 2 <= 2.25 * 2**30


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_step_keeps_to_the_current_stream_and_waits_only_for_the_labels(device, dtype):
    if device.place == "cpu":
        pytest.skip("streams exist on a GPU only: pass --gpu")
    hidden, weight, labels = gpu_contenders.inputs(4096, 1024, 32000, device.place)
    head = hidden.to(dtype), weight.to(dtype), labels
    step, on_host = gpu_contenders.ours(device, 1024), labels.cpu()  # the one wait that it has
    step(head[0] * 2, *head[1:])  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # a kernel on any other stream now runs before its inputs exist
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = step(*head[:2], on_host)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_exact(result, *head)
