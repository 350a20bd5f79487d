/* A sampled gradient, sorted by column, so that its products visit each weight vector once. */

#define GROUP 32 /* columns to a word of `kept` */

typedef struct {
    int32_t row;
    float value;
} Entry;

static inline int64_t groups_of(int64_t width) { return (width + GROUP - 1) / GROUP; }

#define EACH_KEPT(row)                                                                   \
    for (int64_t group = 0, groups = groups_of(width), column; group < groups; group++) \
        for (uint32_t bits = kept[(row) * groups + group];                               \
             bits && (column = group * GROUP + __builtin_ctz(bits), 1); bits &= bits - 1)

/* Adds to counts[j] the number of rows that keep column j. */
void count_columns(const uint32_t *kept, int64_t rows, int64_t width, int64_t *counts) {
    for (int64_t row = 0; row < rows; row++) EACH_KEPT(row) counts[column]++;
}

/* Writes column j's entries in the order of their rows, from entries[next[j]] on. */
void fill_columns(const uint32_t *kept, int64_t rows, int64_t width, const float *values,
                  int64_t stride, int64_t *next, Entry *entries) {
    for (int64_t row = 0; row < rows; row++) {
        const float *value = values + row * stride;
        EACH_KEPT(row) entries[next[column]++] = (Entry){row, *value++};
    }
}
