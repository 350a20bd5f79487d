/* The one matrix product, which serves the logits and both gradients.
 *
 * A tile of ROWS by VECTORS registers holds the sums. Each step loads one row of B as vectors, and
 * broadcasts ROWS numbers of A, which may therefore have any strides. */

#define ROWS 6
#define PANEL (VECTORS * LANES)
#define PACE 4 /* steps between two prefetches */
#define UNROLLED _Pragma("GCC unroll 16") for

#ifndef MULTIPLY_TYPES
#define MULTIPLY_TYPES
/* a[i][k] is data[i * row + k * step]. */
typedef struct {
    const float *data;
    int64_t row, step;
} Strided;

static inline Strided transposed(Strided a) { return (Strided){a.data, a.step, a.row}; }
#endif

INLINE void NAME(step)(int vectors, floats sums[ROWS][VECTORS], const float *a,
                       const int64_t rows[ROWS], const float *b) {
    UNROLLED (int i = 0; i < ROWS; i++)
        UNROLLED (int j = 0; j < vectors; j++)
            sums[i][j] = FMA(SPLAT(a[rows[i]]), AT(b + j * LANES), sums[i][j]);
}

/* Always writes ROWS rows of `out`. Those beyond `m` repeat the last one. */
INLINE void NAME(register_tile)(int vectors, Worker *w, float *out, int64_t out_stride, Strided a,
                                int64_t m, const float *b, int64_t b_stride, int64_t depth,
                                int add) {
    floats sums[ROWS][VECTORS];
    int64_t rows[ROWS], granted = w->granted;
    UNROLLED (int i = 0; i < ROWS; i++) {
        rows[i] = smaller(i, m - 1) * a.row;
        UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = SPLAT(0);
    }
    for (uint64_t turn = 0; turn < (uint64_t)depth / PACE; turn++) {
        granted = grant(w, granted);
        if (turn < ROWS * VECTORS)
            __builtin_prefetch(out + turn / VECTORS * out_stride + turn % VECTORS * LANES, 1);
        UNROLLED (int k = 0; k < PACE; k++, a.data += a.step, b += b_stride) {
            __builtin_prefetch(a.data + 8 * a.step + ROWS - 1);
            NAME(step)(vectors, sums, a.data, rows, b);
        }
    }
    for (int k = 0; k < depth % PACE; k++, a.data += a.step, b += b_stride)
        NAME(step)(vectors, sums, a.data, rows, b);
    UNROLLED (int i = 0; i < ROWS; i++)
        UNROLLED (int j = 0; j < vectors; j++) {
            float *place = out + i * out_stride + j * LANES;
            if (add) sums[i][j] += AT(place);
            AT(place) = sums[i][j];
        }
    w->granted = granted;
}

/* A function of its own, so that the loops around it take none of its registers. */
NEVER_INLINE TARGET void NAME(tile)(
    int vectors, Worker *w, float *out, int64_t out_stride, Strided a, int64_t m, const float *b,
    int64_t b_stride, int64_t depth, int add) {
#define WITH(count)                          \
    if (count <= VECTORS && vectors == count) \
    NAME(register_tile)(smaller(count, VECTORS), w, out, out_stride, a, m, b, b_stride, depth, add)
    WITH(1);
    WITH(2);
    WITH(3);
    WITH(4);
}

/* out = A B, or out += A B. B has `depth` rows, which must be readable up to a whole vector. */
static TARGET void NAME(multiply)(Worker *w, Region out, Strided a, const float *b,
                                  int64_t b_stride, int64_t depth, int add) {
    EACH(i, m, 0, out.rows, ROWS) {
        const Strided strip = {a.data + i * a.row, a.row, a.step};
        EACH(j, n, 0, out.columns, PANEL) {
            float *place = (float *)out.data + i * out.stride + j, edge[ROWS][PANEL];
            const int vectors = pieces(n, LANES);
            if (m == ROWS && n % LANES == 0) {
                NAME(tile)(vectors, w, place, out.stride, strip, m, b + j, b_stride, depth, add);
                continue;
            }
            NAME(tile)(vectors, w, *edge, PANEL, strip, m, b + j, b_stride, depth, 0);
            for (int64_t row = 0; row < m; row++, place += out.stride)
                for (int64_t k = 0; k < n; k++) place[k] = edge[row][k] + (add ? place[k] : 0);
        }
    }
    forget_wishes(w);
}

/* Widens a cell of the weight into the worker's, where its rows cannot share a cache set.
 * The result's rows are vocabulary entries. */
static TARGET Strided NAME(copy_cell)(Worker *w, const Matrix *m, Region cell) {
    for (int64_t i = 0; i < cell.rows; i++)
        widen(w->cell + i * PITCH(SLAB), cell.data + i * cell.stride * cell.item, cell.columns,
              m->dtype);
    const Strided copy = {w->cell, PITCH(SLAB), 1};
    return m->vocab_last ? transposed(copy) : copy;
}
