/* What Python hands to the kernel. library.py mirrors these structs, field by field.
 *
 * C is the number of tokens in a chunk, H the hidden size, and W this rank's vocabulary entries.
 * kernels/interface.py defines scores, statistics and coefficients. */

/* The three axes are cut so that a product's operands fit the L2 cache together. */
#define BLOCK 192 /* vocabulary entries */
#define SLAB 192  /* hidden units */
#define DEEP 384  /* hidden units, for the logits of a weight that needs no copy */
#define GROUP 256 /* tokens, at most */
#define STRIP 64  /* hidden units, in the products of a sampled gradient */

#define LINE 16 /* floats in a cache line, and in the widest vector */
/* Rows that are an odd number of cache lines apart do not evict each other. */
#define PITCH(floats) ((floats) + LINE)

enum { FLOAT32, FLOAT16, BFLOAT16 };

/* A weight or its gradient, where it lies: [W, H], or [H, W] if `vocab_last`. */
typedef struct {
    char *data;
    int64_t stride, dtype, vocab_last;
} Matrix;

/* Raw logits are [W, C], so that a vector's lanes are tokens and no reduction crosses lanes.
 * Those that come from outside, or go there, are [C, W]: `vocab_last`. */
typedef struct {
    float *raw;
    int64_t stride, vocab_last;
    const float *bias, *max, *log_sum;
    /* If set, the forward pass leaves exp(score - this) in `raw`. It is that pass's `block_max`. */
    const float *kept_max;
    double softcap, temperature; /* a softcap of 0 is none */
} Logits;

typedef struct {
    int32_t token, column;
    float value;
} Entry;

/* `n` vocabulary entries from v on, by a vector of tokens from c on. */
typedef struct {
    int64_t v, n, c;
} Tile;

/* Each pass reads the fields that it needs, and takes NULL for an option that is off.
 * An axis of tokens is padded to whole cache lines, unless it is a matrix's first. */
typedef struct {
    int64_t tokens, width, hidden, parts;
    int64_t token_pitch, hidden_pitch; /* the strides of x_t and dx, and of x */
    Logits logits, teacher;
    Matrix weight, dw;
    const float *x, *x_t; /* the hidden states, [C, H] and [H, C]; in panels where they are a B */
    float *dx, *db;       /* [parts, H, C], which Python adds up, and [W] */
    int64_t dw_is_empty;  /* then it is written, not added to */

    /* The labels or picks, sorted by tile. Their values are scores, or the scores' gradients. */
    Entry *marks;
    const int64_t *mark_starts;
    int64_t marks_are_picks;
    const float *class_weight;

    /* Results, [blocks, C] each. Python merges the blocks. */
    float *block_max, *block_sum, *block_total, *block_moment, *block_argmax;
    float *block_teacher_term, *block_student_term;

    const float *scale, *total, *moment, *student_term; /* a gradient's coefficients, [C] each */
    double share;

    /* A sampled gradient: see sparse.h. */
    const float *cut;
    int32_t *offsets;
    Entry *entries;
    int64_t *counts;
    const int64_t *column_starts;
    int64_t capacity, limit;

    float *subtotals; /* zeros, [C, W], for a few tokens' logits from a weight that is [H, W] */
} Task;

#define ROWS 6 /* of the register tile */
#define MOST_WISHES 4096
#define RUN 4   /* cache lines in a wish */
#define PACE 16 /* a product's steps for each wish */

/* One thread's scratch memory. */
typedef struct {
    _Alignas(64) float cell[BLOCK * PITCH(SLAB)]; /* a block by a slab of the weight, widened */
    float block[BLOCK * PITCH(GROUP)];            /* a block by a group of logits or gradients */
    float panels[BLOCK * GROUP];                  /* the gradients again, as a product's B */
    float turned[GROUP * PITCH(BLOCK)];           /* the transpose of either */
    float strip[DEEP * ROWS];                     /* a register tile's A, packed */
    const char *wishes[MOST_WISHES + DEEP];       /* cache lines that will be needed soon */
    int64_t wished, granted;
} Worker;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

/* Goes through [from, to) in pieces: `at` is a piece's start, and `n` its length. */
#define EACH(at, n, from, to, piece) \
    for (int64_t at = (from), n; n = smaller((to) - at, piece), n > 0; at += n)

/* Where a part of the work starts, on an axis that is shared out in whole pieces. */
static inline int64_t part_start(const Task *t, int64_t part, int64_t size, int64_t piece) {
    return smaller(pieces(size, piece) * part / t->parts * piece, size);
}

#define EACH_OF_PART(at, n, size, piece) \
    EACH(at, n, part_start(t, part, size, piece), part_start(t, part + 1, size, piece), piece)
