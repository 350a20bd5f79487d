"""`paddle-tp check`: every back end against a dense reference, on this machine's hardware."""

from argparse import Namespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import paddle_tp as tp
from paddle_tp._paddle.groups import Group
from paddle_tp._paddle.modes import device_type
from paddle_tp._paddle.tensors import FLOATS, to_host
from paddle_tp._tools.devices import check_ranks, default_ranks
from paddle_tp._tools.launch import Report, launch
from paddle_tp.kernels import select
from paddle_tp.kernels.cpu.rows import RowKernel

TOKENS, HIDDEN, VOCAB = 150, 40, 1003
# Relative errors, in the Frobenius norm. A GPU rounds half-precision logits, and may multiply
# float32 as TF32, with 10 bits.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
TF32_TOLERANCE = 4e-3
OPTIONS: dict[str, Any] = {
    "softcap": 8.0,
    "temperature": 0.8,
    "label_smoothing": 0.1,
    "z_loss": 0.01,
}


def run(arguments: Namespace) -> int:
    ranks, device = check_ranks(arguments.tensor or default_ranks()), device_type()
    print(f"paddle_tp {tp.__version__}, Paddle {paddle.__version__}, on {device}")
    for name in select.NAMES:
        if (reason := select.obstacle(name, "float32", device)) is not None:
            print(f"{name}: not available: {reason}.")
        else:
            print(
                f"{name}: available"
                + (f", with {RowKernel().instruction_set}" if name == "cpu" else "")
            )
    worst: dict[tuple[str, str, int], list[dict[str, Any]]] = {}
    launch(
        "paddle_tp.cli.check:job",
        {"tensor": ranks},
        ranks,
        lambda event: worst.setdefault(tuple(event["case"]), []).append(event),
        timeout=900,
    )
    failures = 0
    for (backend, dtype, shards), events in worst.items():
        error, tolerance = np.max([event["error"] for event in events]), events[0]["tolerance"]
        failures += not error <= tolerance
        verdict = "ok" if error <= tolerance else f"MISMATCH (allowed {tolerance:.0e})"
        layout = f"{shards} shards" if shards > 1 else "whole"
        print(f"{backend:9}{dtype:9}{layout:10}error {error:.1e}  {verdict}")
    print(f"{failures} of {len(worst)} checks failed." if failures else "All checks passed.")
    return int(failures > 0)


def job(settings: dict[str, Any], report: Report) -> None:
    tp.init(tensor=settings["tensor"])
    device = device_type()
    for backend in select.NAMES:
        for dtype in FLOATS if device in ("cpu", "gpu") else ("float32",):
            if select.obstacle(backend, dtype, device) is not None:
                continue
            tf32 = dtype == "float32" and device != "cpu"
            for group in dict.fromkeys([None, tp.tensor_parallel_group()]):
                errors = [_error(backend, dtype, group, plain) for plain in (True, False)]
                report(
                    {
                        "case": [backend, dtype, group.nranks if group else 1],
                        "error": float(np.max(errors)),
                        "tolerance": TF32_TOLERANCE if tf32 else TOLERANCE[dtype],
                    }
                )


def _error(backend: str, dtype: str, group: Group | None, plain: bool) -> float:
    """A plain mean with an [H, V] weight, or else per-token losses with [V, H] and all options."""
    rng = np.random.default_rng(0)
    shapes = {(TOKENS, HIDDEN): 1.0, (HIDDEN, VOCAB): 0.2, (VOCAB,): 1.0}
    tensors = [_upload(rng.normal(0, scale, shape), dtype) for shape, scale in shapes.items()]
    labels = np.where(rng.random(TOKENS) < 0.2, -100, rng.integers(VOCAB, size=TOKENS))
    counts, options = labels >= 0, {} if plain else OPTIONS
    upstream = counts / counts.sum() if plain else counts * rng.uniform(0.5, 2, TOKENS)
    hidden, weight, bias = (to_host(x, "float64") for x in tensors)
    losses, *expected = _dense(hidden, weight, bias, labels, upstream, **options)

    own = slice(*tp.shard_range(VOCAB, group))
    parts = hidden, weight[:, own] if plain else weight[:, own].T, bias[own]
    inputs = [_upload(part, dtype) for part in parts]
    result = tp.linear_cross_entropy(
        inputs[0],
        inputs[1],
        paddle.to_tensor(labels),
        inputs[2],
        transpose_y=not plain,
        reduction="mean" if plain else "none",
        group=group,
        chunk_size=50,
        backend=backend,
        **options,
    )
    scale = 64.0  # as a loss scaler would, so that float16 gradients do not underflow
    (scale * (result if plain else result * _upload(upstream, result.dtype))).sum().backward()
    gradients = [to_host(x.grad, "float64") / scale for x in inputs]
    # Gathering the weight's gradient tries the device's own collectives too.
    whole = tp.comm.gather(inputs[1].grad if plain else inputs[1].grad.T, group, axis=-1)
    pairs = [
        (to_host(result, "float64"), losses @ upstream if plain else losses * counts),
        (gradients[0], expected[0]),
        (to_host(whole, "float64") / scale, expected[1]),
        (gradients[2], expected[2][own]),
    ]
    return np.max([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])


def _upload(values: np.ndarray, dtype: Any) -> Tensor:
    wide = dtype in ("float64", paddle.float64)
    x = paddle.to_tensor(np.array(values, "float64" if wide else "float32", order="C")).astype(
        dtype
    )
    x.stop_gradient = False
    return x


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
