/* The one matrix product, which serves the logits and both gradients.
 *
 * A tile of ROWS by VECTORS registers holds the sums. Each step loads one row of B as vectors, and
 * broadcasts ROWS numbers of A, which may therefore have any strides. */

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

/* ROWS by `vectors` of the product, from one panel of B. It grants a wish every PACE steps.
 * If it `packs`, A is turned, and it leaves what it reads of A in the worker's strip. */
INLINE void NAME(register_tile)(int vectors, int packs, Worker *w, const Product *p,
                                int64_t panel) {
    floats sums[ROWS][VECTORS];
    UNROLLED (int i = 0; i < ROWS; i++) {
        UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = SPLAT(0);
        UNROLLED (int j = 0; j < vectors * LANES; j += LINE)
            __builtin_prefetch(p->out + i * p->out_stride + panel * PANEL + j, 1);
    }
    const int64_t row = (packs ? 1 : p->a.row) * sizeof(float), step = p->a.step * sizeof(float);
    const char *upper = (const char *)p->a.data, *lower = upper + 3 * row;
    const float *b = p->b + panel * p->b_panel;
    float *packed = w->strip;
    const uint64_t turns = (uint64_t)p->depth / PACE, rest = (uint64_t)p->depth % PACE;
#define ONWARD upper += step, lower += step, packed += ROWS, b += PANEL
    for (const char *const *wish = grant(w, turns), *const *end = wish + turns; wish < end; wish++)
#if LANES == 16 /* PACE of these steps, unrolled, would crowd the cache of decoded instructions */
#pragma GCC unroll 1
#else
#pragma GCC unroll 16
#endif
        for (int line = 0; line < RUN; line++)
            UNROLLED (int k = 0; k < PACE / RUN; k++, ONWARD) {
                OPAQUE(upper);
                OPAQUE(lower);
                if (k == 0) __builtin_prefetch(*wish + line * 64, 0, 2);
                if (packs) __builtin_prefetch(lower + 8 * step + 2 * sizeof(float));
                UNROLLED (int j = 0; j < vectors * LANES; j += LINE)
                    __builtin_prefetch(b + 256 + j);
                NAME(step)(vectors, sums, upper, lower, row, b);
                if (packs) memcpy(packed, upper, ROWS * sizeof(float));
            }
    _Pragma("GCC unroll 1")
    for (int k = rest; k > 0; k--, ONWARD) {
        OPAQUE(k);
        NAME(step)(vectors, sums, upper, lower, row, b);
        if (packs) memcpy(packed, upper, ROWS * sizeof(float));
    }
    OPAQUE(p);
    float *out = p->out + panel * PANEL;
    const int64_t out_stride = p->out_stride, add = p->add;
    UNROLLED (int i = 0; i < ROWS; i++, out += out_stride) {
        OPAQUE(out);
        if (add) UNROLLED (int j = 0; j < vectors; j++) sums[i][j] += AT(out + j * LANES);
        UNROLLED (int j = 0; j < vectors; j++) AT(out + j * LANES) = sums[i][j];
    }
}

/* ROWS by `vectors` of the product, tile by tile. It is a function of its own, so that the loops
 * around it take none of its registers. */
NEVER_INLINE TARGET void NAME(strip)(Worker *w, int64_t vectors, Product *p) {
    int64_t panel = 0;
    if (p->a.row == 1 && vectors > VECTORS) { /* a turned A takes a cache line for each step */
        NAME(register_tile)(VECTORS, 1, w, p, panel++);
        vectors -= VECTORS, p->a = (Strided){w->strip, 1, ROWS};
    }
    for (; vectors >= VECTORS; vectors -= VECTORS) {
        const int64_t left = vectors / VECTORS; /* the last tiles fetch the next strip's rows */
        for (int64_t k = 0; p->a.step == 1 && left <= ROWS && k < p->depth; k += LINE)
            __builtin_prefetch(p->a.data + (2 * ROWS - left) * p->a.row + k, 0, 2);
        NAME(register_tile)(VECTORS, 0, w, p, panel++);
    }
    UNROLLED (int rest = 1; rest < VECTORS; rest++)
        if (vectors == rest) NAME(register_tile)(rest, 0, w, p, panel);
}

/* out = A B, or out += A B, for at most GROUP columns and a `depth` of at most DEEP. B is cut into
 * panels of [depth, PANEL], `b_panel` apart, which a tile reads in one run. A strip that does not
 * fill its rows or its vectors goes through copies. */
static TARGET void NAME(multiply)(Worker *w, Region out, Strided a, const float *b,
                                  int64_t b_panel, int64_t depth, int add) {
    float edge_of_a[ROWS][DEEP], edge[ROWS][GROUP];
    close_wishes(w);
    EACH(i, m, 0, out.rows, ROWS) {
        float *place = (float *)out.data + i * out.stride;
        Strided strip = {a.data + i * a.row, a.row, a.step};
        if (m < ROWS) {
            for (int64_t row = 0; row < ROWS; row++)
                for (int64_t k = 0; k < depth; k++)
                    edge_of_a[row][k] = row < m ? strip.data[row * a.row + k * a.step] : 0;
            strip = (Strided){*edge_of_a, DEEP, 1};
        }
        Product p = {place, out.stride, strip, b, b_panel, depth, add};
        const int whole = m == ROWS && out.columns % LANES == 0;
        if (!whole) p.out = *edge, p.out_stride = GROUP, p.add = 0;
        NAME(strip)(w, pieces(out.columns, LANES), &p);
        for (int64_t row = 0; !whole && row < m; row++, place += out.stride)
            for (int64_t k = 0; k < out.columns; k++)
                place[k] = edge[row][k] + (add ? place[k] : 0);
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
