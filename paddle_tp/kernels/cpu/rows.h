/* The softmax's arithmetic, on one tile: a block of vocabulary entries by LANES tokens.
 *
 * A tile stays in the L1 cache. Each option is a loop of its own over it, so one that is off costs
 * nothing. */

#define EACH_ENTRY for (int64_t j = 0; j < tile.n; j++)
#define OF_TILE(results) AT((results) + tile.v / BLOCK * t->token_pitch + tile.c)
#define TILE_NUMBER (tile.v / BLOCK * pieces(t->tokens, LANES) + tile.c / LANES)
#define EACH_MARK                                                  \
    for (Entry *mark = t->marks + t->mark_starts[TILE_NUMBER];     \
         mark < t->marks + t->mark_starts[TILE_NUMBER + 1]; mark++)
#define AT_ENTRY(array, entry) (array)[(entry)->column - tile.v][(entry)->token - tile.c]

/* Adds in pairs, over the terms themselves. In sequence, small ones would vanish behind a large. */
INLINE floats NAME(tile_sum)(Tile tile, floats *terms) {
    for (int64_t n = tile.n; n > 1; n -= n / 2)
        for (int64_t j = 0; j < n / 2; j++) terms[j] += terms[j + n - n / 2];
    return terms[0];
}

/* A tile's place among raw logits that are [C, W]. */
INLINE Region NAME(outside)(const Task *t, const Logits *logits, Tile tile) {
    return region(logits->raw + tile.c * logits->stride + tile.v,
                  smaller(t->tokens - tile.c, LANES), tile.n, logits->stride);
}

/* For a pass with no product to grant its wishes: fetches the same tokens' next block. */
INLINE void NAME(fetch_next_tile)(const Logits *logits, Tile tile) {
    const int64_t stride = logits->stride, v = tile.v + BLOCK;
    if (logits->vocab_last)
        for (int64_t c = tile.c; c < tile.c + LANES; c++)
            for (int64_t j = 0; j < BLOCK; j += LINE)
                __builtin_prefetch(logits->raw + c * stride + v + j, 0, 2);
    else /* a run of lines, as long as the tile, so that memory is read in order */
        for (int64_t j = 0; j < BLOCK * LANES; j += LINE)
            __builtin_prefetch(logits->raw + v * stride + tile.c * BLOCK + j, 0, 2);
}

/* Fills `s` with the scores, and with a softcap, `slope` with the derivative of its tanh. */
static TARGET void NAME(scores)(const Task *t, const Logits *logits, Tile tile,
                                floats *restrict s, floats *restrict slope) {
    if (logits->vocab_last) {
        const Region from = NAME(outside)(t, logits, tile);
        if (from.rows < LANES) EACH_ENTRY s[j] = SPLAT(0);
        NAME(transpose)((float *)s, LANES, from);
    } else {
        const float *raw = logits->raw + tile.v * logits->stride + tile.c;
        const int64_t stride = logits->stride;
        EACH_ENTRY s[j] = AT(raw + j * stride);
    }
    const float *bias = logits->bias;
    if (bias) EACH_ENTRY s[j] += bias[tile.v + j];
    if (logits->softcap > 0) {
        const float inward = 1 / logits->softcap, outward = logits->softcap / logits->temperature;
        EACH_ENTRY {
            const floats capped = NAME(tanh)(s[j] * inward, slope + j) * outward;
            s[j] = SELECT(s[j] == SPLAT(-INFINITY), s[j], capped); /* ruled out, it stays out */
        }
    } else if (logits->temperature != 1) {
        const float factor = 1 / logits->temperature;
        EACH_ENTRY s[j] *= factor;
    }
}

/* Turns the scores' gradient into the raw logits'. */
INLINE void NAME(untransform)(const Logits *logits, Tile tile, floats *g, const floats *slope) {
    if (logits->softcap > 0) EACH_ENTRY g[j] *= slope[j];
    if (logits->temperature != 1) {
        const float factor = 1 / logits->temperature;
        EACH_ENTRY g[j] *= factor;
    }
}

static TARGET void NAME(tile_statistics)(const Task *t, Tile tile) {
    TILE s[BLOCK], slope[BLOCK];
    NAME(scores)(t, &t->logits, tile, s, slope);
    if (t->block_total) {
        floats total = {0};
        if (t->class_weight)
            EACH_ENTRY total += s[j] * t->class_weight[tile.v + j];
        else
            EACH_ENTRY total += s[j];
        OF_TILE(t->block_total) = total;
    }
    EACH_MARK {
        mark->value = AT_ENTRY(s, mark);
        if (t->marks_are_picks) AT_ENTRY(s, mark) = -INFINITY;
    }
    /* Two maxima, from both ends, so that neither comparison waits for the other. */
    floats top = SPLAT(-INFINITY), other = top;
    for (int64_t j = 0; 2 * j < tile.n; j++) {
        top = NAME(larger)(s[j], top);
        other = NAME(larger)(s[tile.n - 1 - j], other);
    }
    OF_TILE(t->block_max) = top = NAME(larger)(other, top);
    if (t->block_argmax) {
        floats first = {0};
        for (int32_t j = tile.n - 1; j >= 0; j--) first = SELECT(s[j] == top, SPLAT(j), first);
        OF_TILE(t->block_argmax) = first;
    }
    const floats shift = KEEP(top > SPLAT(-INFINITY), top);
    floats *const e = slope;
    const Logits z = t->logits;
    EACH_ENTRY {
        e[j] = NAME(exp)(s[j] - shift);
        if (z.kept_max) AT(z.raw + (tile.v + j) * z.stride + tile.c) = e[j];
    }
    if (t->block_moment) {
        EACH_ENTRY s[j] = NAME(weighted)(e[j], s[j] - shift);
        OF_TILE(t->block_moment) = NAME(tile_sum)(tile, s);
    }
    OF_TILE(t->block_sum) = NAME(tile_sum)(tile, e);
}

/* Fills `e` with exp(score - max) * scale. Unless the forward pass has kept its exponentials, that
 * takes the `scores`, which stay in `s` and `slope`. */
INLINE void NAME(exponentials)(const Task *t, Tile tile, floats scale, floats *restrict e,
                               floats *restrict s, floats *restrict slope) {
    const Logits z = t->logits;
    const floats top = AT(z.max + tile.c);
    if (z.kept_max) {
        const floats factor = NAME(exp)(OF_TILE(z.kept_max) - top), both = factor * scale;
        const floats least = expf(TINY) / factor;
        EACH_ENTRY {
            const floats kept = AT(z.raw + (tile.v + j) * z.stride + tile.c);
            e[j] = KEEP(~(kept < least), kept) * both;
        }
    } else {
        NAME(scores)(t, &z, tile, s, slope);
        EACH_ENTRY e[j] = NAME(exp)(s[j] - top) * scale;
    }
}

static TARGET void NAME(softmax_gradient)(const Task *t, Tile tile, floats *restrict g) {
    TILE s[BLOCK], slope[BLOCK];
    const floats top = AT(t->logits.max + tile.c), scale = AT(t->scale + tile.c);
    if (t->moment) {
        const floats moment = AT(t->moment + tile.c);
        NAME(exponentials)(t, tile, SPLAT(1), g, s, slope);
        EACH_ENTRY g[j] = NAME(weighted)(g[j], (s[j] - top) * moment + scale);
    } else {
        NAME(exponentials)(t, tile, scale, g, s, slope);
    }
    if (t->total) {
        const floats total = AT(t->total + tile.c);
        if (t->class_weight)
            EACH_ENTRY g[j] += total * t->class_weight[tile.v + j];
        else
            EACH_ENTRY g[j] += total;
    }
    EACH_MARK AT_ENTRY(g, mark) = mark->value + (t->marks_are_picks ? 0 : AT_ENTRY(g, mark));
    NAME(untransform)(&t->logits, tile, g, slope);
}

INLINE void NAME(log_probs)(const Task *t, const Logits *logits, Tile tile, floats *s,
                            floats *slope) {
    const floats top = AT(logits->max + tile.c), log_sum = AT(logits->log_sum + tile.c);
    NAME(scores)(t, logits, tile, s, slope);
    EACH_ENTRY s[j] = s[j] - top - log_sum;
}

/* log r, as kernels/interface.py defines it; the mixture is written into `scratch`. */
INLINE const floats *NAME(log_reference)(double share, Tile tile, const floats *log_p,
                                         const floats *log_q, floats *scratch) {
    if (share == 1) return log_p;
    if (share == 0) return log_q;
    const float of_q = log(share), of_p = log1p(-share);
    EACH_ENTRY scratch[j] = NAME(log_add_exp)(log_q[j] + of_q, log_p[j] + of_p);
    return scratch;
}

INLINE floats NAME(kl)(Tile tile, const floats *log_p, const floats *log_r) {
    TILE terms[BLOCK];
    EACH_ENTRY terms[j] = NAME(weighted)(NAME(exp)(log_p[j]), log_p[j] - log_r[j]);
    return NAME(tile_sum)(tile, terms);
}

static TARGET void NAME(tile_divergence)(const Task *t, Tile tile) {
    TILE log_p[BLOCK], log_q[BLOCK], scratch[BLOCK];
    NAME(log_probs)(t, &t->logits, tile, log_p, scratch);
    NAME(log_probs)(t, &t->teacher, tile, log_q, scratch);
    const floats *log_r = NAME(log_reference)(t->share, tile, log_p, log_q, scratch);
    if (t->share > 0) OF_TILE(t->block_teacher_term) = NAME(kl)(tile, log_q, log_r);
    if (t->share < 1) OF_TILE(t->block_student_term) = NAME(kl)(tile, log_p, log_r);
}

static TARGET void NAME(divergence_gradient)(const Task *t, Tile tile, floats *restrict g) {
    TILE log_p[BLOCK], log_q[BLOCK], slope[BLOCK];
    NAME(log_probs)(t, &t->logits, tile, log_p, slope);
    NAME(log_probs)(t, &t->teacher, tile, log_q, g);
    floats scale = AT(t->scale + tile.c);
    if (t->share == 1) {
        EACH_ENTRY g[j] = (NAME(exp)(log_p[j]) - NAME(exp)(log_q[j])) * scale;
    } else {
        const floats *log_r = NAME(log_reference)(t->share, tile, log_p, log_q, g);
        const floats mean = AT(t->student_term + tile.c);
        scale *= (float)(1 - t->share);
        EACH_ENTRY g[j] = NAME(weighted)(NAME(exp)(log_p[j]), log_p[j] - log_r[j] - mean) * scale;
    }
    NAME(untransform)(&t->logits, tile, g, slope);
}
