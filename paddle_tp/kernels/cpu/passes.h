/* The passes over a chunk. kernel.c includes this once for each instruction set.
 *
 * Each thread takes a range of the vocabulary, block by block. `forward` makes a block's logits and
 * reduces them while they are in cache. `backward` turns them into their gradient, and runs both
 * of its products before it moves on. */

#include "vector.h"

#include "multiply.h"
#include "rows.h"

#define EACH_BLOCK EACH_OF_PART(v, n, t->width, BLOCK)
/* As few groups of tokens as may be, evened out to whole register tiles. */
#define EACH_GROUP \
    EACH(c, tokens, 0, t->tokens, pieces(pieces(t->tokens, pieces(t->tokens, GROUP)), 64) * 64)
#define EACH_SLAB EACH(h, depth, 0, t->hidden, SLAB)
#define EACH_TILE for (Tile tile = {v, n, c}; tile.c < c + tokens; tile.c += LANES)

/* Wishes for the cell of the weight after this one, and for its slab of an [H, C] matrix. */
INLINE void NAME(wish_next_cell)(const Task *t, Worker *w, int64_t v, int64_t h, const float *slabs,
                                 int64_t tokens) {
    if ((h += SLAB) >= t->hidden) h = 0, v += BLOCK;
    wish(w, cell_of(t, &t->weight, v, h, SLAB));
    if (slabs)
        wish(w, region(slabs + h * t->token_pitch, smaller(t->hidden - h, SLAB), tokens,
                       t->token_pitch));
}

/* Wishes for this slab's share of the next block's raw logits. */
INLINE void NAME(wish_next_logits)(const Task *t, Worker *w, const Logits *logits, int64_t v,
                                   int64_t h, int64_t c, int64_t tokens) {
    const int64_t share = pieces(BLOCK, pieces(t->hidden, SLAB));
    const int64_t first = v + BLOCK + h / SLAB * share;
    if (logits->raw && !logits->vocab_last && first < t->width)
        wish(w, region(logits->raw + first * logits->stride + c, smaller(t->width - first, share),
                       tokens, logits->stride));
}

static TARGET void NAME(block_logits)(const Task *t, Worker *w, int64_t v, int64_t n, int64_t c,
                                      int64_t tokens) {
    const Logits *z = &t->logits;
    const int64_t padded = pieces(tokens, LANES) * LANES;
    const Region out = z->vocab_last ? region(w->block, n, padded, PITCH(GROUP))
                                     : region(z->raw + v * z->stride + c, n, padded, z->stride);
    EACH_SLAB {
        const Region cell = cell_of(t, &t->weight, v, h, SLAB);
        const Strided weight = t->weight.dtype == FLOAT32 && !t->weight.vocab_last
                                   ? (Strided){(float *)cell.data, cell.stride, 1}
                                   : NAME(copy_cell)(w, &t->weight, cell);
        NAME(wish_next_cell)(t, w, v, h, t->x_t + c, tokens);
        NAME(multiply)(w, out, weight, t->x_t + h * t->token_pitch + c, t->token_pitch, depth, h > 0);
    }
    if (z->vocab_last)
        transpose(z->raw + c * z->stride + v, z->stride, region(w->block, n, tokens, PITCH(GROUP)));
}

/* Makes the logits if there is a weight, and their statistics if there is a place for them. */
static TARGET void NAME(forward)(const Task *t, Worker *w, int64_t part) {
    EACH_BLOCK EACH_GROUP {
        if (t->weight.data) NAME(block_logits)(t, w, v, n, c, tokens);
        if (t->block_max) EACH_TILE NAME(tile_statistics)(t, tile);
    }
}

static TARGET void NAME(divergence)(const Task *t, Worker *w, int64_t part) {
    EACH_BLOCK EACH_GROUP EACH_TILE NAME(tile_divergence)(t, tile);
}

INLINE void NAME(tile_gradient)(const Task *t, Tile tile, floats *g) {
    if (t->teacher.raw)
        NAME(divergence_gradient)(t, tile, g);
    else
        NAME(softmax_gradient)(t, tile, g);
}

/* Writes the gradient over raw logits that are [C, W]. */
static TARGET void NAME(overwrite)(const Task *t, Worker *w, int64_t part) {
    TILE g[BLOCK];
    EACH_BLOCK EACH_GROUP EACH_TILE {
        NAME(tile_gradient)(t, tile, g);
        const Region to = NAME(outside)(t, &t->logits, tile);
        transpose((float *)to.data, to.stride, region((float *)g, n, to.rows, LANES));
    }
}

INLINE double NAME(sum)(const float *x, int64_t n) {
    floats sums = {0};
    int64_t j = 0;
    for (; j + LANES <= n; j += LANES) sums += AT(x + j);
    double sum = NAME(lane_sum)(sums);
    for (; j < n; j++) sum += x[j];
    return sum;
}

/* With G the raw logits' gradient: dx = weight.T G, dw += G x and db += G's row sums. */
static TARGET void NAME(backward)(const Task *t, Worker *w, int64_t part) {
    const int64_t first = part_start(t, part, t->width, BLOCK), pitch = t->token_pitch;
    const Strided gradient = {w->block, PITCH(GROUP), 1};
    TILE g[BLOCK];
    EACH_BLOCK EACH_GROUP {
        EACH_TILE {
            NAME(tile_gradient)(t, tile, g);
            EACH_ENTRY AT(w->block + j * PITCH(GROUP) + tile.c - c) = g[j];
        }
        if (t->db)
            for (int64_t j = 0; j < n; j++) t->db[v + j] += NAME(sum)(w->block + j * PITCH(GROUP), tokens);
        if (t->dw.data && t->dw.vocab_last) {
            for (int64_t i = 0; n % LANES && i < tokens; i++)
                AT(w->turned + i * PITCH(BLOCK) + n / LANES * LANES) = SPLAT(0);
            transpose(w->turned, PITCH(BLOCK), region(w->block, n, tokens, PITCH(GROUP)));
        }
        float *dx = t->dx ? t->dx + part * t->hidden * pitch + c : NULL;
        const int add = c > 0 || !t->dw_is_empty;
        EACH_SLAB {
            if (dx) {
                const Strided weight = NAME(copy_cell)(w, &t->weight, cell_of(t, &t->weight, v, h, SLAB));
                if (t->dw.data) {
                    if (t->dw.vocab_last) wish(w, region(t->x_t + h * pitch + c, depth, tokens, pitch));
                    else wish(w, region(t->x + c * t->hidden_pitch + h, tokens, depth, t->hidden_pitch));
                    wish(w, cell_of(t, &t->dw, v, h, SLAB));
                } else {
                    NAME(wish_next_cell)(t, w, v, h, NULL, tokens);
                    NAME(wish_next_logits)(t, w, &t->logits, v, h, c, tokens);
                }
                const Region out = region(dx + h * pitch, depth, pieces(tokens, LANES) * LANES, pitch);
                NAME(multiply)(w, out, transposed(weight), w->block, PITCH(GROUP), n, v > first);
            }
            if (!t->dw.data) continue;
            if (dx) NAME(wish_next_cell)(t, w, v, h, NULL, tokens);
            NAME(wish_next_logits)(t, w, &t->logits, v, h, c, tokens);
            NAME(wish_next_logits)(t, w, &t->teacher, v, h, c, tokens);
            const Region out = cell_of(t, &t->dw, v, h, SLAB);
            if (t->dw.vocab_last)
                NAME(multiply)(w, out, (Strided){t->x_t + h * pitch + c, pitch, 1}, w->turned,
                               PITCH(BLOCK), tokens, add);
            else
                NAME(multiply)(w, out, gradient, t->x + c * t->hidden_pitch + h, t->hidden_pitch,
                               tokens, add);
        }
    }
}

#include "decode.h"
#include "sparse.h"

static const Pass NAME(passes)[] = {
    NAME(forward),    NAME(divergence), NAME(overwrite),       NAME(backward),
    NAME(few_logits), NAME(sample),     NAME(sparse_backward),
};

#undef NAME
#undef LANES
#undef VECTORS
#undef TARGET
#undef FMA
