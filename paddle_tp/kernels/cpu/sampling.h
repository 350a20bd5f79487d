/* The row passes of the sampled gradient. passes.h includes this once for each instruction set.
 *
 * With e = exp(s - max), an entry is kept with probability min(e, cut) / cut. Lay those lengths end
 * to end, and mark every `cut` from a random offset on: the entries under a mark are the sample. */

INLINE floats NAME(length)(floats e, float cut) { return SELECT(e < SPLAT(cut), e, SPLAT(cut)); }

/* How many entries the row keeps on average. The random offset takes no part. */
static TARGET void NAME(expected_count)(const void *task, int64_t row) {
    const SampleTask *t = task;
    const Logits *logits = &t->gradient.logits;
    SCRATCH s[BLOCK], slope[BLOCK];
    const float top = t->gradient.max[row], cut = t->cut[row];
    double length = 0;
    EACH_BLOCK(logits) {
        NAME(load)(logits, row, at, n, s, slope);
        floats lengths = {0};
        EACH_VECTOR lengths += NAME(length)(NAME(exp)(AT(s + j) - top), cut);
        length += NAME(lane_sum)(lengths);
    }
    t->count[row] = length / cut;
}

INLINE float NAME(group_length)(const float *e, float cut) {
    floats lengths = NAME(length)(AT(e), cut);
    for (int j = LANES; j < GROUP; j += LANES) lengths += NAME(length)(AT(e + j), cut);
    quad sum = {0};
    for (int j = 0; j < LANES; j += 4)
        sum += (quad){lengths[j], lengths[j + 1], lengths[j + 2], lengths[j + 3]};
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* Sets the row's bits in `kept`, and packs those entries' gradients into the start of the row.
 * A block is read before any of it is written, so the values never overtake the logits. */
static TARGET void NAME(sample)(const void *task, int64_t row) {
    const SampleTask *t = task;
    const GradientTask *g = &t->gradient;
    const Logits *logits = &g->logits;
    SCRATCH s[BLOCK], slope[BLOCK], e[BLOCK];
    const float top = g->max[row], cut = t->cut[row], cooling = 1 / logits->temperature;
    float *values = logits->raw + row * logits->stride;
    uint32_t *kept = t->kept + row * groups_of(logits->width);
    double gap = (1 - t->offsets[row]) * cut; /* to the next mark, always in (0, cut] */
    EACH_BLOCK(logits) {
        NAME(load)(logits, row, at, n, s, slope);
        EACH_VECTOR {
            FETCH_AHEAD(logits);
            AT(e + j) = NAME(exp)(AT(s + j) - top);
        }
        for (int64_t j = n; j % GROUP; j++) e[j] = 0;
        const int64_t label = g->labels[row] - at;
        for (int64_t first = 0; first < n; first += GROUP) {
            uint32_t bits = 0;
            if (label >= first && label < smaller(first + GROUP, n)) bits = 1u << (label - first);
            /* Most groups lie between two marks. One with an e >= cut is too long for that. */
            const float length = NAME(group_length)(e + first, cut);
            if (!bits && length < gap) {
                gap -= length;
            } else {
                for (int i = 0; i < GROUP; i++) {
                    if (e[first + i] >= cut || first + i == label) {
                        bits |= (uint32_t)(first + i < n) << i;
                    } else if ((gap -= e[first + i]) <= 0) {
                        gap += cut;
                        bits |= 1u << i;
                    }
                }
            }
            *kept++ = bits;
            for (; bits; bits &= bits - 1) {
                const int64_t j = first + __builtin_ctz(bits);
                float factor = g->exp[row];
                if (g->moment && e[j] > 0) factor += g->moment[row] * (s[j] - top);
                float value = j == label ? e[j] * factor + g->label[row]
                                         : (e[j] > cut ? e[j] : cut) * factor;
                *values++ = (logits->softcap > 0 ? value * slope[j] : value) * cooling;
            }
        }
    }
}
