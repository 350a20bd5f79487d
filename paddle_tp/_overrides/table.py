"""The table of all that we change in other libraries. It imports none of them."""

from paddle_tp._overrides.rows import Row

_FLEET = "paddle.distributed.fleet"

# Fleet, on every device.

RECOMPUTE = Row(
    "`unchecked` and `parallelize` under recompute",
    (
        f"{_FLEET}.recompute.recompute:RecomputeFunction.forward",
        f"{_FLEET}.recompute.recompute_hybrid:_HPRecomputeFunction.forward",
        f"{_FLEET}.recompute.recompute:_recompute_without_reentrant",
    ),
    trigger="The first use of either.",
    reason="A recomputed block must run with the settings of its first run.",
)

# CPU ranks.

# Checkpoints and optimizers.

# `parallelize`.

# `patch` and `patch_trainers`.

# `paddle-tp run`.

ROWS = tuple(row for row in list(globals().values()) if isinstance(row, Row))
