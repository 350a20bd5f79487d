/* Moving numbers: regions of matrices, conversions, transposing and prefetching. */

#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define NEVER_INLINE static __attribute__((noinline))

#define MOST_WISHES 2048
#define RUN 4 /* cache lines in a wish */

/* One thread's scratch memory. */
typedef struct {
    _Alignas(64) float cell[BLOCK * PITCH(SLAB)]; /* a block by a slab of the weight, packed */
    float block[BLOCK * PITCH(GROUP)];            /* a block by a group of logits or gradients */
    float panels[BLOCK * GROUP];                  /* the gradients again, as a product's B */
    float turned[BLOCK * GROUP];                  /* the transpose of `block` or `cell` */
    const char *wishes[MOST_WISHES + SLAB];       /* cache lines that will be needed soon */
    int64_t wished, granted;
} Worker;

static inline int64_t item_size(const Matrix *m) {
    return m->dtype == FLOAT16 || m->dtype == BFLOAT16 ? 2 : 4;
}

/* A rectangle of a matrix, as it is stored: `rows` runs of `columns` numbers. */
typedef struct {
    char *data;
    int64_t rows, columns, stride, item;
} Region;

/* a[i][k] is data[i * row + k * step]. */
typedef struct {
    const float *data;
    int64_t row, step;
} Strided;

static inline Strided transposed(Strided a) { return (Strided){a.data, a.step, a.row}; }

/* A product's right operand: panels of [depth, PANEL] words, `gap` apart. */
typedef struct {
    const float *data;
    int64_t gap;
    const float *next; /* the first panel of the product that follows, to be prefetched */
} Panels;

/* The register tiles under one panel of B: out = A B, or out += A B. */
typedef struct {
    float *out;
    int64_t out_stride, rows;
    Strided a;
    const float *b;
    int64_t depth, add;
    const float *next_out, *next_b; /* those of the column that follows */
} Column;

static inline Region region(const float *data, int64_t rows, int64_t columns, int64_t stride) {
    return (Region){(char *)data, rows, columns, stride, sizeof(float)};
}

/* Up to a block of entries from v on, by up to `depth` hidden units from h on. */
static inline Region cell_of(const Task *t, const Matrix *m, int64_t v, int64_t h, int64_t depth) {
    const int64_t entries = smaller(t->width - v, BLOCK), item = item_size(m);
    depth = smaller(t->hidden - h, depth);
    if (entries <= 0) return region(NULL, 0, 0, 0);
    if (m->vocab_last)
        return (Region){m->data + (h * m->stride + v) * item, depth, entries, m->stride, item};
    return (Region){m->data + (v * m->stride + h) * item, entries, depth, m->stride, item};
}

/* Where the slab after the one from h on starts. The last is followed by the next block's first. */
static inline int64_t next_slab(const Task *t, int64_t h, int64_t slab) {
    return h + slab < t->hidden ? h + slab : 0;
}

static inline Region next_cell(const Task *t, const Matrix *m, int64_t v, int64_t h, int64_t slab) {
    const int64_t next = next_slab(t, h, slab);
    return cell_of(t, m, next ? v : v + BLOCK, next, slab);
}

/* The raw logits of the next group of tokens, or after the last group, of the next block. */
static inline Region next_logits(const Task *t, const Logits *z, int64_t v, int64_t c,
                                 int64_t tokens) {
    if ((c += tokens) >= t->tokens) v += BLOCK, c = 0;
    if (!z->raw || z->vocab_last || v >= t->width) return (Region){0};
    return region(z->raw + v * z->stride + c, smaller(t->width - v, BLOCK),
                  smaller(t->tokens - c, tokens), z->stride);
}

ALWAYS_INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Subnormal halves go through a subtraction of normal floats, which no processor is slow at. */
ALWAYS_INLINE float from_float16(uint32_t x) {
    const uint32_t exponent = x & 0x7c00, sign = (x & 0x8000) << 16;
    const uint32_t rebias = 112 + 112 * (exponent == 0x7c00) + (exponent == 0);
    const uint32_t implied = -(uint32_t)(exponent == 0) & (113 << 23);
    return from_bits((((x & 0x7fff) << 13) + (rebias << 23)) | sign) - from_bits(implied | sign);
}

/* The nearest bfloat16, in the upper half; a tie goes to the even one. NaN stays NaN. */
ALWAYS_INLINE uint32_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

/* The compiler vectorises these loops for the instruction set that they are inlined into. */
ALWAYS_INLINE void widen(float *restrict to, const char *from, int64_t n, int64_t dtype) {
    const uint16_t *halves = (const uint16_t *)from;
    if (dtype == BFLOAT16)
        for (int64_t j = 0; j < n; j++) to[j] = from_bits((uint32_t)halves[j] << 16);
    else if (dtype == FLOAT16)
        for (int64_t j = 0; j < n; j++) to[j] = from_float16(halves[j]);
    else if (dtype == ROUNDED)
        for (int64_t j = 0; j < n; j++) to[j] = from_bits(to_bfloat16(((const float *)from)[j]));
    else /* Adding 0 keeps this a vector loop. As memcpy it is slow to start. */
        for (int64_t j = 0; j < n; j++) to[j] = ((const float *)from)[j] + 0.0f;
}

enum { WIDEN, PAIR_ALONG, PAIR_ACROSS }; /* the ways in which rows become words */
typedef uint16_t half __attribute__((may_alias));
typedef uint32_t word __attribute__((may_alias));

/* Pairs each number of a row with the next, and an odd last one with 0. */
ALWAYS_INLINE void pair_along(float *restrict to, const char *from, int64_t n, int64_t dtype) {
    if (dtype == BFLOAT16)
        for (int64_t j = 0; j < n; j++) ((half *)to)[j] = ((const half *)from)[j];
    else
        for (int64_t j = 0; j < n; j++) ((half *)to)[j] = to_bfloat16(((float *)from)[j]) >> 16;
    if (n % 2) ((half *)to)[n] = 0;
}

/* Pairs each number of a row with the one below it, or with 0 if there is none. */
ALWAYS_INLINE void pair_across(float *restrict to, const char *row, const char *below, int64_t n,
                               int64_t dtype) {
    const uint32_t mask = below ? 0xffffffff : 0xffff;
    if (!below) below = row;
    if (dtype == BFLOAT16)
        for (int64_t j = 0; j < n; j++)
            ((word *)to)[j] = (((half *)row)[j] | (uint32_t)((half *)below)[j] << 16) & mask;
    else
        for (int64_t j = 0; j < n; j++)
            ((word *)to)[j] =
                (to_bfloat16(((float *)row)[j]) >> 16 | to_bfloat16(((float *)below)[j])) & mask;
}

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int32_t quad_order __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_order){__VA_ARGS__})
#endif

/* to[j][i] = from[i][j], in squares of four. */
NEVER_INLINE void transpose(float *to, int64_t to_stride, Region from) {
    const int64_t rows = from.rows & -4, columns = from.columns & -4, stride = from.stride;
    const float *data = (const float *)from.data;
    for (int64_t i = 0; i < rows; i += 4)
        for (int64_t j = 0; j < columns; j += 4) {
            const float *in = data + i * stride + j;
            float *out = to + j * to_stride + i;
            quad a = *(quad *)in, b = *(quad *)(in + stride);
            quad c = *(quad *)(in + 2 * stride), d = *(quad *)(in + 3 * stride);
            quad low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
            quad low_cd = SHUFFLE(c, d, 0, 4, 1, 5), high_cd = SHUFFLE(c, d, 2, 6, 3, 7);
            *(quad *)out = SHUFFLE(low_ab, low_cd, 0, 1, 4, 5);
            *(quad *)(out + to_stride) = SHUFFLE(low_ab, low_cd, 2, 3, 6, 7);
            *(quad *)(out + 2 * to_stride) = SHUFFLE(high_ab, high_cd, 0, 1, 4, 5);
            *(quad *)(out + 3 * to_stride) = SHUFFLE(high_ab, high_cd, 2, 3, 6, 7);
        }
    for (int64_t i = 0; i < from.rows; i++)
        for (int64_t j = i < rows ? columns : 0; j < from.columns; j++)
            to[j * to_stride + i] = data[i * stride + j];
}

/* One core cannot both wait for memory and multiply at full speed. A product prefetches its own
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
