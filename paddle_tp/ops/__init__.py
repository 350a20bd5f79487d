"""Sharded linears and norms, as functions. `grid` has those of the 2D and 3D layouts."""

from paddle_tp._requirements import require_paddle

require_paddle()

from paddle_tp.ops import grid  # noqa: E402
from paddle_tp.ops.linear import column_parallel_linear, row_parallel_linear  # noqa: E402
from paddle_tp.ops.norm import layer_norm, rms_norm  # noqa: E402

__all__ = ["column_parallel_linear", "grid", "layer_norm", "rms_norm", "row_parallel_linear"]
