"""The row passes of a loss with labels. `kernels/interface.py` defines their results.

A pointer that is None turns its option off at compile time. Per-row arguments are slices that
start anywhere, so the kernels are not specialised on their alignment, nor on the number of rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.device import Pointer
from paddle_tp.kernels.cuda.tiles import exp, own_rows, scores, weighted, write_gradient


class Outputs(NamedTuple):
    """Where the fields of `Statistics` go."""

    max: Pointer | None
    sum: Pointer | None
    label: Pointer | None
    total: Pointer | None
    moment: Pointer | None
    argmax: Pointer | None


@triton.jit
def label_column(labels: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """-1 where the label is on another rank."""
    label = tl.load(labels + row)
    return tl.where((label >= 0) & (label < width), label, -1).to(tl.int32)


@triton.jit
def write_statistics(
    head: tl.tuple,
    class_weight: tl.tensor,
    out: tl.tuple,
    row: tl.tensor,
    live: tl.tensor,
    label: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """An online softmax in each lane, so that threads meet once a row. Returns max and sum."""
    lane = tl.arange(0, BLOCK)[None, :]
    # The lowest finite number, since -inf less -inf is NaN.
    tops = tl.full((ROWS, BLOCK), -3.4028234663852886e38, tl.float32)
    masses = tl.zeros((ROWS, BLOCK), tl.float32)
    totals = tl.zeros((ROWS, BLOCK), tl.float32)
    moments = tl.zeros((ROWS, BLOCK), tl.float32)
    starts = tl.zeros((ROWS, BLOCK), tl.int32)
    for start in range(0, head.width, BLOCK):
        column = start + lane
        s = scores(head, row, column)[0]
        if out.total is not None:
            term = tl.where(column < head.width, s, 0.0)
            if class_weight is not None:
                term *= tl.load(class_weight + column, column < head.width, 0.0)
            totals += term
        # One exponential serves as the new entry's share, or as the factor of all earlier ones.
        rise = s - tops
        higher = rise > 0
        ratio = exp(-tl.abs(rise))
        if out.moment is not None:
            moved = weighted(ratio, tl.where(higher, moments - masses * rise, rise))
            moments = tl.where(higher, moved, moments + moved)
        if out.argmax is not None:
            starts = tl.where(higher, start, starts)
        masses = tl.where(higher, tl.fma(masses, ratio, 1.0), masses + ratio)
        tops = tl.where(higher, s, tops)

    top = tl.max(tops, 1, keep_dims=True)
    drops = tops - top
    factors = exp(drops)
    mass = tl.sum(masses * factors, 1, keep_dims=True)
    tl.store(out.max + row, tl.where(mass == 0, float("-inf"), top), live)
    tl.store(out.sum + row, mass, live)
    label_score = scores(head, row, tl.maximum(label, 0))[0]
    tl.store(out.label + row, tl.where(label >= 0, label_score, 0.0), live)
    if out.total is not None:
        tl.store(out.total + row, tl.sum(totals, 1, keep_dims=True), live)
    if out.moment is not None:
        moment = tl.sum(weighted(factors, moments + masses * drops), 1, keep_dims=True)
        tl.store(out.moment + row, moment, live)
    if out.argmax is not None:
        argmax = tl.min(tl.where(tops == top, starts + lane, head.width), 1, keep_dims=True)
        tl.store(out.argmax + row, argmax.to(tl.float32), live)
    return top, mass


@triton.jit
def gradient_entries(
    terms: tl.tuple, head: tl.tuple, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    label, top, of_exp, of_label = terms[0]
    s, slope = scores(head, row, column)
    below = s - top
    if terms[1] is None:
        g = exp(below) * of_exp
    else:
        g = weighted(exp(below), below * tl.load(terms[1] + row) + of_exp)
    if terms[2] is not None:
        each = tl.load(terms[2] + row)
        if terms[3] is not None:
            each = each * tl.load(terms[3] + column, column < head.width, 0.0)
        g += each
    # p - 1 is formed here in float32, before anything is rounded to half precision.
    return tl.where(column == label, g + of_label, g) * slope


@triton.jit(do_not_specialize=["count", "labels"])
def statistics(
    head: tl.tuple,
    count: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    out: tl.tuple,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    label = label_column(labels, row, head.width)
    write_statistics(head, class_weight, out, row, live, label, ROWS, BLOCK)


@triton.jit(
    do_not_specialize=["count", "labels", "top", "of_exp", "of_label", "of_total", "of_moment"]
)
def gradient(
    head: tl.tuple,
    count: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    target: tl.tuple,
    top: tl.tensor,
    of_exp: tl.tensor,
    of_label: tl.tensor,
    of_total: tl.tensor,
    of_moment: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    label = label_column(labels, row, head.width)
    always = (label, tl.load(top + row), tl.load(of_exp + row), tl.load(of_label + row))
    write_gradient(
        gradient_entries,
        (always, of_moment, of_total, class_weight),
        head,
        target,
        row,
        live,
        BLOCK,
    )


@triton.jit(do_not_specialize=["count", "labels", "of_p", "of_lse", "of_label", "of_total"])
def statistics_and_gradient(
    head: tl.tuple,
    count: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    out: tl.tuple,
    target: tl.tuple,
    of_p: tl.tensor,
    of_lse: tl.tensor,
    of_label: tl.tensor,
    of_total: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Both passes over rows that hold the whole vocabulary. The second reads from the cache."""
    row, live = own_rows(tl.program_id(0), count, ROWS)
    label = label_column(labels, row, head.width)
    top, mass = write_statistics(head, class_weight, out, row, live, label, ROWS, BLOCK)
    factor = tl.load(of_p + row)
    if of_lse is not None:
        factor += tl.load(of_lse + row) * (top + tl.log(mass))
    always = (label, top, factor / mass, tl.load(of_label + row))
    tl.debug_barrier()  # every thread has read the label's logit before one overwrites it
    write_gradient(
        gradient_entries, (always, None, of_total, class_weight), head, target, row, live, BLOCK
    )
