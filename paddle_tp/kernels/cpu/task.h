/* What Python hands to the kernel. library.py mirrors these structs, field by field.
 *
 * C is the number of tokens in a chunk, H the hidden size, and W this rank's vocabulary entries.
 * kernels/interface.py defines scores, statistics and coefficients.
 *
 * A product's operands are 32-bit *words*. A word is a float32, or in a task with `pairs`, two
 * bfloat16 that follow each other along the product's sum. Both are typed as float. */

/* The three axes are cut into pieces of at most these sizes. A *cell* of the weight is a block by
 * a slab, and a *panel* is as many columns of a product's B as the register tile is wide. */
#define BLOCK 192 /* vocabulary entries */
#define SLAB 192  /* hidden units, or words of them for the logits */
#define GROUP 512 /* tokens */
#define STRIP 64  /* hidden units, in the products of a sampled gradient */

#define LINE 16 /* floats in a cache line, and in the widest vector */
/* Rows that are an odd number of cache lines apart do not evict each other. */
#define PITCH(floats) ((floats) + LINE)

enum { FLOAT32, FLOAT16, BFLOAT16, ROUNDED /* a float32 that is read as the nearest bfloat16 */ };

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
    int64_t l1, l2;                    /* a core's data caches, in bytes */
    int64_t pairs;                     /* the products are in bfloat16 */
    int64_t token_pitch, x_pitch;      /* the strides of dx, and of x or x_t if not in panels */
    Logits logits, teacher;
    Matrix weight, dw;
    const float *x, *x_t; /* the hidden states, [C, H] and [H, C]; as words in a product */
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

    uint16_t *rounded; /* a place for dw * factor, as bfloat16 */
    double factor;
} Task;

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t pieces(int64_t size, int64_t piece) { return (size + piece - 1) / piece; }

/* The words that hold so many numbers. */
static inline int64_t words(const Task *t, int64_t numbers) {
    return t->pairs ? pieces(numbers, 2) : numbers;
}

/* The length of as few even pieces of `size` as may be, if `fitting` things fit a cache and the
 * code takes `most`. It is a whole number of `unit`s, as `most` must be. */
static inline int64_t piece_of(int64_t size, int64_t fitting, int64_t most, int64_t unit) {
    const int64_t units = fitting < unit ? 1 : smaller(fitting, most) / unit;
    return pieces(pieces(size, unit), pieces(size, units * unit)) * unit;
}

/* Goes through [from, to) in pieces: `at` is a piece's start, and `n` its length. */
#define EACH(at, n, from, to, piece) \
    for (int64_t at = (from), n; n = smaller((to) - at, piece), n > 0; at += n)

/* Where a part of the work starts, on an axis that is shared out in whole pieces. */
static inline int64_t part_start(const Task *t, int64_t part, int64_t size, int64_t piece) {
    return smaller(pieces(size, piece) * part / t->parts * piece, size);
}

#define EACH_OF_PART(at, n, size, piece) \
    EACH(at, n, part_start(t, part, size, piece), part_start(t, part + 1, size, piece), piece)
