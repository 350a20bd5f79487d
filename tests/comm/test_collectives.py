"""The differentiable collectives, on gloo and on stand-ins for the native calls."""

import itertools

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_tp as tp
from support.cases import (
    assert_close,
    check_cross_entropy,
    even_sizes,
    own,
    random_head,
    random_sizes,
    tensor,
)
from support.native import native_group

pytestmark = pytest.mark.on(2, 3)
OPS = ["copy", "all_reduce", "split", "gather", "all_gather", "reduce_scatter"]


@pytest.fixture(params=["gloo", "native"])
def any_group(request, group, monkeypatch):
    return group if request.param == "gloo" else native_group(group, monkeypatch)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("seed", range(12))
def test_output_and_gradient(any_group, name, seed):
    group, rng = any_group, np.random.default_rng(seed)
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


def test_other_consumers_of_a_copied_value_count_once(any_group):
    x = tensor(np.ones(3), trainable=True)
    y = x * 1
    (tp.comm.copy(y, any_group) + y).sum().backward()
    assert_close(x.grad, np.full(3, any_group.nranks + 1), 0)


@pytest.mark.parametrize("name", OPS)
def test_a_second_backward_raises(any_group, name):
    y = getattr(tp.comm, name)(tensor(np.ones((6, 2)), trainable=True), any_group)
    y.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="second backward"):
        y.backward()


def test_other_devices_use_paddles_native_calls(group, monkeypatch):
    native = native_group(group, monkeypatch)
    x = tensor(np.ones((6, 2)), trainable=True)
    y = tp.comm.gather(tp.comm.copy(x, native), native, -1, [2] * group.nranks)
    tp.comm.reduce_scatter(y, native).sum().backward()
    calls = [call for call in native.process_group.log if call != "wait"]
    assert calls == ["c_identity", "c_concat", "reduce_scatter", "all_gather", "all_reduce"]


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_head_runs_on_native_calls(group, monkeypatch, backend, sequence_parallel):
    case = random_head(backend=backend, chunk_size=9, sequence_parallel=sequence_parallel)
    check_cross_entropy(case, native_group(group, monkeypatch))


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


@pytest.mark.on(2)
def test_gloo_still_lacks_what_is_made_up_for(group):
    repaired, plain = (paddle.full([4], 1.5).astype("float16") for _ in range(2))
    dist.all_reduce(repaired, group=group)
    dist.reduce(plain, 0, group=group)
    assert repaired.astype("float32").tolist() == [3.0] * 4 != plain.astype("float32").tolist()
    with pytest.raises(RuntimeError, match="cpu kernel"):
        paddle._C_ops.c_identity(paddle.ones([2]), group.id, True, True)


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
