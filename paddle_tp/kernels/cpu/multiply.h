/* The one matrix product, which serves the logits and both gradients.
 *
 * A tile of ROWS by VECTORS registers holds the sums. Each step loads one row of B as vectors, and
 * broadcasts ROWS numbers of A, which may therefore have any strides. */

#define ROWS 6
#define PANEL (VECTORS * LANES)
#define UNROLLED _Pragma("GCC unroll 16") for
static const int NAME(panel) = PANEL;
/* Hides a value's history. GCC would else keep a pointer for each address, and spill registers. */
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

INLINE void NAME(accumulate)(floats *sum, floats a, floats b) {
#if LANES == 8 || (LANES == 16 && !defined(EMULATE_AVX512))
    /* Given the choice of an FMA's three forms, GCC moves the sums from register to register. */
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    *sum = FMA(a, b, *sum);
#endif
}

/* One step along the sum, for A's upper and lower three rows, which are `row` bytes apart. */
INLINE void NAME(step)(int vectors, floats sums[ROWS][VECTORS], const char *upper,
                       const char *lower, int64_t row, const float *b) {
    UNROLLED (int i = 0; i < ROWS; i++) {
        const floats a = SPLAT(*(const float *)((i < 3 ? upper : lower) + i % 3 * row));
        UNROLLED (int j = 0; j < vectors; j++)
            NAME(accumulate)(&sums[i][j], a, AT(b + j * LANES));
    }
}

/* ROWS by `vectors` of the product. It takes one of `wishes` every PACE steps. */
INLINE void NAME(register_tile)(int vectors, const Product *p, const char *const *wishes) {
    floats sums[ROWS][VECTORS];
    UNROLLED (int i = 0; i < ROWS; i++)
        UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = SPLAT(0);
    const int64_t row = p->a.row * sizeof(float), step = p->a.step * sizeof(float);
    const char *upper = (const char *)p->a.data, *lower = upper + 3 * row;
    const float *b = p->b;
    for (const char *const *end = wishes + p->depth / PACE; wishes < end; wishes++) {
        __builtin_prefetch(*wishes, 0, 2);
        UNROLLED (int k = 0; k < PACE; k++, upper += step, lower += step, b += PANEL) {
            OPAQUE(upper);
            OPAQUE(lower);
            __builtin_prefetch(lower + 8 * step + 2 * sizeof(float)); /* for an A that is turned */
            UNROLLED (int j = 0; j < vectors * LANES; j += LINE)
                __builtin_prefetch(b + 4 * PANEL + j);
            NAME(step)(vectors, sums, upper, lower, row, b);
        }
    }
    _Pragma("GCC unroll 1")
    for (int k = p->depth % PACE; k > 0; k--, upper += step, lower += step, b += PANEL) {
        OPAQUE(k);
        NAME(step)(vectors, sums, upper, lower, row, b);
    }
    OPAQUE(p);
    float *out = p->out;
    const int64_t out_stride = p->out_stride;
    if (p->add)
        UNROLLED (int i = 0; i < ROWS; i++)
            UNROLLED (int j = 0; j < vectors; j++)
                sums[i][j] += AT(out + i * out_stride + j * LANES);
    UNROLLED (int i = 0; i < ROWS; i++, out += out_stride) {
        OPAQUE(out);
        UNROLLED (int j = 0; j < vectors; j++) AT(out + j * LANES) = sums[i][j];
    }
}

/* A function of its own, so that the loops around it take none of its registers. */
NEVER_INLINE TARGET void NAME(tile)(int vectors, const Product *p, const char *const *wishes) {
    if (vectors == VECTORS) NAME(register_tile)(VECTORS, p, wishes);
    else if (vectors == 1) NAME(register_tile)(1, p, wishes);
#if VECTORS == 4
    else if (vectors == 2) NAME(register_tile)(2, p, wishes);
    else NAME(register_tile)(3, p, wishes);
#endif
}

/* out = A B, or out += A B, for a `depth` of at most GROUP. B is cut into panels of [depth, PANEL],
 * `b_panel` apart, which a tile reads in one run. Tiles at an edge go through copies. */
static TARGET void NAME(multiply)(Worker *w, Region out, Strided a, const float *b,
                                  int64_t b_panel, int64_t depth, int add) {
    float edge_of_a[ROWS][GROUP], edge[ROWS][PANEL];
    close_wishes(w);
    EACH(i, m, 0, out.rows, ROWS) {
        Strided strip = {a.data + i * a.row, a.row, a.step};
        if (m < ROWS) {
            for (int64_t row = 0; row < ROWS; row++)
                for (int64_t k = 0; k < depth; k++)
                    edge_of_a[row][k] = row < m ? strip.data[row * a.row + k * a.step] : 0;
            strip = (Strided){*edge_of_a, GROUP, 1};
        }
        EACH(j, n, 0, out.columns, PANEL) {
            float *place = (float *)out.data + i * out.stride + j;
            const int whole = m == ROWS && n % LANES == 0;
            Product p = {place, out.stride, strip, b + j / PANEL * b_panel, depth, add};
            if (!whole) p.out = *edge, p.out_stride = PANEL, p.add = 0;
            UNROLLED (int row = 0; row < ROWS; row++)
                UNROLLED (int k = 0; k < PANEL; k += LINE)
                    __builtin_prefetch(place + row * out.stride + k, 1);
            NAME(tile)(pieces(n, LANES), &p, grant(w, depth / PACE));
            for (int64_t row = 0; !whole && row < m; row++, place += out.stride)
                for (int64_t k = 0; k < n; k++) place[k] = edge[row][k] + (add ? place[k] : 0);
        }
    }
    forget_wishes(w);
}

/* Widens a cell of the weight into the worker's, where its rows cannot share a cache set.
 * The result's rows are vocabulary entries. */
static TARGET Strided NAME(copy_cell)(Worker *w, const Matrix *m, Region cell) {
    const int64_t stride = cell.stride * cell.item;
    for (int64_t i = 0; i < cell.rows; i++) {
        const char *row = cell.data + i * stride;
        for (int64_t j = 0; j < cell.columns * cell.item; j += 64)
            __builtin_prefetch(row + 4 * stride + j);
        widen(w->cell + i * PITCH(SLAB), row, cell.columns, m->dtype);
    }
    const Strided copy = {w->cell, PITCH(SLAB), 1};
    return m->vocab_last ? transposed(copy) : copy;
}

/* A cell as the A of a product, whose rows are vocabulary entries, or else hidden units. It is read
 * where it lies, unless it must be widened, or its columns would fall into few cache sets. */
INLINE Strided NAME(operand)(Worker *w, const Matrix *m, Region cell, int of_entries) {
    const int along_rows = of_entries != m->vocab_last;
    if (m->dtype != FLOAT32 || (!along_rows && cell.stride % (8 * LINE) == 0)) {
        const Strided copy = NAME(copy_cell)(w, m, cell);
        return of_entries ? copy : transposed(copy);
    }
    const Strided stored = {(const float *)cell.data, cell.stride, 1};
    return along_rows ? stored : transposed(stored);
}
