"""Each pattern of autograd runs on an op and on its plain twin, and must see the same."""

import functools
import gc
import inspect
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_tp as tp
from support.cases import assert_close, numbers, rounded, tensor
from support.differentiable import ON_A_GRID, ON_A_GROUP
from support.twins import LAYER_TOLERANCE, normal

WITHOUT_GRADIENTS = {
    "count_tokens",
    "init",
    "linear_sample",
    "linear_top_k",
    "parallelize",
    "patch",
    "patch_trainers",
    "shard_range",
    "tensor_parallel_group",
    "unchecked",
}


@functools.cache
def dense_values(op):
    """The inputs, and the gradient of the result. Every dtype holds them exactly."""
    inputs = [rounded(x / 2, "bfloat16") for x in normal(*(shape for shape, _ in op.inputs))]
    shape = op.plain(*(tensor(x, "float64") for x in inputs)).shape
    return inputs, rounded(np.random.default_rng(1).normal(size=shape), "bfloat16")


class Side:
    """Our op on this rank's blocks, or its twin on dense float64 tensors."""

    def __init__(self, op, ours):
        self.arrays, upstream = dense_values(op)
        self.function, self.dtype = (op.ours, "float32") if ours else (op.plain, "float64")
        if ours:
            self.arrays = [cut(x) for x, (_, cut) in zip(self.arrays, op.inputs, strict=True)]
        self.upstream = tensor(op.result(upstream) if ours else upstream, self.dtype)

    def leaves(self, frozen=()):
        return [tensor(x, self.dtype, i not in frozen) for i, x in enumerate(self.arrays)]

    def loss(self, y):
        return (y.astype(self.dtype) * self.upstream).sum()


def gradients(leaves):
    return [(i, x.grad) for i, x in enumerate(leaves)]


# A pattern returns pairs: the index of an input, or None for the result, and a tensor like it.


def hooks(side):
    leaves, seen = side.leaves(), []
    inputs = [x * 1 for x in leaves]
    inputs[-1].register_hook(lambda gradient: gradient * 5)
    y = side.function(*inputs)
    y.register_hook(lambda gradient: gradient * -3)
    y.register_hook(lambda gradient: seen.append(gradient.clone()))
    side.loss(y).backward()
    return [(None, y), *((None, gradient) for gradient in seen), *gradients(leaves)]


def grad_of_each_input(side):
    leaves, found = side.leaves(), []
    for i in range(len(leaves)):
        inputs = [leaves[0] * 1, *leaves[1:]]
        found.append((i, paddle.grad(side.loss(side.function(*inputs)), inputs[i])[0]))
    return found + gradients(leaves)


def main_grad(side):
    layer = paddle.nn.Layer()
    for i, x in enumerate(side.arrays):
        zeros = paddle.nn.initializer.Constant()
        setattr(layer, f"p{i}", layer.create_parameter(x.shape, zeros, "bfloat16"))
        getattr(layer, f"p{i}").set_value(tensor(x, "bfloat16"))
    parameters = MixPrecisionLayer(layer, "bfloat16").parameters()

    def loss():
        wide = side.dtype == "float64"
        return side.loss(side.function(*(p.astype("float64") if wide else p for p in parameters)))

    found = [(len(parameters) - 1, paddle.grad(loss(), parameters[-1])[0])]
    found += [(i, p.main_grad) for i, p in enumerate(parameters)]
    loss().backward()
    loss().backward()
    return found + [(i, p.main_grad) for i, p in enumerate(parameters)] + gradients(parameters)


def frozen_inputs(side):
    found, last = [], len(side.arrays) - 1
    for frozen in ([0], range(1, last + 1)) if last else ([],):
        side.loss(side.function(*(leaves := side.leaves(frozen)))).backward()
        found += gradients(leaves)
    return found


def shared_gradients(side):
    """An addition hands one gradient tensor to both of its operands. `.grad` adds up, too."""
    leaves = side.leaves()
    other = paddle.zeros_like(side.upstream)
    other.stop_gradient = False
    for _ in range(2):
        side.loss(other * 1 + side.function(*leaves)).backward()
    return [(None, other.grad), *gradients(leaves)]


def output_changed_in_place(side):
    y = side.function(*(leaves := side.leaves()))
    y.scale_(2.0)
    side.loss(y).backward()
    return [(None, y), *gradients(leaves)]


def recomputed(side):
    leaves = side.leaves()

    def block(x):
        return side.function(x.tanh(), *leaves[1:])

    for reentrant in (True, False):
        y = recompute(block, leaves[0], use_reentrant=reentrant, preserve_rng_state=False)
        side.loss(y).backward()
    return gradients(leaves)


ON_RANKS = [hooks, grad_of_each_input, main_grad]
OTHERS = [frozen_inputs, shared_gradients, output_changed_in_place, recomputed]


def cases(ops, patterns, *layouts):
    marks = pytest.mark.on(*layouts)
    return [
        pytest.param(op, pattern, id=f"{op.name}-{pattern.__name__}", marks=marks)
        for op in ops
        for pattern in patterns
    ]


@pytest.mark.parametrize(
    ("op", "pattern"),
    cases(ON_A_GROUP, ON_RANKS, 2)
    + cases([op for op in ON_A_GROUP if ":" not in op.name], OTHERS, 2)  # each function once
    + cases(ON_A_GRID, ON_RANKS, 4)
    + cases(ON_A_GRID, OTHERS, 1),
)
def test_the_op_behaves_as_its_twin(op, pattern):
    actual, expected = pattern(Side(op, ours=True)), pattern(Side(op, ours=False))
    tolerance = LAYER_TOLERANCE["bfloat16" if pattern is main_grad else "float32"]
    for step, ((index, ours), (_, plain)) in enumerate(zip(actual, expected, strict=True)):
        what = f"entry {step}, of input {index}"
        assert (ours is None) == (plain is None), what
        if plain is not None:
            cut, dense = op.result if index is None else op.inputs[index][1], numbers(plain)
            assert_close(ours, cut(dense), tolerance, what, np.abs(dense).max())


def alive_until_backward(op, frozen=()):
    """The inputs whose memory the graph holds."""
    side = Side(op, ours=True)
    arrays = [np.array(x, "float32", order="C") for x in side.arrays]
    inputs, watched = [paddle.from_dlpack(x) for x in arrays], [weakref.ref(x) for x in arrays]
    for i in range(len(inputs)):
        inputs[i].stop_gradient = i in frozen
    assert all(array() is not None for array in watched)
    gc.disable()  # memory that waits for the collector is as good as leaked
    try:
        loss = side.loss(side.function(*inputs))
        del arrays, inputs
        assert not loss.stop_gradient
        return [i for i, array in enumerate(watched) if array() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=pytest.mark.on(2)) for op in ON_A_GROUP if "Embed" not in op.name]
    + [pytest.param(op, marks=pytest.mark.on(4)) for op in ON_A_GRID if "Embed" not in op.name],
    ids=lambda op: op.name,
)
def test_recompute_and_offloading_can_free_the_activations(op):
    """Whatever backward needs goes through the hooks that they use. These hooks drop it."""
    with paddle.autograd.saved_tensors_hooks(lambda x: 0, lambda x: x):
        assert 0 not in alive_until_backward(op)


@pytest.mark.parametrize(
    ("name", "frozen", "needed"),
    [
        pytest.param("column_parallel_linear", (), True, marks=pytest.mark.on(2)),
        pytest.param("column_parallel_linear", (1, 2), False, marks=pytest.mark.on(2)),
        pytest.param("linear_cross_entropy", (), False, marks=pytest.mark.on(2)),
        pytest.param("linear_distillation", (), False, marks=pytest.mark.on(2)),
        pytest.param("grid.linear", (1, 2), False, marks=pytest.mark.on(4)),
    ],
    ids=str,
)
def test_an_activation_is_kept_only_if_backward_reads_it(name, frozen, needed):
    (op,) = (op for op in ON_A_GROUP + ON_A_GRID if op.name == name)
    assert (0 in alive_until_backward(op, frozen)) == needed


def test_the_table_has_every_public_function():
    modules = [("", tp), ("", tp.comm), ("", tp.ops), ("grid.", tp.ops.grid)]
    public = {
        prefix + name
        for prefix, module in modules
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert public - WITHOUT_GRADIENTS <= {op.name for op in ON_A_GROUP + ON_A_GRID}
