"""The kernels that take `Logits.picks` out of a row pass, and put values in their place after it.

A program owns ROWS rows of the packed [count, slots] picks.
"""

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.tiles import own_rows, scores


@triton.jit
def columns_of(picks: tl.tensor, index: tl.tensor, inside: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The columns, and which slots hold one. The others give column 0."""
    pick = tl.load(picks + index, inside, -1)
    here = (pick >= 0) & (pick < width)
    return tl.where(here, pick, 0).to(tl.int32), here


@triton.jit(do_not_specialize=["count", "slots", "picks", "of_scores"])
def hide(
    head: tl.tuple,
    count: tl.tensor,
    slots: tl.tensor,
    picks: tl.tensor,
    of_scores: tl.tensor,
    out: tl.tensor,
    out_raw: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite the picked logits with -inf.

    `out` gets their scores; or their gradient, given `of_scores`, that of the scores. `out_raw`
    gets the logits themselves.
    """
    row, live = own_rows(tl.program_id(0), count, ROWS)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)[None, :]
        index, inside = row * slots + slot, live & (slot < slots)
        column, here = columns_of(picks, index, inside, head.width)
        value, slope = scores(head, row, column)
        if of_scores is not None:
            value = tl.load(of_scores + index, inside, 0.0) * slope
        tl.store(out + index, tl.where(here, value, 0.0), inside)
        place = head.raw + row * head.stride + column
        tl.store(out_raw + index, tl.load(place).to(tl.float32), inside)
        tl.debug_barrier()  # the thread that overwrites an entry need not be the one that read it
        nothing = tl.full((ROWS, BLOCK), float("-inf"), tl.float32)
        tl.store(place, nothing.to(place.dtype.element_ty), here)


@triton.jit(do_not_specialize=["count", "slots", "picks"])
def fill(
    target: tl.tuple,
    width: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    picks: tl.tensor,
    values: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write `values` at the picks, in the target's units."""
    row, live = own_rows(tl.program_id(0), count, ROWS)
    for start in range(0, slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)[None, :]
        index, inside = row * slots + slot, live & (slot < slots)
        column, here = columns_of(picks, index, inside, width)
        value = tl.load(values + index, inside, 0.0)
        if target.units is not None:
            value /= tl.load(target.units + row)
        place = target.out + row * target.stride + column
        tl.store(place, value.to(place.dtype.element_ty), here)
