"""The state of fleet's pipeline schedules."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle


def fleet_strategy() -> Any:
    """The strategy that `fleet.distributed_model` will read."""
    return paddle.distributed.fleet.fleet._user_defined_strategy


@contextmanager
def temporary_strategy() -> Iterator[Any]:
    """A copy of fleet's strategy, which is in force inside the block."""
    fleet, original = paddle.distributed.fleet.fleet, fleet_strategy()
    fleet._user_defined_strategy = copy.deepcopy(original)
    try:
        yield fleet_strategy()
    finally:
        fleet._user_defined_strategy = original


def forget_pipeline_shapes(engine: Any) -> None:
    """Fleet's stages tell each other their tensors' shapes only once, unless made to forget."""
    engine._p2p_helper.clear_meta_cache()
