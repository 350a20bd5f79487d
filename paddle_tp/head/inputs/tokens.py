"""Which tokens count, decided once on the host. Imports no framework."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tokens:
    """The tokens that count, in order."""

    rows: np.ndarray  # positions among the flattened tokens
    labels: np.ndarray
    weight: np.ndarray

    def check_labels(self, vocab: int, ignore_index: int) -> None:
        outside = self.labels[(self.labels < 0) | (self.labels >= vocab)]
        if outside.size:
            raise ValueError(
                f"labels holds {outside[0]}, outside the vocabulary [0, {vocab}). "
                f"Use ignore_index ({ignore_index}) for tokens that should not count."
            )

    def mean_weights(self, class_weight: np.ndarray | None) -> np.ndarray:
        """Each token's share of the "mean" divisor."""
        return self.weight if class_weight is None else self.weight * class_weight[self.labels]

    def factors(self, reduction: str, class_weight: np.ndarray | None) -> np.ndarray:
        """What each token's loss is multiplied by."""
        if reduction != "mean":
            return self.weight
        weights = self.mean_weights(class_weight)
        if not weights.any():
            return np.zeros_like(weights)
        if weights.sum() == 0:
            raise ValueError(
                'reduction="mean" divides by the summed token_weight, and its positive and '
                'negative entries cancel. Use reduction="sum".'
            )
        return self.weight / weights.sum()


def select_tokens(
    labels: np.ndarray, weight: np.ndarray | None, ignore_index: int | None, shift: bool
) -> Tokens:
    """With `shift`, position t takes label and weight t + 1, and the last does not count."""
    weight = np.ones(labels.shape) if weight is None else weight.reshape(labels.shape)
    if ignore_index is not None:
        weight = np.where(labels == ignore_index, 0.0, weight)
    if shift:
        labels, weight = np.roll(labels, -1, -1), np.roll(weight, -1, -1)
        weight[..., -1:] = 0
    rows = np.flatnonzero(weight)
    weight = weight.reshape(-1)[rows]
    if not np.isfinite(weight).all():
        raise ValueError(
            f"token_weight holds {weight[~np.isfinite(weight)][0]}; it must be finite."
        )
    return Tokens(rows, labels.reshape(-1)[rows], weight)
