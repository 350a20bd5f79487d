"""The divergences between a student p and a teacher q, entry by entry. Imports no framework."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paddle_tp.kernels.interface import Array, Divergence


def keep(xp: Any, condition: Array, x: Array) -> Array:
    return xp.where(condition, x, xp.zeros_like(x))


def weighted(xp: Any, probability: Array, x: Array) -> Array:
    """probability * x, where 0 * inf is 0: a bias of -inf rules an entry out."""
    return keep(xp, ~(xp.abs(probability) <= 0), probability * x)


@dataclass(frozen=True)
class Comparison:
    """`Divergence` names the reference distribution r. `exp` must give an exact 0 for -inf."""

    xp: Any
    exp: Callable[[Array], Array]
    log_p: Array
    log_q: Array
    kind: Divergence

    def teacher_terms(self) -> Array:
        """Their sum is KL(q || r)."""
        return weighted(self.xp, self.exp(self.log_q), self.log_q - self._log_r())

    def student_terms(self) -> Array:
        """Their sum is KL(p || r)."""
        return weighted(self.xp, self.exp(self.log_p), self.log_p - self._log_r())

    def gradient(self, student_sum: Array, scale: Array) -> Array:
        """`scale` times that of the student's scores, where `student_sum` is KL(p || r)."""
        if self.kind.share == 1:
            return (self.exp(self.log_p) - self.exp(self.log_q)) * scale
        excess = self.log_p - self._log_r() - student_sum
        return weighted(self.xp, self.exp(self.log_p), excess) * (scale * (1 - self.kind.share))

    def _log_r(self) -> Array:
        xp, share = self.xp, self.kind.share
        if share in (0, 1):
            return self.log_p if share == 1 else self.log_q
        a, b = self.log_q + math.log(share), self.log_p + math.log1p(-share)
        return xp.maximum(a, b) + xp.log1p(xp.exp(-xp.abs(a - b)))
