"""Whole steps, as the benchmark runs them: small in the interpreter, and full size on a GPU."""

import weakref

import gpu_contenders
import pytest
import torch
from torch_device import mean_cross_entropy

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
    assert_exact(mean_cross_entropy(device, *head, chunk_size=8448), *head)


def test_two_chunks_of_logits_are_alive_at_most_and_fit_the_budget(device, monkeypatch):
    matmul, made, alive = device.matmul, [], []

    def counting(a, b, transpose_b):
        product = matmul(a, b, transpose_b)
        if product.shape[1] == 300:
            made.append(weakref.ref(product))
            alive.append(sum(reference() is not None for reference in made))
        return product

    monkeypatch.setattr(device, "matmul", counting)
    mean_cross_entropy(device, *gpu_contenders.inputs(8, 16, 300, device.place), chunk_size=2)
    assert alive == [1, 2, 2, 2]
    for vocab in (128256, 151936, 256000):
        tokens = CudaBackend(device, "bfloat16").chunk_tokens(vocab)
        assert tokens >= 2048 and 2 * tokens * vocab * 2 <= 2.25 * 2**30


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_step_keeps_to_the_current_stream_and_never_waits_for_it(device, dtype):
    if device.place == "cpu":
        pytest.skip("streams exist on a GPU only: pass --gpu")
    hidden, weight, labels = gpu_contenders.inputs(4096, 1024, 32000, device.place)
    head = hidden.to(dtype), weight.to(dtype), labels
    mean_cross_entropy(device, head[0] * 2, *head[1:], chunk_size=1024)  # compiles
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # a kernel on any other stream now runs before its inputs exist
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = mean_cross_entropy(device, *head, chunk_size=1024)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_exact(result, *head)
