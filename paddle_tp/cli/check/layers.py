"""Checks each Layer against its formula, which plain Paddle ops compute in float64 on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import TensorParallel
from paddle.nn import Layer

import paddle_tp as tp
from paddle_tp import nn
from paddle_tp._paddle.groups import fleet_strategy, hybrid_group
from paddle_tp.cli.check.reference import Errors, compare, defaults, dense_gradients, leaf, rounded

HIDDEN, VOCAB, EPSILON = 64, 131, 1e-5


def norms(dtype: str, sequence: bool) -> Errors:
    errors: Errors = {}
    for kind, formula in ((nn.LayerNorm, _layer_norm), (nn.RMSNorm, _rms_norm)):
        for frozen in (False, True):
            with defaults(dtype):
                layer: Layer = kind(HIDDEN, EPSILON, sequence_parallel=sequence)
            layer.weight.stop_gradient = frozen
            name = "frozen " * frozen + kind.__name__
            errors |= _against(formula, layer, name, dtype, sequence, _activations(uneven=True))
    return errors


def linears_and_embedding(dtype: str, sequence: bool) -> Errors:
    """Even and uneven shards take different collectives, so both are run."""
    with defaults(dtype):
        even, uneven = _mlp(8 * _ranks(), sequence), _mlp(8 * _ranks() + 1, sequence)
        gathering = None if sequence else _mlp(8 * _ranks(), sequence, gather=True)
        table = nn.VocabParallelEmbedding(VOCAB, HIDDEN, sequence_parallel=sequence)
    ids = np.random.default_rng(0).integers(VOCAB, size=4 * _ranks() + 1)
    cases: list[tuple[Callable[..., Tensor], Layer | None, str, np.ndarray]] = [
        (_two_linears, even, "MLP", _activations(uneven=False)),
        (_two_linears, uneven, "uneven MLP", _activations(uneven=True)),
        (_two_linears, gathering, "gathering MLP", _activations(uneven=False)),
        (_embedding, table, "embedding", ids),
    ]
    errors: Errors = {}
    for formula, layer, name, x in cases:
        if layer is not None:
            errors |= _against(formula, layer, name, dtype, sequence, x)
    return errors


def wrapped_by_fleet() -> Errors:
    """By its own default, fleet's wrapper gives every rank the first rank's slice of the tokens."""
    hybrid, wrap = hybrid_group(), fleet.distributed_model
    if hybrid.get_pipe_parallel_world_size() > 1:  # where `distributed_model` takes only pipelines
        wrap = partial(TensorParallel, hcg=hybrid, strategy=fleet_strategy())
    layer, x = _mlp(8 * _ranks(), sequence=True), _activations(uneven=False)
    return _against(_two_linears, layer, "MLP", "float32", True, x, wrap(layer))


def _against(
    formula: Callable[..., Tensor],
    layer: Layer,
    name: str,
    dtype: str,
    sequence: bool,
    inputs: np.ndarray,
    wrapper: Layer | None = None,
) -> Errors:
    """`formula` takes the input, and the dense parameters in the order of the layer's own."""
    rng, are_ids = np.random.default_rng(1), inputs.dtype.kind == "i"
    state = nn.dense_state_dict(layer)
    weights = {key: rounded(rng.normal(0, 0.5, x.shape), dtype) for key, x in state.items()}
    inputs = inputs if are_ids else rounded(inputs, dtype)
    upstream = rounded(rng.normal(size=(len(inputs), HIDDEN)), dtype)
    rows = slice(*tp.shard_range(len(inputs), tp.tensor_parallel_group() if sequence else None))

    with defaults("float64", "cpu"):
        dense = {key: leaf(values, "float64") for key, values in weights.items()}
        x = paddle.to_tensor(inputs, stop_gradient=are_ids)
        y = formula(x, *dense.values())
        y.backward(paddle.to_tensor(upstream))
    trained = {key: p for key, p in layer.named_parameters() if not p.stop_gradient}
    expected: dict[str, Any] = {f"{key} gradient": dense[key].grad for key in trained}
    expected["output"] = y.numpy()[rows]
    if not are_ids:
        expected["input gradient"] = x.grad.numpy()[rows]

    nn.load_dense_state_dict(layer, {key: leaf(values, dtype) for key, values in weights.items()})
    x = paddle.to_tensor(inputs) if are_ids else leaf(inputs[rows], dtype)
    y = (layer if wrapper is None else wrapper)(x)
    y.backward(leaf(upstream[rows], dtype).detach())
    got = dense_gradients(layer) | {"output": y, "input gradient": x.grad}
    return compare(got, expected, f"the {name}'s ")


def _ranks() -> int:
    return group.nranks if (group := tp.tensor_parallel_group()) else 1


def _activations(uneven: bool) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4 * _ranks() + uneven, HIDDEN))


def _mlp(width: int, sequence: bool, gather: bool = False) -> Layer:
    options: dict[str, Any] = {"has_bias": True, "sequence_parallel": sequence}
    return paddle.nn.Sequential(
        ("column", nn.ColumnParallelLinear(HIDDEN, width, gather_output=gather, **options)),
        ("row", nn.RowParallelLinear(width, HIDDEN, input_is_parallel=not gather, **options)),
    )


def _two_linears(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return (x @ w1 + b1) @ w2 + b2


def _embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return paddle.index_select(weight, ids)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt() * weight


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _rms_norm(x - x.mean(-1, keepdim=True), weight) + bias
