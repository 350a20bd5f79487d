"""Labels, weights and ids: their checks, and which tokens they make count.

An eager call decides that on the host. A static graph and a grid apply the same rules to tensors,
which is why `xp` is NumPy or Paddle.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from paddle import Tensor

from paddle_tp._paddle.tensors import FLOATS, INTEGERS, check_tensor, to_host_together
from paddle_tp.kernels.interface import Array


@dataclass(frozen=True)
class Targets:
    """What a call is told of its tokens. `ids` move with the labels, but a teacher's do not."""

    labels: Tensor | None = None
    token_weight: Tensor | None = None
    class_weight: Tensor | None = None
    ids: Tensor | None = None
    teacher_log_probs: Tensor | None = None
    ignore_index: int = -100
    shift: bool = False

    @property
    def tensors(self) -> list[Tensor | None]:
        return [self.labels, self.token_weight, self.class_weight, self.ids, self.teacher_log_probs]

    @property
    def ids_name(self) -> str:
        return "ids" if self.teacher_log_probs is None else "teacher_ids"

    @property
    def shape(self) -> list[int] | None:
        """That of the per-token results, if these tensors settle it."""
        given = self.token_weight if self.labels is None else self.labels
        if given is None:
            return None if self.ids is None else list(self.ids.shape)[:-1]
        return list(given.shape)

    def check_against(self, name: str, shape: Sequence[int], sliced: bool) -> None:
        """`shape` is that of the activation called `name`, with all ranks' tokens."""
        own, leading, shift = self.shape, list(shape[:-1]), self.shift
        if sliced and shift and len(leading) > 1:
            raise ValueError(
                f"shift=True moves along the last label axis, but with sequence_parallel=True "
                f"{name} {list(shape)} has time on axis 0. Shift the labels yourself."
            )
        if own is not None and not _fits(own, leading, shift, sliced):
            given = next(n for n in ("labels", "token_weight", "ids") if vars(self)[n] is not None)
            raise ValueError(
                f"{self.ids_name if given == 'ids' else given} has shape "
                f"{list(vars(self)[given].shape)}, but {'the gathered ' if sliced else ''}{name} "
                f"has shape {list(shape)}, which asks for {leading}."
            )

    def check_vocabulary(self, tokens: "Tokens", vocab: int) -> None:
        if self.labels is not None:
            self._check_range("labels", tokens.labels, vocab, "tokens that should not count")
        if tokens.ids is not None:
            filled = tokens.ids[tokens.ids != self.ignore_index]
            self._check_range(self.ids_name, filled, vocab, "empty slots")
        if self.class_weight is not None and self.class_weight.shape[0] != vocab:
            raise ValueError(
                f"class_weight has {self.class_weight.shape[0]} entries; it must cover the whole "
                f"true vocabulary, {vocab}, on every rank."
            )

    def _check_range(self, name: str, ids: np.ndarray, vocab: int, ignored: str) -> None:
        if (outside := ids[(ids < 0) | (ids >= vocab)]).size:
            raise ValueError(
                f"{name} holds {outside[0]}, outside the vocabulary [0, {vocab}). "
                f"Use ignore_index ({self.ignore_index}) for {ignored}."
            )

    def read(self) -> "Tokens":
        """The tokens that count, for targets that have a `shape`. One read by the host."""
        return self.select(to_host_together(self.tensors), self.shape or [])

    def select(self, values: Sequence[Any], shape: Sequence[int]) -> "Tokens":
        """The tokens that count, from the host's copies of `tensors`."""
        labels, weight, class_weight, ids, log_probs = values
        if self.shift and not len(shape):
            raise ValueError("shift=True needs labels with at least one axis, got a scalar.")
        ignore_index = None if labels is None else self.ignore_index
        labels = np.zeros(shape, np.int64) if labels is None else labels
        given = weight is not None
        weight = weight.astype(np.float64).reshape(labels.shape) if given else np.ones(labels.shape)
        labels, weight = mask_and_shift(np, labels, weight, ignore_index, self.shift)
        rows = weight.ravel().nonzero()[0]
        tokens = Tokens(rows, labels.ravel()[rows], weight.ravel()[rows])
        if given and (bad := tokens.weight[~np.isfinite(tokens.weight)]).size:
            raise ValueError(f"token_weight holds {bad[0]}; it must be finite.")
        if class_weight is not None:
            if (bad := class_weight[~(np.isfinite(class_weight) & (class_weight >= 0))]).size:
                raise ValueError(
                    f"class_weight holds {bad[0]}; it must be finite and not negative."
                )
            tokens = replace(tokens, class_weight=class_weight.astype(np.float64))
        if ids is None:
            return tokens
        ids = ids.reshape(-1, ids.shape[-1])
        if log_probs is None:
            return replace(tokens, ids=ids[tokens.rows + self.shift])
        return tokens.with_teacher(ids, log_probs.reshape(ids.shape), self.ignore_index)


@dataclass(frozen=True)
class Tokens:
    """The tokens that count, in order, on the host."""

    rows: np.ndarray  # positions among the flattened tokens
    labels: np.ndarray
    weight: np.ndarray
    class_weight: np.ndarray | None = None  # [V]
    ids: np.ndarray | None = None  # [tokens, K]
    teacher_log_probs: np.ndarray | None = None  # [tokens, K]

    @classmethod
    def all(cls, count: int) -> "Tokens":
        return cls(np.arange(count), np.zeros(count, np.int64), np.ones(count))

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


def check_targets(
    arguments: Mapping[str, Any], ignore_index: int, shift: bool, needs_labels: bool = True
) -> Targets:
    """The targets among a function's arguments, with all checks that can do without the head."""
    of_teacher = "teacher_ids" in arguments
    ids_name = "teacher_ids" if of_teacher else "ids"
    names = "labels", "token_weight", "class_weight", ids_name, "teacher_log_probs"
    labels, weight, class_weight, ids, log_probs = (arguments.get(name) for name in names)
    targets = Targets(labels, weight, class_weight, ids, log_probs, ignore_index, shift)
    if labels is not None or needs_labels:
        check_tensor("labels", labels, INTEGERS)
    if weight is not None:
        check_tensor("token_weight", weight, (*FLOATS, *INTEGERS, "bool"))
        if labels is not None and not matches(weight.shape, labels.shape):
            raise ValueError(
                f"token_weight has shape {list(weight.shape)}; it must have the labels' shape, "
                f"{list(labels.shape)}."
            )
    if class_weight is not None:
        check_tensor("class_weight", class_weight, FLOATS, ndim=1)
    if ids is not None or of_teacher:
        _check_ids(ids_name, ids, log_probs, targets)
    return targets


def _check_ids(name: str, ids: Tensor, log_probs: Tensor, targets: Targets) -> None:
    check_tensor(name, ids, INTEGERS)
    shape, tokens = list(ids.shape), targets.shape or []
    fits = matches(shape[:-1], tokens)
    if name == "teacher_ids":
        check_tensor("teacher_log_probs", log_probs, FLOATS)
        if list(log_probs.shape) != shape:
            raise ValueError(
                f"teacher_log_probs has shape {list(log_probs.shape)} and teacher_ids {shape}."
            )
        fits |= shape[:-1] == [math.prod(tokens)] or [*shape[:-1], 1] == tokens
    if not (fits and shape and shape[-1]):
        raise ValueError(
            f"{name} has shape {shape}; it must have the tokens' shape, {tokens}, and then an "
            "axis of at least one id."
        )


def mask_and_shift(
    xp: Any, labels: Array, weight: Array, ignore_index: int | None, shift: bool
) -> tuple[Array, Array]:
    """Each position's label and weight, the weight being 0 where the position does not count.

    With `shift`, position t takes label and weight t + 1, and the last does not count.
    """
    if ignore_index is not None:
        weight = xp.where(labels == ignore_index, xp.zeros_like(weight), weight)
    if not shift:
        return labels, weight
    weight = xp.where(xp.cumsum(xp.ones_like(labels), -1) == 1, xp.zeros_like(weight), weight)
    return xp.roll(labels, -1, -1), xp.roll(weight, -1, -1)


def mean_factors(xp: Any, weight: Array, shares: Array, total: Array) -> Array:
    """What "mean" multiplies each loss by. `total` is the sum of the divisor's `shares`."""
    nothing_counts = xp.all(xp.abs(shares) <= 0)
    return weight * xp.where(nothing_counts, xp.zeros_like(total), 1 / total)


def matches(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Equal, apart from the sizes that a static graph does not know."""
    return len(shape) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(shape, other, strict=True)
    )


def _fits(labels: list[int], leading: list[int], shift: bool, sliced: bool) -> bool:
    """Flat hidden states take labels of any shape, and labels may end in an axis of size 1."""
    if matches(labels, leading):
        return True
    if len(leading) == 1 and (-1 in (*labels, *leading) or math.prod(labels) == leading[0]):
        return not (shift and labels[1:] == [1])
    return matches(labels, [*leading, 1]) and not (shift or sliced)
