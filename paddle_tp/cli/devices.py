"""How many ranks this machine can run."""

import paddle

from paddle_tp._paddle.modes import device_type
from paddle_tp._tools.launch import CommandError
from paddle_tp.cli.limits import check_rank_memory


def device_count() -> int | None:
    """Each rank needs an accelerator of its own. None on CPUs, which ranks can share."""
    module = {"gpu": "cuda", "xpu": "xpu"}.get(device_type())
    return None if module is None else getattr(paddle.device, module).device_count()


def default_ranks() -> int:
    return min(device_count() or 2, 2)


def check_ranks(ranks: int) -> int:
    if ranks > (device_count() or ranks):
        raise CommandError(f"This needs {ranks} ranks, but there are {device_count()} devices.")
    check_rank_memory(ranks)
    return ranks
