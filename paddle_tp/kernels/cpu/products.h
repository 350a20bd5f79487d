/* The two products of a sampled gradient G. passes.h includes this once for each instruction set.
 *
 * Each entry adds a multiple of one vector of H numbers to another. Threads share dX by ranges of
 * H and dW by ranges of the vocabulary, so each sum has one order, whatever their number.
 * A matrix stored as [H, V] goes through a small transposed copy, one tile at a time. */

#define TILE 128           /* a tile's vocabulary entries */
#define PANEL 128          /* and its part of the hidden axis */
#define PITCH (PANEL + 16) /* an odd number of cache lines, so its rows do not evict each other */
#define SOON 2             /* how many columns ahead to prefetch */

#define EACH_ENTRY(column)                                    \
    for (const Entry *entry = t->entries + t->starts[column], \
                     *end = t->entries + t->starts[(column) + 1]; entry < end; entry++)

INLINE void NAME(add_multiple)(float *restrict to, const float *restrict from, float factor,
                               int64_t n) {
    int64_t j = 0;
#pragma GCC unroll 4
    for (; j + LANES <= n; j += LANES) AT(to + j) = FMA(AT(from + j), SPLAT(factor), AT(to + j));
    for (; j < n; j++) to[j] += from[j] * factor;
}

/* to[c][r] = from[r][c] for a square of four, or += if `add`. */
INLINE void NAME(turn)(float *to, int64_t to_stride, const float *from, int64_t stride, int add) {
    quad a = *(quad *)from, b = *(quad *)(from + stride);
    quad c = *(quad *)(from + 2 * stride), d = *(quad *)(from + 3 * stride);
    quad low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
    quad low_cd = SHUFFLE(c, d, 0, 4, 1, 5), high_cd = SHUFFLE(c, d, 2, 6, 3, 7);
    quad turned[4] = {SHUFFLE(low_ab, low_cd, 0, 1, 4, 5), SHUFFLE(low_ab, low_cd, 2, 3, 6, 7),
                      SHUFFLE(high_ab, high_cd, 0, 1, 4, 5), SHUFFLE(high_ab, high_cd, 2, 3, 6, 7)};
    for (int i = 0; i < 4; i++) {
        quad *out = (quad *)(to + i * to_stride);
        if (add) turned[i] += *out;
        *out = turned[i];
    }
}

/* Copies `rows` by `columns` of an [H, V] matrix into `tile`, or with `add` adds `tile` to them. */
INLINE void NAME(exchange)(float *matrix, int64_t stride, int64_t rows, int64_t columns,
                           float (*tile)[PITCH], int add) {
    const int64_t square_rows = rows & -4, square_columns = columns & -4;
    for (int64_t h = 0; h < square_rows; h += 4)
        for (int64_t j = 0; j < square_columns; j += 4) {
            float *square = matrix + h * stride + j;
            __builtin_prefetch(square + (4 + j / 4 % 4) * stride); /* the next four rows in turn */
            if (add)
                NAME(turn)(square, stride, &tile[j][h], PITCH, 1);
            else
                NAME(turn)(&tile[j][h], PITCH, square, stride, 0);
        }
    for (int64_t h = 0; h < rows; h++)
        for (int64_t j = h < square_rows ? square_columns : 0; j < columns; j++) {
            if (add)
                matrix[h * stride + j] += tile[j][h];
            else
                tile[j][h] = matrix[h * stride + j];
        }
}

/* Asks memory for the vector of a column that comes soon, if that has entries. */
INLINE void NAME(fetch_column)(const ProductTask *t, int64_t column, int64_t from, int64_t n) {
    if (column < t->width && t->starts[column] < t->starts[column + 1])
        for (int64_t j = 0; j < n; j += 16)
            __builtin_prefetch(t->matrix + column * t->stride + from + j);
}

/* tokens += G @ matrix, for one range of the hidden axis. */
static TARGET void NAME(input_product)(const void *task, int64_t part) {
    const ProductTask *t = task;
    const int64_t first = part * t->part_size, last = smaller(first + t->part_size, t->hidden);
    if (!t->hidden_major) {
        for (int64_t j = 0; j < t->width; j++) {
            NAME(fetch_column)(t, j + SOON, first, last - first);
            EACH_ENTRY(j)
                NAME(add_multiple)(t->tokens + entry->row * t->hidden + first,
                                   t->matrix + j * t->stride + first, entry->value, last - first);
        }
        return;
    }
    SCRATCH tile[TILE][PITCH];
    for (int64_t h = first, n; n = smaller(last - h, PANEL), n > 0; h += n)
        for (int64_t at = 0, m; m = smaller(t->width - at, TILE), m > 0; at += m) {
            NAME(exchange)(t->matrix + h * t->stride + at, t->stride, n, m, tile, 0);
            for (int64_t j = 0; j < m; j++) EACH_ENTRY(at + j)
                NAME(add_multiple)(t->tokens + entry->row * t->hidden + h, tile[j],
                                   entry->value, n);
        }
}

/* matrix += G.T @ tokens, for one range of the vocabulary. */
static TARGET void NAME(weight_product)(const void *task, int64_t part) {
    const ProductTask *t = task;
    const int64_t first = part * t->part_size, last = smaller(first + t->part_size, t->width);
    if (!t->hidden_major) {
        for (int64_t j = first; j < last; j++) {
            NAME(fetch_column)(t, j + SOON, 0, t->hidden);
            EACH_ENTRY(j)
                NAME(add_multiple)(t->matrix + j * t->stride, t->tokens + entry->row * t->hidden,
                                   entry->value, t->hidden);
        }
        return;
    }
    SCRATCH tile[TILE][PITCH];
    for (int64_t h = 0, n; n = smaller(t->hidden - h, PANEL), n > 0; h += n)
        for (int64_t at = first, m; m = smaller(last - at, TILE), m > 0; at += m) {
            memset(tile, 0, m * sizeof *tile);
            for (int64_t j = 0; j < m; j++) EACH_ENTRY(at + j)
                NAME(add_multiple)(tile[j], t->tokens + entry->row * t->hidden + h,
                                   entry->value, n);
            NAME(exchange)(t->matrix + h * t->stride + at, t->stride, n, m, tile, 1);
        }
}
