"""What fleet's wrappers do to a model."""

from typing import Any

import paddle
from paddle import Tensor


def wrapped_model(wrapper: paddle.nn.Layer) -> paddle.nn.Layer | None:
    """The model inside `DataParallel` or one of fleet's wrappers."""
    return dict(wrapper.named_children()).get("_layers")


def pipeline_settings(model: Any) -> tuple[list[Any], int, bool]:
    """A PipelineLayer's loss functions and recompute interval, and whether its stage is last."""
    return model._loss_fn, model._recompute_interval, model._stage_id == model._num_stages - 1


def is_stage_3_parameter(parameter: Tensor) -> bool:
    """Under fleet's sharding stage 3, a parameter is whole only inside its own layer's call."""
    return hasattr(parameter, "fw_storage")
