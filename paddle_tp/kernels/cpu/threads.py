"""Shares matmuls among OMP_NUM_THREADS threads.

The BLAS's own threads keep spinning after each call, on the cores that the row pass needs next.
So while the work is shared out here, the BLAS is held to one thread.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Result = TypeVar("Result")
_MOST_THREADS = 64  # what SciPy's OpenBLAS has buffers for


def thread_count() -> int:
    """OMP_NUM_THREADS, which Paddle sets to 1 where the user has not."""
    setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(max(int(setting), 1), _MOST_THREADS) if setting.isdecimal() else 1


def share(work: Callable[[slice], Result], size: int, smallest: int) -> list[Result]:
    """Call `work` on consecutive parts of range(size), one a thread, none below `smallest`."""
    count = max(min(thread_count(), size // smallest), 1)
    parts = [slice(size * i // count, size * (i + 1) // count) for i in range(count)]
    if thread_count() == 1:
        return [work(parts[0])]
    with _libraries().limit(limits=1, user_api="blas"), ThreadPoolExecutor(count) as pool:
        others = [pool.submit(work, part) for part in parts[1:]]
        return [work(parts[0]), *(future.result() for future in others)]


@functools.cache
def _libraries() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 - the controller sees only what is loaded

    return ThreadpoolController()
