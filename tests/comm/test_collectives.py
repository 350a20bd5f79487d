"""The differentiable collectives, on ranks that behave as NCCL ranks do."""

import itertools

import numpy as np
import paddle
import pytest

import paddle_tp as tp
from support.calls import native_calls
from support.cases import (
    assert_close,
    even_sizes,
    own,
    random_head,
    random_sizes,
    tensor,
)

pytestmark = pytest.mark.on(2, 3)
OPS = ["copy", "all_reduce", "split", "gather", "all_gather", "reduce_scatter"]


@pytest.mark.on(2, 3, "device2")
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("seed", range(12))
def test_output_and_gradient(group, name, seed):
    rng = np.random.default_rng(seed)
    shape = [(6, 6), (5, 7), (3, 1, 4), (7,)][seed % 4]
    dtype = ["float32", "float16", "bfloat16", "float64"][seed // 3]
    axis = int(rng.integers(-len(shape), len(shape)))
    given = random_sizes(rng, shape[axis], group) if seed % 3 == 2 else None
    sizes = given or even_sizes(shape[axis], group)
    # Small integers, so that every dtype adds them exactly.
    values, upstream = rng.integers(-9, 9, (2, group.nranks, *shape)).astype(float)
    forms = {
        "same": lambda x: x[0],
        "mine": lambda x: x[group.rank],
        "sum": lambda x: x.sum(0),
        "part": lambda x: own(x[0], axis, sizes, group),
        "part of sum": lambda x: own(x.sum(0), axis, sizes, group),
    }
    x_form, y_form, dy_form, dx_form = {
        "copy": ("same", "same", "mine", "sum"),
        "all_reduce": ("mine", "sum", "same", "same"),
        "split": ("same", "part", "part", "same"),
        "gather": ("part", "same", "same", "part"),
        "all_gather": ("part", "same", "mine", "part of sum"),
        "reduce_scatter": ("mine", "part of sum", "part", "same"),
    }[name]
    x = tensor(forms[x_form](values), dtype, True, strided=seed % 2)
    dy = tensor(forms[dy_form](upstream), dtype, strided=seed % 2)
    y = getattr(tp.comm, name)(x, group, *(() if name in OPS[:2] else (axis, given)))
    assert y.dtype == x.dtype
    assert_close(y, forms[y_form](values), 0)
    y.backward(dy)
    if 0 not in x.shape:
        assert_close(x.grad, forms[dx_form](upstream), 0)
    assert_close(x, forms[x_form](values), 0)
    assert_close(dy, forms[dy_form](upstream), 0)


def test_other_consumers_of_a_copied_value_count_once(group):
    x = tensor(np.ones(3), trainable=True)
    y = x * 1
    (tp.comm.copy(y, group) + y).sum().backward()
    assert_close(x.grad, np.full(3, group.nranks + 1), 0)


@pytest.mark.parametrize("name", OPS)
def test_a_second_backward_raises(group, name):
    y = getattr(tp.comm, name)(tensor(np.ones((6, 2)), trainable=True), group)
    y.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="second backward"):
        y.backward()


def test_they_use_paddles_native_calls(group, monkeypatch):
    log = native_calls(group, monkeypatch)
    x = tensor(np.ones((6, 2)), trainable=True)
    y = tp.comm.gather(tp.comm.copy(x, group), group, -1, [2] * group.nranks)
    tp.comm.reduce_scatter(y, group).sum().backward()
    calls = [call for call in log if call != "wait"]
    assert calls == ["c_identity", "c_concat", "reduce_scatter", "all_gather", "all_reduce"]


def test_parts_that_do_not_fit_fail_on_every_rank(group):
    with pytest.raises(ValueError, match=r"shape off the axis must be the same.*\[2\].*\[3\]"):
        tp.comm.gather(paddle.ones([1, 2 + group.rank]), group)
    with pytest.raises(ValueError, match="axis is 5"):
        tp.comm.gather(paddle.ones([2]), group, 5 * (group.rank == 1))
    with pytest.raises(ValueError, match="sizes add up to"):
        tp.comm.split(paddle.ones([7]), group, sizes=[1] * group.nranks)


@pytest.mark.on(1)
@pytest.mark.parametrize("name", OPS)
def test_without_a_group_they_return_their_input(name):
    x = paddle.ones([2])
    assert getattr(tp.comm, name)(x, None) is x


def test_ranks_in_different_functions_all_get_one_error(group):
    case = random_head()
    hidden, weight, bias = case.tensors(group)
    head = hidden, weight, tensor(case.labels), bias
    calls = {
        "gather": lambda: tp.comm.gather(hidden, group),
        "all_gather": lambda: tp.comm.all_gather(hidden, group),
        "linear_log_probs": lambda: tp.linear_log_probs(*head, group=group),
        "linear_cross_entropy": lambda: tp.linear_cross_entropy(
            *head, group=group, reduction="none"
        ),
    }
    for first, other in itertools.pairwise(calls):
        with pytest.raises(ValueError, match=f"0 called {first} where rank 1 called {other}"):
            calls[other if group.rank else first]()
    with pytest.raises(ValueError, match="0 called gather where"):  # also if one has bad input
        tp.comm.all_gather(hidden, group, 9) if group.rank else calls["gather"]()
