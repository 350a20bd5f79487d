"""The norms on a CPU, and on stand-ins for the kernels of a GPU."""

from functools import partial

import numpy as np
import paddle
import pytest
import torch
from paddle.distributed.fleet.utils import sequence_parallel_utils as fleets

import paddle_tp as tp
from paddle_tp._paddle import gpu
from support.cases import assert_close, tensor
from support.norm_kernels import use_gpu_norms
from support.twins import check_twin, normal, whole

H = 6


def dense_rms_norm(x, weight):
    return torch.rms_norm(x, [H], weight, 1e-6)


def dense_layer_norm(x, weight, bias):
    return torch.layer_norm(x, [H], weight, bias)


def check_norms(group, shape, axis, **variant):
    def cut(array):
        return array if group is None else np.array_split(array, group.nranks, axis)[group.rank]

    inputs, cuts = normal((*shape, H), (H,), (H,)), (cut, whole, whole)
    check_twin(
        partial(tp.ops.layer_norm, group=group), dense_layer_norm, inputs, cuts, cut, **variant
    )
    rms_norm = partial(tp.ops.rms_norm, group=group)
    check_twin(rms_norm, dense_rms_norm, inputs[:2], cuts[:2], cut, **variant)


@pytest.mark.parametrize("frozen", [(), (0,), (1,)], ids=str)
@pytest.mark.parametrize("shape", [(3, 2), (1,), ()], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_gpu_gets_only_what_its_kernels_take(monkeypatch, dtype, shape, frozen):
    calls = use_gpu_norms(monkeypatch)
    check_norms(None, shape, 0, dtype=dtype, frozen=frozen)
    fused = [] if dtype == "float64" else ["fused_rms_norm_ext", "fused_rms_norm_ext_grad"]
    assert calls == ["layer_norm", *fused]


@pytest.mark.on(2)
@pytest.mark.parametrize("gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize("frozen", [(), (1,)], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), 0), ((1,), 0), ((2, 3), 1), ((2, 1), 1)], ids=str
)
def test_slices_of_two_one_and_no_tokens_along_any_axis(
    group, monkeypatch, shape, axis, frozen, gpu
):
    if gpu:
        use_gpu_norms(monkeypatch)
    check_norms(group, shape, axis, frozen=frozen)


def test_padding_adds_no_nan_when_epsilon_is_zero(monkeypatch):
    use_gpu_norms(monkeypatch)
    ours = partial(tp.ops.layer_norm, group=None, epsilon=0)
    dense = lambda x, weight, bias: torch.layer_norm(x, [H], weight, bias, 0)  # noqa: E731
    check_twin(ours, dense, normal((1, H), (H,), (H,)), [whole] * 3, whole)


def test_a_build_without_the_fused_kernel_uses_plain_ops(monkeypatch):
    monkeypatch.setattr(gpu, "device_type", lambda x: "gpu")
    assert not gpu.has_fused_rms_norm(paddle.ones([2, H]))
    check_norms(None, (3,), 0)


def test_paddle_takes_our_arguments_for_the_fused_kernels():
    """A CPU build parses them, and only then finds that it has no kernel."""
    x, weight, inverse = paddle.ones([2, H]), paddle.ones([H]), paddle.ones([2])
    with pytest.raises(RuntimeError, match="fused_rms_norm_ext` is not registered"):
        gpu.fused_rms_norm(x, weight, 1e-6)
    with pytest.raises(RuntimeError, match="fused_rms_norm_ext_grad` is not registered"):
        gpu.fused_rms_norm_grad(x, weight, inverse, x, 1e-6)


@pytest.mark.on(2)
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (partial(tp.nn.LayerNorm, H), "weight"),
        (partial(tp.nn.LayerNorm, H), "bias"),
        (partial(tp.nn.RMSNorm, H), "weight"),
        (partial(tp.nn.RowParallelLinear, 2 * H, H, input_is_parallel=True), "bias"),
    ],
    ids=["layer-weight", "layer-bias", "rms", "row-bias"],
)
def test_a_parameter_that_fleets_hooks_would_sum_again_is_refused(build, name):
    layer = build(sequence_parallel=True)
    fleets.mark_as_sequence_parallel_parameter(getattr(layer, name))
    with pytest.raises(ValueError, match="mark_as_sequence_parallel_parameter"):
        layer(paddle.ones([2, H]))


@pytest.mark.on(2)
def test_fleets_hooks_sum_once_for_a_norm_that_does_not():
    layer = tp.nn.LayerNorm(H)
    fleets.mark_as_sequence_parallel_parameter(layer.bias)
    fleets.register_sequence_parallel_allreduce_hooks(layer, 1, False)
    layer(tensor(normal((3, H))[0])).sum().backward()
    assert_close(layer.bias.grad, np.full(H, 6.0))
