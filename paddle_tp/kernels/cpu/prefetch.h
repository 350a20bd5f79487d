/* Prefetching.
 *
 * One core cannot both wait for memory and multiply at full speed. A product prefetches its own
 * result and its B. For the rest, a pass *wishes* for the cache lines that it needs next, and the
 * running product *grants* them one at a time, between its multiply-adds. Wishes change no result,
 * and those that find no time are dropped. */

static inline void forget_wishes(Worker *w) { w->wished = w->granted = 0; }

ALWAYS_INLINE void wish(Worker *w, Region r) {
    const int64_t stride = r.stride * r.item;
    const int64_t bytes = (stride % 64 ? 63 : (uintptr_t)r.data % 64) + r.columns * r.item;
    int64_t wished = w->wished;
    for (int64_t i = 0; i < r.rows; i++)
        for (int64_t j = 0; j < bytes && wished < MOST_WISHES; j += RUN * 64)
            w->wishes[wished++] = r.data + i * stride + j;
    w->wished = wished;
}

/* Ends the list with wishes that cost nothing, so that a product need not look for its end. */
static inline void close_wishes(Worker *w) {
    for (int i = 0; i < SLAB / RUN; i++) w->wishes[w->wished + i] = (const char *)&w->wished;
}

/* The next `count` wishes of a closed list, for the caller to prefetch. */
static inline const char *const *grant(Worker *w, int64_t count) {
    const int64_t first = w->granted;
    w->granted = smaller(first + count, w->wished);
    return w->wishes + first;
}
