/* The row passes. rows.c includes this once for each instruction set.
 *
 * A row goes through in blocks that stay in the L1 cache. Each option is a loop of its own over
 * the block, so one that is off costs nothing. Blocks are summed in float and rows in double. */

#include "vector.h"

#define EACH_BLOCK(logits) \
    for (int64_t at = 0, n; n = smaller((logits)->width - at, BLOCK), n > 0; at += n)
#define EACH_VECTOR for (int64_t j = 0; j < n; j += LANES)
/* For the loops that compute most: meanwhile, memory delivers the block after next. */
#define FETCH_AHEAD(logits) \
    __builtin_prefetch((logits)->raw + row * (logits)->stride + at + 2 * BLOCK + j)

/* Fills `s` with n scores and then -inf up to a whole vector; with a softcap, `slope` too. */
INLINE void NAME(load)(const Logits *logits, int64_t row, int64_t at, int64_t n,
                       float *restrict s, float *restrict slope) {
    const float *raw = logits->raw + row * logits->stride + at;
    if (logits->bias)
        for (int64_t j = 0; j < n; j++) s[j] = raw[j] + logits->bias[at + j];
    else
        COPY(s, raw, n);
    for (int64_t j = n; j % LANES; j++) s[j] = 0;
    if (logits->softcap > 0) {
        float inward = 1 / logits->softcap, outward = logits->softcap / logits->temperature;
        EACH_VECTOR AT(s + j) = NAME(tanh)(AT(s + j) * inward, &AT(slope + j)) * outward;
    } else if (logits->temperature != 1) {
        float factor = 1 / logits->temperature;
        EACH_VECTOR AT(s + j) *= factor;
    }
    for (int64_t j = n; j % LANES; j++) s[j] = -INFINITY;
}

/* Turns the scores' gradient `g` into the raw logits' gradient, and writes it over them. */
INLINE void NAME(store)(const Logits *logits, int64_t row, int64_t at, int64_t n,
                        float *restrict g, const float *restrict slope) {
    if (logits->softcap > 0) EACH_VECTOR AT(g + j) *= AT(slope + j);
    if (logits->temperature != 1) {
        float factor = 1 / logits->temperature;
        EACH_VECTOR AT(g + j) *= factor;
    }
    COPY(logits->raw + row * logits->stride + at, g, n);
}

INLINE double NAME(block_total)(const float *s, const float *weight, int64_t n) {
    floats sum = {0};
    int64_t j = 0;
    if (weight)
        for (; j + LANES <= n; j += LANES) sum += AT(s + j) * AT(weight + j);
    else
        for (; j + LANES <= n; j += LANES) sum += AT(s + j);
    double total = NAME(lane_sum)(sum);
    for (; j < n; j++) total += weight ? s[j] * weight[j] : s[j];
    return total;
}

static TARGET void NAME(statistics)(const void *task, int64_t row) {
    const StatisticsTask *t = task;
    SCRATCH s[BLOCK], slope[BLOCK];
    float top = -INFINITY, label = 0;
    double sum = 0, total = 0, moment = 0;
    int64_t argmax = 0, column = t->labels[row];
    EACH_BLOCK(&t->logits) {
        NAME(load)(&t->logits, row, at, n, s, slope);
        if (column >= at && column < at + n) label = s[column - at];
        if (t->total)
            total += NAME(block_total)(s, t->class_weight ? t->class_weight + at : NULL, n);

        ints higher = {0};
        EACH_VECTOR higher |= AT(s + j) > SPLAT(top);
        if (NAME(lane_max)(KEEP(higher, SPLAT(1))) > 0) {
            floats tops = SPLAT(top);
            EACH_VECTOR tops = NAME(larger)(AT(s + j), tops);
            float new_top = NAME(lane_max)(tops);
            if (top > -INFINITY) {
                double drop = (double)top - new_top, factor = exp(drop);
                moment = (moment + sum * drop) * factor;
                sum *= factor;
            }
            top = new_top;
            if (t->argmax)
                for (argmax = at; s[argmax - at] != top; argmax++) {}
        }

        float shift = top > -INFINITY ? top : 0;
        floats sums = {0}, moments = {0};
        if (t->moment) {
            EACH_VECTOR {
                FETCH_AHEAD(&t->logits);
                floats d = AT(s + j) - shift, e = NAME(exp)(d);
                sums += e;
                moments += NAME(weighted)(e, d);
            }
            moment += NAME(lane_sum)(moments);
        } else {
            EACH_VECTOR {
                FETCH_AHEAD(&t->logits);
                sums += NAME(exp)(AT(s + j) - shift);
            }
        }
        sum += NAME(lane_sum)(sums);
    }
    t->max[row] = top;
    t->sum[row] = sum;
    t->label[row] = label;
    if (t->total) t->total[row] = total;
    if (t->moment) t->moment[row] = moment;
    if (t->argmax) t->argmax[row] = argmax;
}

static TARGET void NAME(gradient)(const void *task, int64_t row) {
    const GradientTask *t = task;
    SCRATCH s[BLOCK], slope[BLOCK];
    const float top = t->max[row], scale = t->exp[row];
    const int64_t column = t->labels[row];
    EACH_BLOCK(&t->logits) {
        NAME(load)(&t->logits, row, at, n, s, slope);
        if (t->moment) {
            float moment = t->moment[row];
            EACH_VECTOR {
                FETCH_AHEAD(&t->logits);
                floats d = AT(s + j) - top;
                AT(s + j) = NAME(weighted)(NAME(exp)(d), d * moment + scale);
            }
        } else {
            EACH_VECTOR {
                FETCH_AHEAD(&t->logits);
                AT(s + j) = NAME(exp)(AT(s + j) - top) * scale;
            }
        }
        if (t->total) {
            float total = t->total[row];
            if (t->class_weight)
                for (int64_t j = 0; j < n; j++) s[j] += total * t->class_weight[at + j];
            else
                EACH_VECTOR AT(s + j) += total;
        }
        if (column >= at && column < at + n) s[column - at] += t->label[row];
        NAME(store)(&t->logits, row, at, n, s, slope);
    }
}

INLINE void NAME(load_log_probs)(const Distribution *d, int64_t row, int64_t at, int64_t n,
                                 float *restrict s, float *restrict slope) {
    const float top = d->max[row], log_sum = d->log_sum[row];
    NAME(load)(&d->logits, row, at, n, s, slope);
    EACH_VECTOR AT(s + j) = AT(s + j) - top - log_sum;
}

/* log r, as kernels/interface.py defines it; the mixture is written into `scratch`. */
INLINE const float *NAME(log_reference)(double share, const float *log_p, const float *log_q,
                                        int64_t n, float *restrict scratch) {
    if (share == 1) return log_p;
    if (share == 0) return log_q;
    float of_q = log(share), of_p = log1p(-share);
    EACH_VECTOR AT(scratch + j) = NAME(log_add_exp)(AT(log_q + j) + of_q, AT(log_p + j) + of_p);
    return scratch;
}

INLINE double NAME(block_kl)(const float *log_p, const float *log_r, int64_t n) {
    floats sum = {0};
    EACH_VECTOR sum += NAME(weighted)(NAME(exp)(AT(log_p + j)), AT(log_p + j) - AT(log_r + j));
    return NAME(lane_sum)(sum);
}

static TARGET void NAME(divergence)(const void *task, int64_t row) {
    const DivergenceTask *t = task;
    SCRATCH log_p[BLOCK], log_q[BLOCK], scratch[BLOCK];
    double teacher_term = 0, student_term = 0;
    EACH_BLOCK(&t->student.logits) {
        NAME(load_log_probs)(&t->student, row, at, n, log_p, scratch);
        NAME(load_log_probs)(&t->teacher, row, at, n, log_q, scratch);
        const float *log_r = NAME(log_reference)(t->share, log_p, log_q, n, scratch);
        if (t->share > 0) teacher_term += NAME(block_kl)(log_q, log_r, n);
        if (t->share < 1) student_term += NAME(block_kl)(log_p, log_r, n);
    }
    t->teacher_term[row] = teacher_term;
    t->student_term[row] = student_term;
}

static TARGET void NAME(divergence_gradient)(const void *task, int64_t row) {
    const DivergenceTask *t = task;
    SCRATCH log_p[BLOCK], log_q[BLOCK], slope[BLOCK], g[BLOCK];
    const float mean = t->student_term[row];
    const float scale = t->scale[row] * (t->share == 1 ? 1 : 1 - t->share);
    EACH_BLOCK(&t->student.logits) {
        NAME(load_log_probs)(&t->student, row, at, n, log_p, slope);
        NAME(load_log_probs)(&t->teacher, row, at, n, log_q, g);
        if (t->share == 1) {
            EACH_VECTOR AT(g + j) = (NAME(exp)(AT(log_p + j)) - NAME(exp)(AT(log_q + j))) * scale;
        } else {
            const float *log_r = NAME(log_reference)(t->share, log_p, log_q, n, g);
            EACH_VECTOR {
                floats excess = AT(log_p + j) - AT(log_r + j) - mean;
                AT(g + j) = NAME(weighted)(NAME(exp)(AT(log_p + j)), excess) * scale;
            }
        }
        NAME(store)(&t->student.logits, row, at, n, g, slope);
    }
}

#include "products.h"
#include "sampling.h"

static const Pass NAME(passes)[] = {
    NAME(statistics),     NAME(gradient), NAME(divergence),    NAME(divergence_gradient),
    NAME(expected_count), NAME(sample),   NAME(input_product), NAME(weight_product)};

#undef NAME
#undef LANES
#undef TARGET
#undef FMA
