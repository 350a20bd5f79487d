/* The one matrix product, which serves the logits and both gradients, in both precisions.
 *
 * A tile of ROWS by VECTORS registers holds the sums. Each step loads one row of B as vectors, and
 * broadcasts ROWS words of A, which may therefore have any strides. The loops around it, from the
 * inside out: down the rows of A, while a piece of one panel of B stays in L1; along the sum, piece
 * by piece; and across the panels. */

#define ROWS 6
#define PANEL (VECTORS * LANES)
#define PACE 16 /* steps in which a tile prefetches one RUN of lines, of each of three kinds */
static const int NAME(panel) = PANEL;
/* Hides a value's history. GCC would else keep a pointer for each address, and spill registers. */
#define OPAQUE(x) __asm__ volatile("" : "+r"(x))

/* sum += a * b. With `pairs` that is two products in each lane, which is AVX512-BF16's vdpbf16ps.
 * Other instruction sets emulate it, for the tests. */
INLINE void NAME(accumulate)(int pairs, floats *sum, floats a, floats b) {
#if NATIVE && LANES == 16
    if (pairs) __asm__("vdpbf16ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    if (pairs) {
        *sum = FMA((floats)((bits)a & 0xffff0000), (floats)((bits)b & 0xffff0000), *sum);
        *sum = FMA((floats)((bits)a << 16), (floats)((bits)b << 16), *sum);
    }
#endif
#if NATIVE /* Given the choice of an FMA's three forms, GCC moves sums from register to register. */
    if (!pairs) __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
#else
    if (!pairs) *sum = FMA(a, b, *sum);
#endif
}

/* One step along the sum, for A's upper and lower three rows, which are `row` bytes apart. */
INLINE void NAME(step)(int pairs, int vectors, floats sums[ROWS][VECTORS], const char *upper,
                       const char *lower, int64_t row, const float *b) {
    UNROLLED (int i = 0; i < ROWS; i++) {
        const char *place = (i < 3 ? upper : lower) + i % 3 * row;
        const floats a = (floats)(*(const word *)place + (bits){0});
        UNROLLED (int j = 0; j < vectors; j++)
            NAME(accumulate)(pairs, &sums[i][j], a, AT(b + j * LANES));
    }
}

/* The tile of a column from row i on. Between its multiply-adds it prefetches the next tile's
 * result, its share of the next column's B, and what the pass has wished for. */
INLINE void NAME(register_tile)(int pairs, int vectors, Worker *w, const Column *p, int64_t i) {
    floats sums[ROWS][VECTORS];
    UNROLLED (int r = 0; r < ROWS; r++)
        UNROLLED (int j = 0; j < vectors; j++) sums[r][j] = SPLAT(0);
    const int64_t row = p->a.row * sizeof(float), step = p->a.step * sizeof(float);
    const char *upper = (const char *)p->a.data + i * row, *lower = upper + 3 * row;
    /* A turn is PACE steps. It takes `shares` tiles to prefetch all of the next B. */
    const uint64_t turns = (uint64_t)p->depth / PACE, shares = PANEL * PACE / (RUN * LINE);
    float *out = p->out + i * p->out_stride;
    const float *next_out = i + ROWS < p->rows ? out + ROWS * p->out_stride : p->next_out;
    const float *b = p->b, *next_b = p->next_b + (uint64_t)i / ROWS % shares * turns * RUN * LINE;
#define ONWARD upper += step, lower += step, b += PANEL
    for (const char *const *wish = grant(w, turns), *const *end = wish + turns; wish < end;
         wish++, next_out += p->out_stride, next_b += RUN * LINE)
#if LANES == 16 /* PACE of these steps, unrolled, would crowd the cache of decoded instructions */
#pragma GCC unroll 1
#else
#pragma GCC unroll 16
#endif
        for (int line = 0; line < RUN * LINE; line += LINE)
            UNROLLED (int k = 0; k < PACE / RUN; k++, ONWARD) {
                OPAQUE(upper);
                OPAQUE(lower);
                if (k == 0) __builtin_prefetch(*wish + line * sizeof(float), 0, 2);
                if (k == 1) __builtin_prefetch(next_b + line, 0, 2);
                if (k == 2 && line < PANEL) __builtin_prefetch(next_out + line, 1);
                NAME(step)(pairs, vectors, sums, upper, lower, row, b);
            }
#pragma GCC unroll 1
    for (int k = (uint64_t)p->depth % PACE; k > 0; k--, ONWARD) { /* the steps that fill no turn */
        OPAQUE(k);
        NAME(step)(pairs, vectors, sums, upper, lower, row, b);
    }
    OPAQUE(p);
    const int64_t out_stride = p->out_stride, add = p->add;
    UNROLLED (int r = 0; r < ROWS; r++, out += out_stride) {
        OPAQUE(out);
        if (add) UNROLLED (int j = 0; j < vectors; j++) sums[r][j] += AT(out + j * LANES);
        UNROLLED (int j = 0; j < vectors; j++) AT(out + j * LANES) = sums[r][j];
    }
}

INLINE void NAME(tiles)(int pairs, int vectors, Worker *w, const Column *p) {
    if (pairs)
        for (int64_t i = 0; i < p->rows; i += ROWS) NAME(register_tile)(1, vectors, w, p, i);
    else
        for (int64_t i = 0; i < p->rows; i += ROWS) NAME(register_tile)(0, vectors, w, p, i);
}

/* Picks the tile's code for a precision and a width. This is a function of its own, so that the
 * loops around it take none of its registers. The widths are spelled out: given a loop over them,
 * Clang makes one tile of any width, whose sums then lie in memory. */
NEVER_INLINE TARGET void NAME(column)(int pairs, int64_t vectors, Worker *w, const Column *p) {
    if (vectors == 1) NAME(tiles)(pairs, 1, w, p);
    if (vectors == 2) NAME(tiles)(pairs, 2, w, p);
#if VECTORS == 4
    if (vectors == 3) NAME(tiles)(pairs, 3, w, p);
    if (vectors == 4) NAME(tiles)(pairs, 4, w, p);
#endif
}

/* A tile from row i on that does not fill its rows or its vectors goes through copies. */
static TARGET void NAME(edge_tile)(int pairs, Worker *w, const Column *p, int64_t i, int64_t rows,
                                   int64_t columns) {
    float a[SLAB][ROWS], sums[ROWS][PANEL];
    Column edge = *p;
    edge.out = *sums, edge.out_stride = PANEL, edge.rows = ROWS, edge.add = 0;
    edge.a.data += i * p->a.row;
    if (rows < ROWS) {
        memset(a, 0, p->depth * sizeof *a);
        for (int64_t r = 0; r < rows; r++)
            for (int64_t k = 0; k < p->depth; k++)
                *(word *)&a[k][r] = *(word *)&edge.a.data[r * p->a.row + k * p->a.step];
        edge.a = (Strided){*a, 1, ROWS};
    }
    NAME(column)(pairs, pieces(columns, LANES), w, &edge);
    for (int64_t r = 0; r < rows; r++) {
        float *out = p->out + (i + r) * p->out_stride;
        for (int64_t j = 0; j < columns; j++) out[j] = sums[r][j] + (p->add ? out[j] : 0);
    }
}

/* out = A B, or out += A B, for a `depth` in words. A piece of B takes at most half of L1. */
static TARGET void NAME(multiply)(const Task *t, Worker *w, Region out, Strided a, Panels b,
                                  int64_t depth, int add) {
    const int64_t piece = piece_of(depth, t->l1 / 2 / (PANEL * sizeof(float)), SLAB, PACE);
    close_wishes(w);
    EACH(j, columns, 0, out.columns, PANEL) EACH(k, steps, 0, depth, piece) {
        const float *panel = b.data + j / PANEL * b.gap;
        Column p = {
            .out = (float *)out.data + j,
            .out_stride = out.stride,
            .rows = columns % LANES ? 0 : out.rows / ROWS * ROWS,
            .a = {a.data + k * a.step, a.row, a.step},
            .b = panel + k * PANEL,
            .depth = steps,
            .add = add || k > 0,
        };
        if (k + steps < depth)
            p.next_out = p.out, p.next_b = p.b + steps * PANEL;
        else if (j + columns < out.columns)
            p.next_out = p.out + PANEL, p.next_b = panel + b.gap;
        else
            p.next_out = p.out, p.next_b = b.next;
        NAME(column)(t->pairs, columns / LANES, w, &p);
        EACH(i, rows, p.rows, out.rows, ROWS) NAME(edge_tile)(t->pairs, w, &p, i, rows, columns);
    }
}
