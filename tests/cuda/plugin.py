"""`--gpu` runs the checks on a GPU, and fails without one. The default is Triton's interpreter."""

import sys

import pytest
import torch
import triton
from absent import Absent
from torch_device import TorchDevice


class HostDevice(TorchDevice):
    """cuBLAS's rounding on CPU tensors. New memory holds NaN."""

    def stream(self):
        return None

    def empty(self, shape, dtype):
        return super().empty(shape, dtype).fill_(torch.nan)

    def matmul(self, a, b, transpose_b):
        assert a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous()
        return super().matmul(a.double(), b.double(), transpose_b).to(a.dtype)

    def accumulate(self, total, a, b):
        assert a.dtype == b.dtype and a.is_contiguous() and b.is_contiguous()
        product = (a.double().T @ b.double()).float()
        if total is None:
            return product
        assert total.is_contiguous() and total.dtype == torch.float32
        return total.add_(product)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels on the current GPU")


def pytest_configure(config):
    assert "paddle" not in sys.modules
    sys.meta_path.insert(0, Absent("paddle"))
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU that torch can see.")


def pytest_report_header(config):
    on_gpu = config.getoption("gpu")
    where = torch.cuda.get_device_name() if on_gpu else "the interpreter"
    return f"Triton {triton.__version__}, kernels run on: {where}"


@pytest.fixture
def device(request):
    if request.config.getoption("gpu"):
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        yield TorchDevice()
    else:
        from interpreted import interpreting

        with interpreting():
            yield HostDevice("cpu")
