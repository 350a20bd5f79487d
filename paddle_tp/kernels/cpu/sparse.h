/* The sampled gradient: how it is drawn, and its two products.
 *
 * With e = exp(s - max), an entry is kept with probability min(e, cut) / cut. Lay those lengths end
 * to end, and put a tick at every whole number from a random offset on: the entries under a tick
 * are the sample. Lengths are integers, in units of 1 / WHOLE, so that they add up exactly. */

#define WHOLE (1 << 30)

/* What multiplies e in the gradient of this entry's score. */
INLINE float NAME(factor)(const Task *t, Tile tile, const floats *s, const Entry *entry) {
    const int64_t c = entry->token;
    return t->scale[c] + (t->moment ? t->moment[c] * (AT_ENTRY(s, entry) - t->logits.max[c]) : 0);
}

/* Appends a tile's sample to `out`, moves the tokens' `position` on, and adds to `expected` how
 * many entries the tile keeps on average. */
INLINE Entry *NAME(sample_tile)(const Task *t, Tile tile, ints *position, int64_t *expected,
                                Entry *out) {
    TILE s[BLOCK], slope[BLOCK], e[BLOCK];
    NAME(exponentials)(t, tile, SPLAT(1), e, s, slope);
    const floats cut = AT(t->cut + tile.c);
    const float cooling = 1 / t->logits.temperature;

    /* Labels and picks are always kept, and take no room on the line. */
    Entry *const first = out;
    EACH_MARK {
        const float own = AT_ENTRY(e, mark);
        *out = *mark;
        if (!t->marks_are_picks && own > 0) out->value += own * NAME(factor)(t, tile, s, mark);
        out++;
        AT_ENTRY(e, mark) = 0;
    }

    const floats inverse = WHOLE / cut;
    const int lanes = smaller(t->tokens - tile.c, LANES);
    /* This tile's share of the next block, as one run, so that memory is read in order. */
    const float *ahead = t->logits.raw + (tile.v + BLOCK) * t->logits.stride + tile.c * BLOCK;
    floats lengths = {0};
    ints place = *position;
    EACH(from, n, 0, tile.n, 32) {
        ints kept = {0};
        for (int j = 0; j < n; j++) {
            __builtin_prefetch(ahead + (from + j) * LANES, 0, 2);
            const floats length = SELECT(e[from + j] < cut, e[from + j] * inverse, SPLAT(WHOLE));
            lengths += length;
            const ints exact = e[from + j] >= cut;
            place += ~exact & __builtin_convertvector(length + 0.5f, ints);
            kept |= (exact | (place >= WHOLE)) & (int32_t)(1u << j);
            place &= WHOLE - 1;
        }
        for (int lane = 0; lane < lanes; lane++)
            for (uint32_t left = kept[lane]; left; left &= left - 1, out++) {
                const int64_t j = from + __builtin_ctz(left), token = tile.c + lane;
                *out = (Entry){token, tile.v + j};
                out->value = e[j][lane] > t->cut[token] ? e[j][lane] : t->cut[token];
                out->value *= NAME(factor)(t, tile, s, out);
            }
    }
    *position = place;
    for (int lane = 0; lane < lanes; lane++) *expected += (int64_t)lengths[lane];
    for (Entry *entry = first; entry < out; entry++) {
        if (t->logits.softcap > 0) entry->value *= AT_ENTRY(slope, entry);
        entry->value *= cooling;
    }
    return out;
}

/* Threads share the tokens. Each writes up to `capacity` entries, and two `counts`: of those, and
 * of the expected ones, in units of 1 / WHOLE. It gives up once that passes `limit`. */
static TARGET void NAME(sample)(const Task *t, Worker *w, int64_t part) {
    const int64_t first = part_start(t, part, t->tokens, LINE);
    const int64_t last = part_start(t, part + 1, t->tokens, LINE);
    Entry *const entries = t->entries + part * t->capacity, *out = entries;
    int64_t expected = 0;
    EACH(v, n, 0, t->width, BLOCK)
        for (Tile tile = {v, n, first}; tile.c < last && expected <= t->limit; tile.c += LANES) {
            if (out + BLOCK * LANES > entries + t->capacity) {
                expected = t->limit + 1;
                break;
            }
            out = NAME(sample_tile)(t, tile, (ints *)(t->offsets + tile.c), &expected, out);
        }
    t->counts[2 * part] = out - entries;
    t->counts[2 * part + 1] = expected;
}

/* dx += G.T weight and dw += G x, for entries that are sorted by column.
 *
 * Here x and dx are [H / STRIP, C, STRIP], so that one strip of all tokens stays in cache while
 * the weight streams past. Threads share the strips, so each sum has one order. */
static TARGET void NAME(sparse_backward)(const Task *task, Worker *w, int64_t part) {
    const Task copy = *task, *const t = &copy; /* which no store can change */
    enum { COUNT = STRIP / LANES, WISHES = 4, AHEAD = 4 };
    const Entry *const end = t->entries + t->column_starts[t->width];
    memset(w->cell, 0, sizeof w->cell);
    memset(w->turned, 0, sizeof w->turned);
    EACH_OF_PART(h, depth, t->hidden, STRIP) EACH(v, n, 0, t->width, BLOCK) {
        const float *weight = w->cell;
        if (t->dx) {
            NAME(copy_cell)(w, cell_of(t, &t->weight, v, h, STRIP), t->weight.dtype, WIDEN);
            if (t->weight.vocab_last) {
                NAME(transpose)(w->turned, PITCH(SLAB), region(w->cell, depth, n, PITCH(SLAB)));
                weight = w->turned;
            }
        }
        forget_wishes(w);
        if (t->dw.data) wish(w, cell_of(t, &t->dw, v, h, STRIP));
        if (t->dx) wish(w, cell_of(t, &t->weight, v + BLOCK, h, STRIP));
        close_wishes(w);
        for (int64_t j = 0; j < n; j++) {
            const char *const *wishes = grant(w, WISHES);
            for (int i = 0; i < WISHES * RUN; i++)
                __builtin_prefetch(wishes[i / RUN] + i % RUN * 64, 0, 2);
            const Entry *const first = t->entries + t->column_starts[v + j];
            const Entry *const last = t->entries + t->column_starts[v + j + 1];
            floats sums[COUNT] = {0};
            for (const Entry *entry = first; entry < last; entry++) {
                if (end - entry > AHEAD) UNROLLED (int k = 0; k < STRIP; k += LINE) {
                    const int64_t later = h * t->tokens + entry[AHEAD].token * STRIP + k;
                    if (t->dx) __builtin_prefetch(t->dx + later, 1);
                    if (t->dw.data) __builtin_prefetch(t->x + later);
                }
                const int64_t row = h * t->tokens + entry->token * STRIP;
                const floats value = SPLAT(entry->value);
                if (t->dx)
                    UNROLLED (int k = 0; k < STRIP; k += LANES) {
                        float *dx = t->dx + row + k;
                        AT(dx) = FMA(AT(weight + j * PITCH(SLAB) + k), value, AT(dx));
                    }
                if (t->dw.data)
                    UNROLLED (int k = 0; k < COUNT; k++)
                        sums[k] = FMA(AT(t->x + row + k * LANES), value, sums[k]);
            }
            UNROLLED (int k = 0; k < COUNT; k++)
                AT(w->block + j * PITCH(STRIP) + k * LANES) = sums[k];
        }
        if (!t->dw.data) continue;
        const Region out = cell_of(t, &t->dw, v, h, STRIP);
        const float *sums = w->block;
        int64_t stride = PITCH(STRIP);
        if (t->dw.vocab_last) {
            NAME(transpose)(w->cell, PITCH(SLAB), region(sums, n, depth, stride));
            sums = w->cell, stride = PITCH(SLAB);
        }
        for (int64_t i = 0; i < out.rows; i++) {
            float *restrict row = (float *)out.data + i * out.stride;
            if (t->dw_is_empty)
                widen(row, (const char *)(sums + i * stride), out.columns, FLOAT32);
            else
                for (int64_t k = 0; k < out.columns; k++) row[k] += sums[i * stride + k];
        }
    }
}
