"""Triton's link to the GPU, also where a torch without CUDA is installed."""

from typing import Any

import triton
from triton.backends.nvidia.driver import CudaDriver


class _DriverWithoutTorch(CudaDriver):
    """Asks libcuda for what Triton would ask torch."""

    def __init__(self) -> None:
        super().__init__()
        self.get_current_device = self.utils.get_current_device
        self.set_current_device = self.utils.set_current_device
        self.get_device_capability = self.utils.get_device_capability
        self.get_current_stream = self.utils.get_default_stream


def active_driver() -> Any:
    """Triton's search imports torch if it can, and finds no GPU if that is a CPU build.

    Only then is a driver installed here, so no kernel that could run before is affected.
    """
    try:
        return triton.runtime.driver.active
    except RuntimeError:
        triton.runtime.driver.set_active(driver := _DriverWithoutTorch())
        return driver
