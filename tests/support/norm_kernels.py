"""Stand-ins for the GPU kernels of Paddle's norms, which refuse or get wrong what those do."""

import numpy as np
import paddle
from paddle.autograd import PyLayer

from paddle_tp._paddle import gpu
from paddle_tp._paddle.modes import dtype_name
from paddle_tp.ops import norm
from support.cases import numbers, rounded, tensor


def exact(*tensors):
    return [numbers(x).astype(float) for x in tensors]


def stored(array, dtype):
    return tensor(rounded(array, dtype), dtype)


def check_rms_norm(x, scale):
    """paddle/phi/kernels/legacy/gpu/layer_norm_cuda_kernel.cu and its header."""
    assert dtype_name(x) in ("float32", "float64", "bfloat16"), "no such kernel is registered"
    assert dtype_name(scale) in ("float32", "bfloat16"), "the kernel would compute nothing"
    assert x.ndim == 2 and x.shape[0] > 0, "a launch needs a row"


def fused_rms_norm_ext(x, scale, epsilon):
    check_rms_norm(x, scale)
    # Autograd would hand the backward kernel a null pointer for a gradient that it does not need.
    assert not paddle.is_grad_enabled()
    values, weight = exact(x, scale)
    inverse = 1 / np.sqrt(np.square(values).mean(1) + epsilon)
    return stored(values * inverse[:, None] * weight, dtype_name(scale)), tensor(inverse)


def fused_rms_norm_ext_grad(x, scale, invvar, y_grad, epsilon):
    check_rms_norm(x, scale)
    assert y_grad.dtype == scale.dtype and y_grad.shape == x.shape
    assert invvar.dtype == paddle.float32 and list(invvar.shape) == [x.shape[0]]
    values, weight, inverse, dy = exact(x, scale, invvar.unsqueeze(1), y_grad)
    unit, scaled = values * inverse, dy * weight
    of_x = inverse * (scaled - unit * (scaled * unit).mean(1, keepdims=True))
    return stored(of_x, dtype_name(x)), stored((dy * unit).sum(0), dtype_name(scale))


class LayerNormKernel(PyLayer):
    """paddle/phi/kernels/gpu/layer_norm_grad_kernel.cu, and funcs/layer_norm_impl.cu.h."""

    @staticmethod
    def forward(ctx, x, epsilon, scale, bias):
        assert scale.dtype == bias.dtype and scale.dtype in (x.dtype, paddle.float32)
        assert x.size > 0, "a launch needs a row"
        values, ctx.weight, shift = exact(x, scale, bias)
        centred = values - values.mean(-1, keepdims=True)
        ctx.inverse = 1 / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon)
        ctx.unit = centred * ctx.inverse
        ctx.dtypes = [None if t.stop_gradient else dtype_name(t) for t in (x, scale, bias)]
        return stored(ctx.unit * ctx.weight + shift, dtype_name(x))

    @staticmethod
    def backward(ctx, y_grad):
        (dy,), unit, tokens = exact(y_grad), ctx.unit, tuple(range(y_grad.ndim - 1))
        # LayerNormBackwardWhenBatchSizeIsOne reads the scale only if it makes its gradient.
        forgets = dy.size == dy.shape[-1] and ctx.dtypes[1] is None
        scaled = dy if forgets else dy * ctx.weight
        of_x = (
            scaled - scaled.mean(-1, keepdims=True) - unit * (scaled * unit).mean(-1, keepdims=True)
        )
        gradients = of_x * ctx.inverse, (dy * unit).sum(tokens), dy.sum(tokens)
        return tuple(d and stored(g, d) for g, d in zip(gradients, ctx.dtypes, strict=True))


def use_gpu_norms(monkeypatch):
    """Send the norms down their GPU path. Returns the list of the kernels that then run."""
    calls = []

    def install(owner, name, kernel):
        def counted(*args, **kwargs):
            calls.append(name)
            return kernel(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted, raising=False)

    def layer_norm(x, scale, bias, epsilon, begin_norm_axis):
        assert begin_norm_axis == x.ndim - 1
        return LayerNormKernel.apply(x, epsilon, scale, bias)

    for module in (norm, gpu):
        monkeypatch.setattr(module, "device_type", lambda x: "gpu")
    monkeypatch.setattr(norm, "computable", lambda x: x)
    monkeypatch.setattr(gpu, "_is_built", lambda: True)
    for kernel in (fused_rms_norm_ext, fused_rms_norm_ext_grad, layer_norm):
        install(paddle._C_ops, kernel.__name__, kernel)
    return calls
