"""The K ids that a caller names for each token, and a teacher's probabilities at them.

A row pass needs each id once, so repeats are merged here, on the host. Imports no framework.
"""

from dataclasses import dataclass

import numpy as np

REVERSE_KL_TAIL = 1e-7
# The relative spacing of a dtype's numbers. float32's is widened for the error of a softmax's sum.
_SPACING = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-14, "float64": 2**-14}


@dataclass(frozen=True)
class Picks:
    ids: np.ndarray  # [tokens, K]; -1 in an empty slot, and where an earlier slot has that id
    slots: np.ndarray  # [tokens, K]: the slot of `ids` that holds each given id; -1 if empty

    @classmethod
    def of(cls, ids: np.ndarray, empty: np.ndarray) -> "Picks":
        ids, places = np.where(empty, -1, ids), np.arange(ids.shape[1])
        # A GPU waits for this. Most tokens have no repeat, which a plain sort shows quickly.
        ordered, slots = np.sort(ids, 1), np.tile(places, (len(ids), 1))
        repeats = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(1)
        slots[repeats] = _first_slots(ids[repeats])
        ids[slots != places], slots[empty] = -1, -1
        return cls(ids, slots)


def _first_slots(ids: np.ndarray) -> np.ndarray:
    """For each slot, the first one of its row that has the same id."""
    order = np.argsort(ids, 1, kind="stable")
    starts_run = np.diff(np.take_along_axis(ids, order, 1), axis=1, prepend=-2) != 0
    run_start = np.maximum.accumulate(np.where(starts_run, np.arange(ids.shape[1]), 0), 1)
    slots = np.empty_like(order)
    np.put_along_axis(slots, order, np.take_along_axis(order, run_start, 1), 1)
    return slots


@dataclass(frozen=True)
class TeacherClasses:
    """A teacher's log-probabilities over K + 1 classes: the picks, and all other ids."""

    log_probs: np.ndarray  # [tokens, K + 1]
    tail_is_rounding: np.ndarray  # [tokens]: the picks hold all the mass, as far as one can tell

    @classmethod
    def of(
        cls, picks: Picks, log_probs: np.ndarray, dtype: str, least_tail: float | None
    ) -> "TeacherClasses":
        """`log_probs` were stored in `dtype`. With `least_tail=None` the tail is left out."""
        if np.isnan(log_probs).any():
            raise ValueError("teacher_log_probs holds nan.")
        merged = np.where(picks.ids < 0, -np.inf, log_probs)
        tokens, repeats = np.nonzero((picks.ids < 0) & (picks.slots >= 0))
        np.logaddexp.at(merged, (tokens, picks.slots[tokens, repeats]), log_probs[tokens, repeats])
        with np.errstate(all="ignore"):
            top = merged.max(1, keepdims=True, initial=-1e300)
            log_mass = top + np.log(np.exp(merged - top).sum(1, keepdims=True))
            # Rounding log q changes q by |log q| spacings.
            entropy = -np.nan_to_num(np.exp(log_probs) * np.minimum(log_probs, 0)).sum(1)
            rounding = _SPACING[dtype] * (1 + entropy[:, None])
            if (heavy := log_mass[~(log_mass <= np.log1p(rounding))]).size:
                raise ValueError(
                    f"A token's teacher probabilities sum to {np.exp(heavy[0]):.6g}, above 1. "
                    "teacher_log_probs must be log-probabilities over the teacher's whole "
                    "vocabulary, in the dtype in which they were stored."
                )
            if least_tail is None and np.isinf(log_mass).any():
                raise ValueError(
                    "A token's teacher_log_probs are all -inf, so tail=False has nothing to "
                    "renormalise. Mark its slots as empty with ignore_index."
                )
            tail = np.maximum(-np.expm1(log_mass), 0) * (least_tail is not None)
            excess = log_mass if least_tail is None else np.maximum(log_mass, 0)
            classes = np.hstack([merged - excess, np.log(np.maximum(tail, least_tail or 0))])
        return cls(classes, (tail <= rounding)[:, 0])
