"""On a CPU, Paddle's cast to float16 turns some numbers near 1e-24 into numbers near 1e-5."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import ParallelCrossEntropy

import paddle_tp as tp
from paddle_tp._paddle import tensors

SCALE = 2.0**-8  # takes the tail's gradients into the range that is miscast


def leaf(values):
    return paddle.to_tensor(np.array(values, np.float16), stop_gradient=False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [2**12, 2**21 + 6])
def test_the_cast_is_numpys_on_any_bits(dtype, count):
    bits = np.random.default_rng(0).integers(0, 2**32, (2, count // 2), np.uint32)
    with np.errstate(all="ignore"):
        values = bits.view(np.float32).astype(dtype)
        expected = values.astype(np.float16)
    found = tensors.cast(paddle.to_tensor(values), "float16").numpy()
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("how", ["cpu", "portable", "static"])
def test_the_softmaxs_tail_leaves_gradients_of_zero(how):
    tail = [0, -48, -48.5, -49, -49.5]
    inputs = leaf([[1, 0]] * 8), leaf([tail, [0, 1, 1, 1, 1]]), leaf(np.zeros(5))

    def loss(hidden, weight, bias):
        labels, backend = paddle.zeros([8], "int64"), None if how == "static" else how
        return tp.linear_cross_entropy(hidden, weight, labels, bias, backend=backend) * SCALE

    (paddle.jit.to_static(loss, full_graph=True) if how == "static" else loss)(*inputs).backward()
    for x in inputs:
        np.testing.assert_array_equal(x.grad.numpy(), 0)


@pytest.mark.on(2)
def test_so_does_fleets_loss_on_cpu_ranks(group):
    logits = leaf([[0 if group.rank == 0 else -54, -55, -57, -59]])
    ParallelCrossEntropy()(logits, paddle.zeros([1], "int64")).astype("float32").sum().backward()
    np.testing.assert_array_equal(logits.grad.numpy(), 0)
