"""Which tokens count, and with what weight. Imports no framework.

`xp` is NumPy in an eager call, which decides on the host, and Paddle in a static graph.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paddle_tp.kernels.interface import Array


def mask_and_shift(
    xp: Any, labels: Array, weight: Array, ignore_index: int | None, shift: bool
) -> tuple[Array, Array]:
    """Each position's label and weight, the weight being 0 where the position does not count.

    With `shift`, position t takes label and weight t + 1, and the last does not count.
    """
    zeros = xp.zeros_like(weight)
    if ignore_index is not None:
        weight = xp.where(labels == ignore_index, zeros, weight)
    if not shift:
        return labels, weight
    is_first = xp.cumsum(xp.ones_like(labels), -1) == 1
    return xp.roll(labels, -1, -1), xp.roll(xp.where(is_first, zeros, weight), -1, -1)


def mean_factors(xp: Any, weight: Array, shares: Array, total: Array) -> Array:
    """What "mean" multiplies each loss by. `total` is the sum of the divisor's `shares`."""
    nothing_counts = xp.all(xp.abs(shares) <= 0)
    return weight * xp.where(nothing_counts, xp.zeros_like(total), 1 / total)


@dataclass(frozen=True)
class Tokens:
    """The tokens that count, in order, on the host."""

    rows: np.ndarray  # positions among the flattened tokens
    labels: np.ndarray
    weight: np.ndarray
    class_weight: np.ndarray | None = None  # [V]
    ids: np.ndarray | None = None  # [tokens, K]
    teacher_log_probs: np.ndarray | None = None  # [tokens, K]

    def check_labels(self, vocab: int, ignore_index: int) -> None:
        outside = self.labels[(self.labels < 0) | (self.labels >= vocab)]
        if outside.size:
            raise ValueError(
                f"labels holds {outside[0]}, outside the vocabulary [0, {vocab}). "
                f"Use ignore_index ({ignore_index}) for tokens that should not count."
            )

    def check_ids(self, name: str, vocab: int, ignore_index: int) -> None:
        ids = np.zeros(0) if self.ids is None else self.ids
        if (outside := ids[((ids < 0) | (ids >= vocab)) & (ids != ignore_index)]).size:
            raise ValueError(
                f"{name} holds {outside[0]}, outside the vocabulary [0, {vocab}). "
                f"Use ignore_index ({ignore_index}) for empty slots."
            )

    def shares(self) -> np.ndarray:
        """Each token's share of the "mean" divisor."""
        by_class = self.class_weight
        return self.weight if by_class is None else self.weight * by_class[self.labels]

    def factors(self, reduction: str) -> np.ndarray:
        """What each token's loss is multiplied by."""
        if reduction != "mean":
            return self.weight
        shares = self.shares()
        if shares.any() and shares.sum() == 0:
            raise ValueError(
                'reduction="mean" divides by the summed token_weight, and its positive and '
                'negative entries cancel. Use reduction="sum".'
            )
        with np.errstate(divide="ignore"):
            return mean_factors(np, self.weight, shares, shares.sum())

    def with_teacher(self, ids: np.ndarray, log_probs: np.ndarray, empty: int) -> "Tokens":
        """Both are [all tokens, K]. A token whose slots are all `empty` no longer counts."""
        is_empty = ids == empty
        kept = ~is_empty.all(1)[self.rows]
        rows = self.rows[kept]
        tokens = replace(self, rows=rows, labels=self.labels[kept], weight=self.weight[kept])
        log_probs = np.where(is_empty, -np.inf, log_probs)[rows].astype(np.float64)
        return replace(tokens, ids=ids[rows], teacher_log_probs=log_probs)

    def facts(self) -> dict[str, object]:
        """What the ranks must agree on, by the name that an error gives it."""
        return {
            "labels": self.labels,
            "Which tokens count": self.rows,
            "token_weight": self.weight,
            "class_weight": self.class_weight,
            "ids" if self.teacher_log_probs is None else "teacher_ids": self.ids,
            "teacher_log_probs": self.teacher_log_probs,
        }


def select_tokens(
    labels: np.ndarray, weight: np.ndarray | None, ignore_index: int | None, shift: bool
) -> Tokens:
    weight = np.ones(labels.shape) if weight is None else weight.reshape(labels.shape)
    labels, weight = mask_and_shift(np, labels, weight, ignore_index, shift)
    rows = np.flatnonzero(weight)
    weight = weight.reshape(-1)[rows]
    if not np.isfinite(weight).all():
        raise ValueError(
            f"token_weight holds {weight[~np.isfinite(weight)][0]}; it must be finite."
        )
    return Tokens(rows, labels.reshape(-1)[rows], weight)
