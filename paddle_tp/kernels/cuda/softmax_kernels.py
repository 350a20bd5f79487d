"""The two row passes of a loss with labels. `kernels/interface.py` defines their results.

A pointer that is None turns its option off at compile time. Per-row arguments are slices that
start anywhere, so the kernels are not specialised on their alignment, nor on the number of rows.
"""

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.tiles import own_rows, scores, weighted, write_gradient


@triton.jit
def label_column(labels: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    """-1 where the label is on another rank."""
    label = tl.load(labels + row)
    return tl.where((label >= 0) & (label < width), label, -1).to(tl.int32)


@triton.jit(do_not_specialize=["count", "labels"])
def statistics(
    head: tl.tuple,
    count: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    out_max: tl.tensor,
    out_sum: tl.tensor,
    out_label: tl.tensor,
    out_total: tl.tensor,
    out_moment: tl.tensor,
    out_argmax: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    top = tl.full((ROWS, 1), float("-inf"), tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    moment = tl.zeros((ROWS, 1), tl.float32)
    argmax = tl.zeros((ROWS, 1), tl.int32)
    for start in range(0, head.width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        s = scores(head, row, column)[0]
        if out_total is not None:
            term = tl.where(column < head.width, s, 0.0)
            if class_weight is not None:
                term *= tl.load(class_weight + column, column < head.width, 0.0)
            total += tl.sum(term, 1, keep_dims=True)

        new_top = tl.maximum(top, tl.max(s, 1, keep_dims=True))
        if out_argmax is not None:
            first = tl.min(tl.where(s == new_top, column, head.width), 1, keep_dims=True)
            argmax = tl.where(new_top > top, first, argmax)
        drop = tl.where(top == float("-inf"), 0.0, top - new_top)
        factor = tl.exp(drop)
        top = new_top

        below = s - tl.where(top == float("-inf"), 0.0, top)
        exp = tl.exp(below)
        if out_moment is not None:
            moment = weighted(factor, moment + mass * drop)
            moment += tl.sum(weighted(exp, below), 1, keep_dims=True)
        mass = mass * factor + tl.sum(exp, 1, keep_dims=True)

    label = label_column(labels, row, head.width)
    label_score = scores(head, row, tl.maximum(label, 0))[0]
    tl.store(out_max + row, top, live)
    tl.store(out_sum + row, mass, live)
    tl.store(out_label + row, tl.where(label >= 0, label_score, 0.0), live)
    if out_total is not None:
        tl.store(out_total + row, total, live)
    if out_moment is not None:
        tl.store(out_moment + row, moment, live)
    if out_argmax is not None:
        tl.store(out_argmax + row, argmax.to(tl.float32), live)


@triton.jit
def gradient_entries(
    terms: tl.tuple, head: tl.tuple, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    label, top, of_exp, of_label = terms[0]
    s, slope = scores(head, row, column)
    below = s - top
    if terms[1] is None:
        g = tl.exp(below) * of_exp
    else:
        g = weighted(tl.exp(below), below * tl.load(terms[1] + row) + of_exp)
    if terms[2] is not None:
        each = tl.load(terms[2] + row)
        if terms[3] is not None:
            each = each * tl.load(terms[3] + column, column < head.width, 0.0)
        g += each
    # p - 1 is formed here in float32, before anything is rounded to half precision.
    return tl.where(column == label, g + of_label, g) * slope


@triton.jit(
    do_not_specialize=["count", "labels", "top", "of_exp", "of_label", "of_total", "of_moment"]
)
def gradient(
    head: tl.tuple,
    target: tl.tuple,
    count: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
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
