"""The divisor that makes accumulated, data-parallel training equal the full batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from paddle_tp import _checks
from paddle_tp._paddle.groups import Group, hybrid_group
from paddle_tp._paddle.modes import is_tensor
from paddle_tp.comm.agreement import Agreement
from paddle_tp.comm.groups import GroupArgument, check_group, world_group
from paddle_tp.head.inputs.options import Counting
from paddle_tp.head.inputs.targets import Targets
from paddle_tp.head.traced import refuse_static_graph


@dataclass(frozen=True)
class TokenCount:
    """The result of `count_tokens`: the summed weight of all tokens, and the ranks it spans."""

    total: float  # the summed weight of the tokens that count: without weights, their number
    ranks: int  # over which it was summed

    @property
    def scale(self) -> float:
        """What to multiply each `reduction="sum"` loss by, given that ranks average gradients."""
        return self.ranks / self.total if self.total else 0.0


def count_tokens(
    labels: Tensor | Sequence[Tensor],
    *,
    ignore_index: int = -100,
    token_weight: Tensor | Sequence[Tensor] | None = None,
    shift: bool = False,
    class_weight: Tensor | None = None,
    group: GroupArgument = "auto",
) -> TokenCount:
    """What `reduction="mean"` would divide by, had all micro-batches of all ranks been one batch.

    `labels` and `token_weight` hold one tensor for each micro-batch of this rank. `group` is the
    ranks that see different data: "auto" is fleet's data-parallel and sharding groups, or all
    ranks where only `init_parallel_env` has run. One small all-gather for each.
    """
    refuse_static_graph("count_tokens")
    total, ranks = 0.0, 1
    for index, peers in enumerate(_data_groups(group) or [None]):
        with Agreement(peers, "count_tokens") as agreement:
            if index == 0:
                counting = Counting(ignore_index, shift).checked()
                total = _local_total(labels, token_weight, class_weight, counting)
            agreement.tell(int(np.float64(total).view(np.int64)))
        total = float(np.array(agreement.told, np.int64).view(np.float64).sum())
        ranks *= len(agreement.told)
    return TokenCount(total, ranks)


def _data_groups(group: GroupArgument) -> list[Group | None]:
    if not isinstance(group, str):
        return [check_group(group)]
    _checks.choice("group, as a string,", group, ["auto"])
    if (hybrid := hybrid_group()) is not None:
        groups = [hybrid.get_data_parallel_group(), hybrid.get_sharding_parallel_group()]
        return [peers for peers in groups if check_group(peers)]
    return [world_group()]


def _local_total(
    labels: Tensor | Sequence[Tensor],
    token_weight: Tensor | Sequence[Tensor] | None,
    class_weight: Tensor | None,
    counting: Counting,
) -> float:
    batches = _as_list("labels", labels)
    weights = (
        [None] * len(batches) if token_weight is None else _as_list("token_weight", token_weight)
    )
    if len(weights) != len(batches):
        raise ValueError(
            f"token_weight has {len(weights)} micro-batches, and labels has {len(batches)}."
        )
    total = 0.0
    for batch, weight in zip(batches, weights, strict=True):
        targets = Targets(batch, weight, class_weight)
        targets.check()
        tokens = targets.read(counting)
        if tokens.class_weight is not None:
            tokens.check_labels(len(tokens.class_weight), counting.ignore_index)
        total += float(tokens.shares().sum())
    return total


def _as_list(name: str, value: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if is_tensor(value):
        return [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a tensor or a list of them, got {type(value).__name__}.")
    return list(value)
