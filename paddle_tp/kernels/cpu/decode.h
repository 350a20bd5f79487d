/* The logits of a few tokens, as [C, W]. They would leave most of a vector's lanes empty, and
 * their time is that of reading the weight. So the weight's rows stream past, several at once.
 * Those rows lie far apart, since a core reads memory fastest in a few long runs. */

#define STREAMS 4
#define SEGMENT 8192 /* numbers of a row at a time; the worker's cell holds STREAMS of these */
#define CHAIN 32     /* additions into a subtotal, since a long chain of them loses digits */

/* out[i * gap] += rows[i] . x */
INLINE void NAME(add_dots)(float *out, const float *rows[STREAMS], int64_t count, int64_t gap,
                           const float *x, int64_t n) {
    floats sums[STREAMS] = {0};
    const int64_t whole = n / LANES * LANES;
    EACH(from, length, 0, whole, CHAIN * LANES) {
        floats subtotals[STREAMS] = {0};
        for (int64_t k = from; k < from + length; k += LANES)
            UNROLLED (int i = 0; i < STREAMS; i++)
                subtotals[i] = FMA(AT(rows[i] + k), AT(x + k), subtotals[i]);
        UNROLLED (int i = 0; i < STREAMS; i++) sums[i] += subtotals[i];
    }
    UNROLLED (int i = 0; i < STREAMS; i++) {
        double sum = NAME(lane_sum)(sums[i]);
        for (int64_t j = whole; j < n; j++) sum += rows[i][j] * x[j];
        if (i < count) out[i * gap] += sum;
    }
}

/* out += the sum of x[i * gap] * rows[i] */
INLINE void NAME(add_multiples)(float *restrict out, const float *rows[STREAMS], int64_t count,
                                int64_t gap, const float *x, int64_t n) {
    floats factors[STREAMS];
    UNROLLED (int i = 0; i < STREAMS; i++) factors[i] = SPLAT(i < count ? x[i * gap] : 0);
    int64_t k = 0;
    for (; count == STREAMS && k + LANES <= n; k += LANES) {
        floats sum = {0};
        UNROLLED (int i = 0; i < STREAMS; i++) sum = FMA(AT(rows[i] + k), factors[i], sum);
        AT(out + k) += sum;
    }
    for (int i = 0; i < count; i++)
        for (int64_t j = k; j < n; j++) out[j] += rows[i][j] * x[i * gap];
}

INLINE void NAME(carry)(float *restrict totals, float *restrict subtotals, int64_t n) {
    for (int64_t j = 0; j < n; j++) totals[j] += subtotals[j], subtotals[j] = 0;
}

/* Adds to raw logits that start as zeros. */
static TARGET void NAME(few_logits)(const Task *t, Worker *w, int64_t part) {
    const Matrix *m = &t->weight;
    const int64_t vocab[2] = {part_start(t, part, t->width, BLOCK),
                              part_start(t, part + 1, t->width, BLOCK)};
    const int64_t hidden[2] = {0, t->hidden};
    const int64_t *down = m->vocab_last ? hidden : vocab, *along = m->vocab_last ? vocab : hidden;
    const int64_t gap = pieces(down[1] - down[0], STREAMS), last = down[0] + gap;
    for (int64_t row = down[0]; row < last; row++) EACH(column, n, along[0], along[1], SEGMENT) {
        const int64_t count = pieces(down[1] - row, gap);
        const float *rows[STREAMS];
        for (int i = 0; i < STREAMS; i++) {
            const int64_t own = row + smaller(i, count - 1) * gap;
            const char *from = m->data + (own * m->stride + column) * item_size(m);
            if (m->dtype != FLOAT32) widen(w->cell + i * PITCH(SEGMENT), from, n, m->dtype);
            rows[i] = m->dtype == FLOAT32 ? (const float *)from : w->cell + i * PITCH(SEGMENT);
        }
        for (int64_t c = 0; c < t->tokens; c++) {
            float *out = t->logits.raw + c * t->logits.stride;
            const float *x = t->x + c * t->x_pitch;
            if (m->vocab_last) {
                float *subtotals = t->subtotals + c * t->width + column;
                NAME(add_multiples)(subtotals, rows, count, gap, x + row, n);
                if ((last - 1 - row) % CHAIN == 0) NAME(carry)(out + column, subtotals, n);
            } else {
                NAME(add_dots)(out + row, rows, count, gap, x + column, n);
            }
        }
    }
}
