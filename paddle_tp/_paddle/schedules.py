"""The state of fleet's pipeline schedules."""

from typing import Any

import paddle


def fleet_strategy() -> Any:
    """The strategy that `fleet.distributed_model` will read."""
    return paddle.distributed.fleet.fleet._user_defined_strategy


def forget_pipeline_shapes(engine: Any) -> None:
    """Fleet's stages tell each other their tensors' shapes only once, unless made to forget."""
    engine._p2p_helper.clear_meta_cache()
