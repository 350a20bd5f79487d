/* Where numbers lie: a thread's scratch memory, and views of matrices. */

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
