"""Whether the CUDA back end can serve. Triton is imported only once a GPU asks for it."""

import functools
from typing import TYPE_CHECKING

import paddle

from paddle_tp._paddle.modes import device_type
from paddle_tp.kernels.cuda import probe

if TYPE_CHECKING:
    from paddle_tp.kernels.cuda.paddle_backend import PaddleCudaBackend


def mismatch(dtype: str, device: str) -> str | None:
    """Why such inputs are not this back end's business, or None if they are."""
    if not is_current_nvidia_gpu(device):
        return (
            "it needs tensors on an NVIDIA GPU that is the current device; they are on "
            f"{device}, and the current device is {device_type()}"
        )
    if dtype == "float64":
        return "it computes in float32, and the inputs are float64"
    return None


def failure(dtype: str) -> str | None:
    """Why it does not work on the current GPU, or None. Each dtype is tried once on each GPU."""
    return _try_out(dtype, paddle.get_device())


def is_current_nvidia_gpu(device: str) -> bool:
    return device == device_type() == "gpu" and not paddle.is_compiled_with_rocm()


def open_backend(dtype: str) -> "PaddleCudaBackend":
    from paddle_tp.kernels.cuda.paddle_backend import PaddleCudaBackend

    return PaddleCudaBackend(dtype)


@functools.cache
def _try_out(dtype: str, gpu: str) -> str | None:
    try:
        major, minor = paddle.device.cuda.get_device_capability()
        if major < 8:
            return f"it needs compute capability 8.0 or more, and {gpu} has {major}.{minor}"
        import triton

        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            return f"it needs Triton 3.6 or later, and found {triton.__version__}"
        backend = open_backend(dtype)
        backend.from_tensor(paddle.zeros([1]))  # which must know this build's name for the GPU
        return probe.difference(backend, dtype)
    except Exception as error:  # Triton, its C compiler, the driver and Paddle each have their own
        return f"it could not start ({type(error).__name__}: {error})"
