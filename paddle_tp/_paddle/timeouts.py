"""How long a collective waits for the other ranks."""

import ctypes
import warnings

from paddle.base import libpaddle
from paddle.distributed import collective

_MANAGER = "3phi11distributed18CommContextManager"
_BY_STRING = "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class _String(ctypes.Structure):
    """The `std::string` of libstdc++."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("room", ctypes.c_char * 16))


class _CommContext(ctypes.Structure):
    """`GlooCommContext`, as in paddle/phi/core/distributed/gloo_comm_context.h."""

    _fields_ = (
        ("methods", ctypes.c_void_p),
        ("rank", ctypes.c_int),
        ("size", ctypes.c_int),
        ("gloo", ctypes.c_void_p),
    )


def group_timeout() -> float:
    """The seconds that Paddle gives each new NCCL group: 1800, or `PADDLE_PG_TIMEOUT`."""
    return collective._get_global_env().pg_timeout / 1000


def set_group_timeout(seconds: float) -> None:
    collective._get_global_env()._pg_timeout = _milliseconds(seconds)


def set_gloo_timeout(group_id: int, rank: int, size: int, seconds: float) -> None:
    """Paddle leaves gloo at its default of 30 seconds, and binds no way to change that.

    So this looks up the group's gloo context, and calls `gloo::Context::setTimeout` on it. A build
    of Paddle with other symbols, or whose context does not show this `rank` and `size`, keeps the
    default.
    """
    try:
        _call_set_timeout(group_id, rank, size, seconds)
    except (OSError, AttributeError, ValueError) as error:
        warnings.warn(
            "paddle_tp cannot set gloo's timeout in this build of Paddle, so CPU ranks wait only "
            f"30 seconds for each other: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


def _call_set_timeout(group_id: int, rank: int, size: int, seconds: float) -> None:
    library = ctypes.CDLL(libpaddle.__file__)
    manager = ctypes.byref(
        ctypes.c_char.in_dll(library, f"_ZZN{_MANAGER}11GetInstanceEvE8instance")
    )
    has, get = (library[f"_ZNK{_MANAGER}3{name}{_BY_STRING}"] for name in ("Has", "Get"))
    has.restype, get.restype = ctypes.c_bool, ctypes.POINTER(_CommContext)
    text = str(group_id).encode()
    key = ctypes.byref(_String(text, len(text)))
    if not has(manager, key):
        raise ValueError("the group has no context")
    context = get(manager, key).contents
    if (context.rank, context.size) != (rank, size) or not context.gloo:
        raise ValueError("the group's context has an unknown layout")
    setter = library["_ZN4gloo7Context10setTimeoutENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE"]
    setter(ctypes.c_void_p(context.gloo), ctypes.c_long(_milliseconds(seconds)))


def _milliseconds(seconds: float) -> int:
    return max(round(seconds * 1000), 1)
