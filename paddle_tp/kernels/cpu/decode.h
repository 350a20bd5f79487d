/* The logits of a few tokens, as [C, W]. They would leave most of a vector's lanes empty, and
 * their time is that of reading the weight. So the weight's rows stream past, several at once.
 * Those rows lie far apart, since a core reads memory fastest in a few long runs. */

#define STREAMS 4
#define XEON_STREAMS 16 /* a Xeon reads a weight that is [H, W] faster in this many */
#define ZEN_STREAMS 2   /* and a Zen one that is [W, H] in this many, without prefetching */
#define BUFFERED 32768  /* numbers of all streams at a time; the worker's cell holds them */
#define CHAIN 32        /* additions into a subtotal, since a long chain of them loses digits */
#define FAR 256         /* floats between a load and its prefetch */

/* out[i * gap] += rows[i] . x */
INLINE void NAME(add_dots)(int streams, float *out, const float **rows, int64_t count, int64_t gap,
                           const float *x, int64_t n) {
    floats sums[STREAMS] = {0};
    const int64_t whole = n / LANES * LANES;
    EACH(from, length, 0, whole, CHAIN * LANES) {
        floats subtotals[STREAMS] = {0};
        for (int64_t k = from; k < from + length; k += LANES)
            UNROLLED (int i = 0; i < streams; i++) {
                if (streams != ZEN_STREAMS) __builtin_prefetch(rows[i] + k + FAR);
                subtotals[i] = FMA(AT(rows[i] + k), AT(x + k), subtotals[i]);
            }
        UNROLLED (int i = 0; i < streams; i++) sums[i] += subtotals[i];
    }
    UNROLLED (int i = 0; i < streams; i++) {
        double sum = NAME(lane_sum)(sums[i]);
        for (int64_t j = whole; j < n; j++) sum += rows[i][j] * x[j];
        if (i < count) out[i * gap] += sum;
    }
}

/* out += the sum of x[i * gap] * rows[i] */
INLINE void NAME(add_multiples)(int streams, float *restrict out, const float **rows, int64_t count,
                                int64_t gap, const float *x, int64_t n) {
    floats factors[XEON_STREAMS];
    UNROLLED (int i = 0; i < streams; i++) factors[i] = SPLAT(i < count ? x[i * gap] : 0);
    int64_t k = 0;
    for (; count == streams && k + LANES <= n; k += LANES) {
        floats sum = {0};
        UNROLLED (int i = 0; i < streams; i++) sum = FMA(AT(rows[i] + k), factors[i], sum);
        AT(out + k) += sum;
    }
    for (int i = 0; i < count; i++)
        for (int64_t j = k; j < n; j++) out[j] += rows[i][j] * x[i * gap];
}

INLINE void NAME(carry)(float *restrict totals, float *restrict subtotals, int64_t n) {
    for (int64_t j = 0; j < n; j++) totals[j] += subtotals[j], subtotals[j] = 0;
}

INLINE void NAME(stream_weight)(int streams, const Task *t, Worker *w, int64_t part) {
    const Matrix *m = &t->weight;
    const int64_t vocab[2] = {part_start(t, part, t->width, BLOCK),
                              part_start(t, part + 1, t->width, BLOCK)};
    const int64_t hidden[2] = {0, t->hidden};
    const int64_t *down = m->vocab_last ? hidden : vocab, *along = m->vocab_last ? vocab : hidden;
    const int64_t gap = pieces(down[1] - down[0], streams), last = down[0] + gap;
    const int64_t segment = BUFFERED / streams;
    for (int64_t row = down[0]; row < last; row++) EACH(column, n, along[0], along[1], segment) {
        const int64_t count = pieces(down[1] - row, gap);
        const float *rows[XEON_STREAMS];
        for (int i = 0; i < streams; i++) {
            const int64_t own = row + smaller(i, count - 1) * gap;
            const char *from = m->data + (own * m->stride + column) * item_size(m);
            if (m->dtype != FLOAT32) widen(w->cell + i * PITCH(segment), from, n, m->dtype);
            rows[i] = m->dtype == FLOAT32 ? (const float *)from : w->cell + i * PITCH(segment);
        }
        for (int64_t c = 0; c < t->tokens; c++) {
            float *out = t->logits.raw + c * t->logits.stride;
            const float *x = t->x + c * t->x_pitch;
            if (m->vocab_last) {
                float *subtotals = t->subtotals + c * t->width + column;
                NAME(add_multiples)(streams, subtotals, rows, count, gap, x + row, n);
                if ((last - 1 - row) % CHAIN == 0) NAME(carry)(out + column, subtotals, n);
            } else if (streams != XEON_STREAMS) {
                NAME(add_dots)(streams, out + row, rows, count, gap, x + column, n);
            }
        }
    }
}

/* Adds to raw logits that start as zeros. */
static TARGET void NAME(few_logits)(const Task *t, Worker *w, int64_t part) {
#if LANES == 16
    if (t->weight.vocab_last && IS_INTEL) return NAME(stream_weight)(XEON_STREAMS, t, w, part);
    if (!t->weight.vocab_last && !IS_INTEL) return NAME(stream_weight)(ZEN_STREAMS, t, w, part);
#endif
    NAME(stream_weight)(STREAMS, t, w, part);
}
