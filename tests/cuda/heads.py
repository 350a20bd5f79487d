"""Heads whose logits no matmul can round differently, and their runs through the chunk loop."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from paddle_tp.head.loop import ChunkLoop, LinearSource, Shard, no_exchange
from paddle_tp.head.objectives import ClassWeight, CrossEntropy
from paddle_tp.kernels.cuda.backend import CudaBackend
from paddle_tp.kernels.interface import Transform
from support import reference

# Of the largest expected entry, as in tests/support/cases.py.
TOLERANCE = {"float32": 2e-5, "float16": 2**-10, "bfloat16": 2**-7}


@dataclass
class Head:
    hidden: np.ndarray
    weight: np.ndarray  # [H, V]
    bias: np.ndarray | None
    labels: np.ndarray
    dtype: str
    weight_dtype: str | None = None
    padding: int = 0  # entries of NaN
    transpose_y: bool = False
    transform: Transform = Transform()  # noqa: RUF009 - frozen
    exchanging: bool = False  # as a shard does, between two row passes
    float32_logits: bool = False

    @property
    def shard(self):
        width = self.weight.shape[1]
        return Shard(0, width, width, partial(no_exchange) if self.exchanging else no_exchange)

    def backend(self, device):
        backend = CudaBackend(device, self.dtype)
        return backend.with_float32_logits() if self.float32_logits else backend

    def source(self, backend):
        def place(array, dtype):
            return backend.upload(array).to(getattr(torch, dtype))

        weight = padded(self.weight, self.padding, np.nan)
        inputs = (
            place(self.hidden, self.dtype),
            place(weight.T if self.transpose_y else weight, self.weight_dtype or self.dtype),
            None if self.bias is None else backend.upload(padded(self.bias, self.padding, np.nan)),
        )
        layout = self.transpose_y, self.shard.width
        return LinearSource(backend, inputs, [True] * 3, *layout, self.transform, len(self.hidden))

    def dense(self):
        """Float64 leaves, and the scores of the logits as the head's dtype stores them."""
        leaves = [reference.leaf(x) for x in (self.hidden, self.weight, self.bias)]
        raw = leaves[0] @ leaves[1]
        stored = torch.float32 if self.float32_logits else getattr(torch, self.dtype)
        z = raw + (raw.to(stored).double() - raw).detach()
        z = z if self.bias is None else z + leaves[2]
        cap = self.transform.softcap
        z = z if cap is None else torch.where(z == -np.inf, z, cap * torch.tanh(z / cap))
        return leaves, z / self.transform.temperature

    def gradients(self, source, leaves):
        """(actual, expected) for hidden, the weight as [H, V], and the bias if there is one."""
        actual = [x.cpu().numpy() for x in finished(source)]
        expected = [reference.gradient(x) for x in leaves if x is not None]
        actual[1] = actual[1].T if self.transpose_y else actual[1]
        expected[1:] = [padded(x, self.padding, 0) for x in expected[1:]]
        return list(zip(actual, expected, strict=True))


def finished(source):
    """The gradients that were wanted, in float32."""
    *matrices, bias = source.gradients
    return [x.scaled(None, "float32") for x in matrices] + ([] if bias is None else [bias])


def padded(array, size, fill):
    return np.concatenate([array, np.full((*array.shape[:-1], size), fill)], -1)


def random_head(dtype, tokens=5, hidden=24, vocab=33, seed=0, **options):
    """Values are on a grid that every dtype holds, and their float32 sums are exact."""
    rng = np.random.default_rng(seed)
    return Head(
        rng.integers(-31, 32, (tokens, hidden)) / 16,
        rng.integers(-63, 64, (hidden, vocab)) / 128,
        rng.integers(-999, 1000, vocab) / 256,
        rng.integers(0, vocab, tokens),
        dtype,
        **options,
    )


def assert_close(actual, expected, tolerance, floor=0.0):
    actual, expected = (torch.as_tensor(x).detach().cpu().numpy() for x in (actual, expected))
    assert actual.shape == expected.shape and np.isfinite(expected).all()
    size = max(np.abs(expected).max(), floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size)


def run(backend, source, objective, upstream, chunk_size=3):
    loop = ChunkLoop(backend, backend.upload(np.arange(upstream.shape[1])), chunk_size)
    return loop.evaluate_with_gradients(source, objective, backend.upload(upstream))


def cross_entropy(device, head, upstream, chunk_size=3, by_class=None, smoothing=0.0, z_loss=0.0):
    """Checks the losses, and returns `head.gradients`."""
    backend, weights = head.backend(device), None
    if by_class is not None:
        parts = backend.upload(by_class), backend.upload(by_class[head.labels])
        weights = ClassWeight(*parts, float(by_class.sum()))
    source, labels = head.source(backend), backend.upload(head.labels)
    objective = CrossEntropy(backend, head.shard, labels, weights, smoothing, z_loss)
    losses = run(backend, source, objective, upstream[None], chunk_size)[0]
    leaves, scores = head.dense()
    expected = reference.cross_entropy(scores, head.labels, "none", by_class, smoothing, z_loss)
    assert_close(losses, expected, TOLERANCE["float32"], floor=1)
    expected.backward(torch.tensor(upstream))
    return head.gradients(source, leaves)
