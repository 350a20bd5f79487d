"""Says what to install when Paddle is missing or too old."""

import re

_ADVICE = (
    "For CPUs run `pip install 'paddlepaddle>=3.3'`. For GPUs and XPUs follow "
    "https://www.paddlepaddle.org.cn/en/install/quick, since those wheels are not on PyPI."
)


class PaddleMissingError(ImportError):
    """No usable Paddle is installed."""


def require_paddle() -> None:
    try:
        import paddle
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise PaddleMissingError(
            f"paddle_tp needs PaddlePaddle 3.3 or later, and none is installed. {_ADVICE}"
        ) from None
    # Builds from source call themselves 0.0.0, and pass.
    version = getattr(paddle, "__version__", "of an unknown version")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release != (0, 0) and release < (3, 3):
        raise PaddleMissingError(
            f"paddle_tp needs PaddlePaddle 3.3 or later, and found paddle {version}. {_ADVICE}"
        )
