"""The current device, alike for GPUs, XPUs and plug-ins."""

import paddle

from paddle_tp._paddle.modes import device_type


def device_count() -> int | None:
    """The visible accelerators. None on CPUs, which any number of ranks can share."""
    return None if device_type() == "cpu" else paddle.device.device_count()


def synchronize() -> None:
    if device_type() != "cpu":
        paddle.device.synchronize()


class DeviceMemory:
    """The bytes that Paddle has allocated on the current accelerator."""

    def __init__(self) -> None:
        # Unless it is told, Paddle answers for a plug-in's first device.
        self._id = int(paddle.get_device().partition(":")[2])

    def start(self) -> int:
        """Reset the peak, and return what is allocated now."""
        paddle.device.reset_max_memory_allocated(self._id)
        return paddle.device.memory_allocated(self._id)

    def peak(self) -> int:
        return paddle.device.max_memory_allocated(self._id)
