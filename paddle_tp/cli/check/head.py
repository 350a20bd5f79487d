"""Checks the fused cross entropy against whole float64 logits in NumPy."""

from typing import Any

import numpy as np
import paddle

import paddle_tp as tp
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.cli.check.reference import Errors, compare, host, leaf, rounded

TOKENS, HIDDEN, VOCAB = 150, 40, 1003
OPTIONS: dict[str, Any] = {
    "softcap": 8.0,
    "temperature": 0.8,
    "label_smoothing": 0.1,
    "z_loss": 0.01,
}
LOSS_SCALE = 64.0  # as a loss scaler would apply, so that float16 gradients do not underflow


def cross_entropy(backend: str, dtype: str, group: Group | None) -> Errors:
    errors = _run(backend, dtype, group, plain=True) | _run(backend, dtype, group, plain=False)
    if group is not None:
        errors |= _run(backend, dtype, group, plain=True, sequence=True)
    return errors


def _run(
    backend: str, dtype: str, group: Group | None, plain: bool, sequence: bool = False
) -> Errors:
    """A plain mean with an [H, V] weight, or else per-token losses with [V, H] and all options."""
    rng = np.random.default_rng(0)
    shapes = {(TOKENS, HIDDEN): 1.0, (HIDDEN, VOCAB): 0.2, (VOCAB,): 1.0}
    hidden, weight, bias = (rounded(rng.normal(0, std, at), dtype) for at, std in shapes.items())
    labels = np.where(rng.random(TOKENS) < 0.2, -100, rng.integers(VOCAB, size=TOKENS))
    counts, options = labels >= 0, {} if plain else OPTIONS
    upstream = counts / counts.sum() if plain else counts * rng.uniform(0.5, 2, TOKENS)
    losses, *gradients = _dense(hidden, weight, bias, labels, LOSS_SCALE * upstream, **options)

    rows = slice(*tp.shard_range(TOKENS, group if sequence else None))
    own = slice(*tp.shard_range(VOCAB, group))
    parts = hidden[rows], weight[:, own] if plain else weight[:, own].T, bias[own]
    x, w, b = (leaf(part, dtype) for part in parts)
    result = tp.linear_cross_entropy(
        x,
        w,
        paddle.to_tensor(labels),
        b,
        transpose_y=not plain,
        reduction="mean" if plain else "none",
        group=group,
        sequence_parallel=sequence,
        chunk_size=50,
        backend=backend,
        **options,
    )
    total = result if plain else (result * leaf(upstream, dtype_name(result))).sum()
    (LOSS_SCALE * total).backward()
    got = {
        "loss": result,
        "hidden gradient": x.grad,
        "weight gradient": host(w.grad) if plain else host(w.grad).T,
        "bias gradient": b.grad,
    }
    expected = {
        "loss": losses @ upstream if plain else losses * counts,
        "hidden gradient": gradients[0][rows],
        "weight gradient": gradients[1][:, own],
        "bias gradient": gradients[2][own],
    }
    kind = "sequence-parallel" if sequence else "plain" if plain else "soft-capped"
    return compare(got, expected, f"the {kind} ")


def _dense(
    hidden: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    labels: np.ndarray,
    upstream: np.ndarray,
    softcap: float | None = None,
    temperature: float = 1.0,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
) -> list[np.ndarray]:
    """Each token's loss, and the gradients of `upstream @ losses`, from whole float64 logits."""
    z, slope = hidden @ weight + bias, 1 / temperature
    if softcap is not None:
        z, slope = softcap * np.tanh(z / softcap), slope / np.cosh(z / softcap) ** 2
    scores = z / temperature
    lse = np.logaddexp.reduce(scores, 1, keepdims=True)
    target = (np.arange(VOCAB) == labels[:, None]) * (1 - label_smoothing) + label_smoothing / VOCAB
    losses = (target * (lse - scores)).sum(1) + z_loss * lse[:, 0] ** 2
    gradient = (np.exp(scores - lse) * (1 + 2 * z_loss * lse) - target) * slope * upstream[:, None]
    return [losses, gradient @ weight.T, hidden.T @ gradient, gradient.sum(0)]
