"""Draws the sampled gradient of a chunk's logits."""

from dataclasses import dataclass

import numpy as np

from paddle_tp.kernels.cpu.library import ENTRY, LINE, Pass, padded, parts_for, pieces, pitch
from paddle_tp.kernels.cpu.projection import ROW_COST
from paddle_tp.kernels.cpu.softmax import TilePasses
from paddle_tp.kernels.interface import Coefficients, Logits, Sampling

# The share of entries above which a chunk takes the dense products, which wait less for memory.
DENSEST = 1 / 16
_WHOLE = 2**30  # a probability of 1, in sparse.h's integers
_SMALLEST_CUT = 1e-24  # below every exponential that is not flushed to 0
_SLACK = 2**13  # room for two tiles that keep everything


@dataclass(frozen=True)
class SparseGradient:
    """Within a column the entries are in the order of their tokens, on any number of threads."""

    entries: np.ndarray


def sample_if_cheaper(
    kernel: TilePasses, logits: Logits, labels: np.ndarray, terms: Coefficients, sampling: Sampling
) -> SparseGradient | None:
    """None leaves the logits to the dense pass.

    The choice looks at the expected number of entries, never at the offsets: to drop the draws
    that keep more would be a bias.
    """
    if terms.total is not None:  # smoothing gives every entry a gradient, however unlikely
        return None
    if not all(np.isfinite(x).all() for x in (*terms, sampling.sum) if x is not None):
        return None  # the dense products carry NaN to every place where it belongs
    rows, width = logits.raw.shape
    fields = kernel.gradient_fields(logits, labels, terms)
    parts = parts_for(pieces(rows, LINE), rows * width * ROW_COST)
    limit = min(DENSEST, 1) * rows * width
    # A token keeps at most one entry more than it is expected to. Pages that stay empty are free.
    capacity = int(limit * 1.001) + rows + len(fields["marks"]) + _SLACK
    entries, counts = np.empty((parts, capacity), ENTRY), np.zeros((parts, 2), np.int64)
    offsets = np.zeros(pitch(rows), np.int32)
    offsets[:rows] = sampling.offsets * _WHOLE
    cut = np.maximum(sampling.sum * np.float32(sampling.threshold), np.float32(_SMALLEST_CUT))
    fields |= {"cut": padded(cut, rows), "offsets": offsets, "entries": entries, "counts": counts}
    fields |= {"capacity": capacity, "limit": int(limit * _WHOLE)}
    kernel.run(Pass.SAMPLE, parts, fields)
    if counts[:, 1].sum() > fields["limit"]:
        return None
    return SparseGradient(np.concatenate([entries[i, :n] for i, n in enumerate(counts[:, 0])]))
