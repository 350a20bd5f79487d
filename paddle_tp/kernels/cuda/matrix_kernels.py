"""The kernels around the matmuls: copies, column sums, and the sizes that float16 is scaled by."""

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.tiles import own_rows, power_of_two


@triton.jit(
    do_not_specialize=["count", "filled", "from_rows", "to_rows", "factors", "factor_stride"]
)
def copy(
    source: tl.tensor,
    source_strides: tl.tuple,
    from_rows: tl.tensor,
    target: tl.tensor,
    target_strides: tl.tuple,
    to_rows: tl.tensor,
    factors: tl.tensor,
    factor_stride: tl.tensor,
    ADD: tl.constexpr,
    filled: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Of count x columns entries, filled x width are factors * source, and the rest are 0.

    They replace the target's, or with ADD are added to them in float32.
    """
    across = (columns + BLOCK - 1) // BLOCK
    row, live = own_rows(tl.program_id(0) // across, count, ROWS)
    column = (tl.program_id(0) % across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    read = row if from_rows is None else tl.load(from_rows + row)
    write = row if to_rows is None else tl.load(to_rows + row)
    origin = source + read * source_strides[0] + column * source_strides[1]
    values = tl.load(origin, (row < filled) & (column < width), 0.0).to(tl.float32)
    if factors is not None:
        values *= tl.load(factors + row * factor_stride)
    place = target + write * target_strides[0] + column * target_strides[1]
    if ADD:
        values += tl.load(place, column < columns, 0.0).to(tl.float32)
    tl.store(place, values.to(place.dtype.element_ty), live & (column < columns))


@triton.jit(do_not_specialize=["count"])
def add_column_sums(
    total: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    units: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns BLOCK whole columns, so there are no atomics and the sums are repeatable."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        inside = (row < count) & (column < columns)
        part = tl.load(values + row * stride + column, inside, 0.0).to(tl.float32)
        if units is not None:
            part *= tl.load(units + row, row < count, 0.0)
        sums += part
    before = tl.load(total + column, column < columns, 0.0)
    tl.store(total + column, before + tl.sum(sums, 0, keep_dims=True), column < columns)


@triton.jit(do_not_specialize=["count"])
def row_peaks(
    values: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    peaks = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        part = tl.load(values + row * stride + column, column < columns, 0.0)
        peaks = tl.maximum(peaks, tl.abs(part.to(tl.float32)))
    tl.store(out + row, tl.max(peaks, 1, keep_dims=True), live)


@triton.jit
def common_unit(
    peak: tl.tensor,
    out_unit: tl.tensor,
    out_inverse: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The lower limit keeps any float32 sum up to 2**47 finite when it is put into this unit.
    unit, inverse = power_of_two(tl.load(peak) * 2.0**-14, -80)
    tl.store(out_unit, unit)
    tl.store(out_inverse, inverse)
