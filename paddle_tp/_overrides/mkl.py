"""The speed of the MKL that Paddle ships. This module does not import Paddle."""

import itertools
import os

from paddle_tp._overrides import table
from paddle_tp._undo import UndoLog

VARIABLE = "MKL_DEBUG_CPU_TYPE"
CPU_INFO = "/proc/cpuinfo"


def is_amd_with_avx2() -> bool:
    try:
        with open(CPU_INFO) as lines:
            words = "".join(itertools.takewhile(str.strip, lines)).split()  # of the first core
    except OSError:
        return False
    return "AuthenticAMD" in words and "avx2" in words


def use_full_speed() -> None:
    """That MKL takes a path three times slower on AMD processors, unless it is told to use AVX2.

    It reads the variable at the first matmul. A value that the user has set stays.
    """
    if is_amd_with_avx2():
        table.MKL.change(lambda log: os.environ.setdefault(VARIABLE, "5"), UndoLog())
