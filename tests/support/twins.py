"""Compares a function of sharded tensors with its dense twin in PyTorch."""

import numpy as np
import torch

from support import reference
from support.cases import TOLERANCE, assert_close, rounded, tensor

# A half-precision result is rounded on each rank, and again when the ranks' terms are added.
LAYER_TOLERANCE = TOLERANCE | {"float16": 2**-8, "bfloat16": 2**-5}


def whole(array):
    return array


def check_twin(sharded, dense, inputs, cuts, result_cut, dtype="float32", frozen=(), seed=1):
    """`cuts` and `result_cut` each take a dense array to this rank's block of it."""
    leaves = [x if x is None else reference.leaf(rounded(x, dtype)) for x in inputs]
    blocks = [
        x if x is None else tensor(cut(x.detach().numpy()), dtype, i not in frozen)
        for i, (x, cut) in enumerate(zip(leaves, cuts, strict=True))
    ]
    actual, expected = sharded(*blocks), dense(*leaves)
    upstream = rounded(np.random.default_rng(seed).normal(size=expected.shape), dtype)
    expected.backward(torch.tensor(upstream))
    if not actual.stop_gradient:
        actual.backward(tensor(result_cut(upstream), "float64").astype(actual.dtype))
    pairs = [("result", actual, expected.detach().numpy(), result_cut)]
    for i, (block, leaf, cut) in enumerate(zip(blocks, leaves, cuts, strict=True)):
        if block is None or 0 in block.shape:
            continue
        assert_close(block, cut(leaf.detach().numpy()), 0, "an input was overwritten")
        if i in frozen:
            assert block.grad is None
        else:
            pairs.append((f"gradient {i}", block.grad, reference.gradient(leaf), cut))
    for what, got, everything, cut in pairs:
        floor = np.abs(everything).max()
        assert_close(got, cut(everything), LAYER_TOLERANCE[dtype], what, floor)
    return actual


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [None if shape is None else rng.normal(size=shape) for shape in shapes]


def affine(x, weight, bias):
    return x @ weight if bias is None else x @ weight + bias
