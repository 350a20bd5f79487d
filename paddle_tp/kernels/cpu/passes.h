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
#define EACH_TILE for (Tile tile = {v, n, c}; tile.c < c + tokens; tile.c += LANES)

static TARGET void NAME(block_logits)(const Task *t, Worker *w, int64_t v, int64_t n, int64_t c,
                                      int64_t tokens) {
    const Logits *z = &t->logits;
    const int64_t padded = pieces(tokens, LANES) * LANES, panel = t->hidden * PANEL;
    const float *x_t = t->x_t + c * t->hidden;
    const Region out = z->vocab_last ? region(w->block, n, padded, PITCH(GROUP))
                                     : region(z->raw + v * z->stride + c, n, padded, z->stride);
    const Matrix *m = &t->weight;
    const int64_t slab = m->dtype == FLOAT32 && !m->vocab_last ? DEEP : SLAB;
    EACH(h, depth, 0, t->hidden, slab) {
        const Strided weight = NAME(operand)(w, m, cell_of(t, m, v, h, slab), 1);
        wish(w, next_cell(t, m, v, h, slab));
        const int64_t next = next_slab(t, h, slab), run = smaller(t->hidden - next, slab) * PANEL;
        wish(w, region(x_t + next * PANEL, pieces(tokens, PANEL), run, panel));
        NAME(multiply)(w, out, weight, x_t + h * PANEL, panel, depth, h > 0);
    }
    if (z->vocab_last)
        transpose(z->raw + c * z->stride + v, z->stride, region(w->block, n, tokens, PITCH(GROUP)));
}

/* Makes the logits if there is a weight, and their statistics if there is a place for them. */
static TARGET void NAME(forward)(const Task *t, Worker *w, int64_t part) {
    EACH_BLOCK EACH_GROUP {
        if (t->weight.data) NAME(block_logits)(t, w, v, n, c, tokens);
        if (t->block_max) EACH_TILE {
            if (!t->weight.data) NAME(fetch_next_tile)(&t->logits, tile);
            NAME(tile_statistics)(t, tile);
        }
    }
}

static TARGET void NAME(divergence)(const Task *t, Worker *w, int64_t part) {
    EACH_BLOCK EACH_GROUP EACH_TILE {
        NAME(fetch_next_tile)(&t->logits, tile);
        NAME(fetch_next_tile)(&t->teacher, tile);
        NAME(tile_divergence)(t, tile);
    }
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
        NAME(fetch_next_tile)(&t->logits, tile);
        NAME(tile_gradient)(t, tile, g);
        const Region to = NAME(outside)(t, &t->logits, tile);
        transpose((float *)to.data, to.stride, region((float *)g, n, to.rows, LANES));
    }
}

/* Leaves the raw logits' gradient G in the worker's block, and adds its row sums to db. For a dw
 * that is [H, W], a product reads G along the vocabulary, and so it is also turned. */
static TARGET void NAME(block_gradient)(const Task *t, Worker *w, int64_t v, int64_t n, int64_t c,
                                        int64_t tokens) {
    TILE g[BLOCK];
    EACH_TILE {
        NAME(tile_gradient)(t, tile, g);
        EACH_ENTRY AT(w->block + j * PITCH(GROUP) + tile.c - c) = g[j];
        float *panel = w->panels + (tile.c - c) / PANEL * PANEL * BLOCK + tile.c % PANEL;
        if (t->dx) EACH_ENTRY AT(panel + j * PANEL) = g[j];
    }
    for (int64_t j = 0; t->db && j < n; j++)
        t->db[v + j] += NAME(sum)(w->block + j * PITCH(GROUP), tokens);
    if (t->dw.data && t->dw.vocab_last) EACH(j, m, 0, n, PANEL) {
        float *panel = w->turned + j * GROUP;
        if (m < PANEL) memset(panel, 0, tokens * PANEL * sizeof(float));
        transpose(panel, PANEL, region(w->block + j * PITCH(GROUP), m, tokens, PITCH(GROUP)));
    }
}

/* Wishes for what `backward` needs after this slab. */
static TARGET void NAME(wish_next_slab)(const Task *t, Worker *w, int64_t v, int64_t h, int64_t c,
                                        int64_t tokens, const float *dx) {
    wish(w, next_cell(t, dx ? &t->weight : &t->dw, v, h, SLAB));
    wish(w, next_logits(t, &t->logits, v, h, c, tokens));
    wish(w, next_logits(t, &t->teacher, v, h, c, tokens));
    if (dx) wish(w, slab_of(t, dx, next_slab(t, h, SLAB), tokens));
}

/* dx = weight.T G and dw += G x. Each product wishes for what the following one needs. */
static TARGET void NAME(backward)(const Task *t, Worker *w, int64_t part) {
    const int64_t first = part_start(t, part, t->width, BLOCK), pitch = t->token_pitch;
    EACH_BLOCK EACH_GROUP {
        NAME(block_gradient)(t, w, v, n, c, tokens);
        float *dx = t->dx ? t->dx + part * t->hidden * pitch + c : NULL;
        EACH(h, depth, 0, t->hidden, SLAB) {
            Region dw = region(NULL, 0, 0, 0), x = dw;
            if (t->dw.data) {
                dw = cell_of(t, &t->dw, v, h, SLAB);
                x = t->dw.vocab_last ? slab_of(t, t->x_t + c, h, tokens)
                                     : region(t->x + h * t->tokens + c * PANEL,
                                              pieces(depth, PANEL), tokens * PANEL,
                                              t->tokens * PANEL);
            }
            if (dx) {
                const Region cell = cell_of(t, &t->weight, v, h, SLAB);
                const Region out = slab_of(t, dx, h, pieces(tokens, LANES) * LANES);
                wish(w, dw);
                wish(w, x);
                if (!dw.data) NAME(wish_next_slab)(t, w, v, h, c, tokens, dx);
                NAME(multiply)(w, out, NAME(operand)(w, &t->weight, cell, 0), w->panels,
                               BLOCK * PANEL, n, v > first);
            }
            if (!dw.data) continue;
            NAME(wish_next_slab)(t, w, v, h, c, tokens, dx);
            const int add = c > 0 || !t->dw_is_empty;
            const Strided of_x = {(float *)x.data, x.stride, 1}, of_g = {w->block, PITCH(GROUP), 1};
            if (t->dw.vocab_last)
                NAME(multiply)(w, dw, of_x, w->turned, GROUP * PANEL, tokens, add);
            else
                NAME(multiply)(w, dw, of_g, of_x.data, x.stride, tokens, add);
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
