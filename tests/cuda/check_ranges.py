"""The limits of float16, and of 32-bit offsets."""

import numpy as np
import pytest
import torch
from heads import TOLERANCE, assert_close, cross_entropy, random_head

from paddle_tp.kernels.cuda import launch, matrix_kernels
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.cuda.projection import Product
from paddle_tp.kernels.interface import Coefficients, Extras, Logits, Transform

HALF = TOLERANCE["float16"]


def test_float16_keeps_the_tail_of_a_large_vocabulary(device):
    tokens = 2 if device.place == "cpu" else 1024
    head = random_head("float16", tokens, 4, 128256)
    head.bias, head.labels = None, np.arange(tokens)
    hidden, weight = cross_entropy(device, head, np.full(tokens, 1 / 1024), 512)
    assert_close(*hidden, HALF)
    # Most columns are nobody's label, so all that they get is the tail that could underflow.
    assert_close(*(x[:, tokens:] for x in weight), HALF)


@pytest.mark.parametrize("upstream", [1e-15, 1e9])
@pytest.mark.parametrize("balance", [2.0**-14, 2.0**16])
def test_float16_neither_underflows_nor_overflows(device, upstream, balance):
    """Hidden or the weight comes near float16's largest number, and the logits stay the same."""
    head = random_head("float16", vocab=301)
    head.hidden, head.weight = head.hidden / balance, head.weight * balance
    for actual, expected in cross_entropy(device, head, np.linspace(1, 2, 5) * upstream):
        assert_close(actual, expected, HALF)


def test_float16_gives_each_row_its_own_range_and_adds_chunks_of_any_size(device):
    upstream = np.array([1e-12, 1e6, 1e-3, 0.0, 0.0, 0.0, 1e-20, 0.0, 1e-9])
    hidden, *others = cross_entropy(device, random_head("float16", 9), upstream)
    for pair in [*zip(*hidden, strict=True), *others]:
        assert_close(*pair, HALF)


def test_offsets_pass_32_bits(device):
    """Three rows of one array of 2**31 entries. On a CPU the rest is never touched."""
    backend, stride, width = CudaBackend(device, "bfloat16"), 2**30 + 16, 48
    storage = torch.empty(2 * stride + width, dtype=torch.bfloat16, device=device.place)
    far, rows = storage.as_strided((3, width), (stride, 1)), backend.upload(np.arange(3))
    raw = torch.tensor(np.random.default_rng(0).integers(-99, 100, (3, width)) / 32)
    backend.put(far, rows, backend.upload(raw.numpy()))
    assert_close(far.double(), raw, 0)
    assert_close(backend.take(far, rows).double(), raw, 0)

    sums, peaks, pointer = backend.zeros((width,)), backend.zeros((3,)), device.pointer
    arguments = pointer(sums), pointer(far), stride, None, 3, width
    launch.launch(device, matrix_kernels.add_column_sums, 1, launch.NARROW, *arguments)
    arguments = pointer(far), stride, 3, width, pointer(peaks)
    launch.launch(device, matrix_kernels.row_peaks, 1, launch.NARROW, *arguments)
    assert_close(sums, raw.sum(0), 0)
    assert_close(peaks, raw.abs().amax(1), 0)

    projection = backend.projection(backend.zeros((2, width)), False, width)
    logits = Logits(Product(far, projection, "bfloat16"), None, Transform())
    row = backend.statistics(logits, rows, None, Extras())
    assert_close(row.max + row.sum.log(), raw.logsumexp(1), TOLERANCE["float32"])
    backend.gradient(logits, rows, None, Coefficients(row.max, 1 / row.sum, row.sum * 0))
    assert_close(far.double(), raw.softmax(1), TOLERANCE["bfloat16"])
