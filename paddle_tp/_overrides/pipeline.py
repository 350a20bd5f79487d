"""The settings and state of fleet's pipeline schedules."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from paddle_tp._overrides import table
from paddle_tp._paddle.groups import fleet_strategy
from paddle_tp._paddle.names import lookup
from paddle_tp._undo import UndoLog

_P2P = "paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication"


@contextmanager
def temporary_strategy() -> Iterator[Any]:
    """A copy of fleet's strategy, which is in force inside the block."""
    with table.STRATEGY.temporarily(copy.deepcopy):
        yield fleet_strategy()


def forget_pipeline_shapes(engine: Any) -> None:
    """Fleet's stages tell each other their tensors' shapes only once, unless made to forget."""
    engine._p2p_helper.clear_meta_cache()


def sends_partially() -> bool:
    """Whether a pipeline engine exists whose tensor-parallel ranks each send 1 / P of a tensor."""
    feature = table.STAGE_EXCHANGE.feature
    hybrid = lookup(f"{_P2P}:_hcg", feature)
    return (
        hybrid is not None
        and hybrid.get_model_parallel_world_size() > 1
        and lookup(f"{_P2P}:_enable_partial_send_recv", feature)
    )


def set_partial_sends(enabled: bool) -> None:
    table.PARTIAL_SENDS.replace(lambda _: enabled, log=UndoLog())


def whole_sends() -> AbstractContextManager[None]:
    return table.PARTIAL_SENDS.temporarily(lambda _: False)
