/* The passes over a chunk. kernel.c includes this once for each instruction set.
 *
 * Each thread takes a range of the vocabulary, block by block. `forward` makes a block's logits and
 * reduces them while they are in cache. `backward` turns them into their gradient, and runs both
 * of its products before it moves on. */

#include "vector.h"

#include "multiply.h"
#include "rows.h"

#include "pack.h"

#define EACH_BLOCK EACH_OF_PART(v, n, t->width, BLOCK)
/* The logits of a block by a group of tokens take at most half of L2. */
#define EACH_GROUP \
    EACH(c, tokens, 0, t->tokens, piece_of(t->tokens, t->l2 / 2 / (BLOCK * 4), GROUP, 64))
#define EACH_TILE for (Tile tile = {v, n, c}; tile.c < c + tokens; tile.c += LANES)

static TARGET void NAME(block_logits)(const Task *t, Worker *w, int64_t v, int64_t n, int64_t c,
                                      int64_t tokens) {
    const Logits *z = &t->logits;
    const int64_t padded = pieces(tokens, LANES) * LANES;
    /* The rows of a weight that is [H, W] may share their cache sets, so no more of them fit. */
    const int64_t slab = SLAB << (t->pairs && !t->weight.vocab_last);
    const Region out = z->vocab_last ? region(w->block, n, padded, PITCH(GROUP))
                                     : region(z->raw + v * z->stride + c, n, padded, z->stride);
    const int64_t gap = words(t, t->hidden) * PANEL;
    const float *x_t = t->x_t + c / PANEL * gap;
    EACH(h, depth, 0, t->hidden, slab) {
        const Strided weight = NAME(weight_operand)(t, w, cell_of(t, &t->weight, v, h, slab), 1);
        const Panels x = {x_t + words(t, h) * PANEL, gap,
                          x_t + words(t, next_slab(t, h, slab)) * PANEL};
        wish(w, next_cell(t, &t->weight, v, h, slab));
        NAME(multiply)(t, w, out, weight, x, words(t, depth), h > 0);
        forget_wishes(w);
    }
    if (z->vocab_last)
        NAME(transpose)(z->raw + c * z->stride + v, z->stride, region(w->block, n, tokens, PITCH(GROUP)));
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
        NAME(transpose)((float *)to.data, to.stride, region((float *)g, n, to.rows, LANES));
    }
}

/* Packs the raw logits' gradient for the products, and adds its row sums to db. */
static TARGET void NAME(block_gradient)(const Task *t, Worker *w, int64_t v, int64_t n, int64_t c,
                                        int64_t tokens) {
    TILE g[BLOCK], sums[BLOCK];
    if (t->db) memset(sums, 0, sizeof sums);
    EACH_TILE {
        NAME(tile_gradient)(t, tile, g);
        if (tile.c + LANES > t->tokens) { /* the lanes past the last token may hold anything */
            ints real;
            for (int i = 0; i < LANES; i++) real[i] = -(tile.c + i < t->tokens);
            EACH_ENTRY g[j] = KEEP(real, g[j]);
        }
        if (t->db) EACH_ENTRY sums[j] += g[j];
        NAME(pack_gradient)(t, w, tile, tile.c - c, g);
    }
    for (int64_t j = 0; t->db && j < n; j++) t->db[v + j] += NAME(lane_sum)(sums[j]);
}

/* dx = weight.T G and dw += G x, slab by slab. */
static TARGET void NAME(backward)(const Task *t, Worker *w, int64_t part) {
    const int64_t first = part_start(t, part, t->width, BLOCK), pitch = t->token_pitch;
    const int64_t x_gap = words(t, t->tokens) * PANEL, turns = t->dw.vocab_last;
    EACH_BLOCK EACH_GROUP {
        const int64_t steps = words(t, tokens), padded = pieces(tokens, LANES) * LANES;
        NAME(block_gradient)(t, w, v, n, c, tokens);
        if (turns) NAME(turn_gradient)(w, n, steps);
        EACH(h, depth, 0, t->hidden, SLAB) {
            /* The operands of dw's product: G and x, or if it is [H, W], their transposes. */
            Strided a = {w->block, PITCH(GROUP), 1};
            Panels b = {w->turned, GROUP * PANEL, w->panels};
            if (turns) {
                a = (Strided){t->x_t + h * t->x_pitch + words(t, c), t->x_pitch, 1};
                const int stays_in_l2 = t->hidden * steps * 4 <= t->l2 / 4;
                if (!stays_in_l2) wish(w, region(a.data, depth, steps, a.row));
            } else if (t->dw.data) {
                b.data = t->x + h / PANEL * x_gap + words(t, c) * PANEL, b.gap = x_gap;
            }
            if (t->dx) wish(w, next_cell(t, &t->weight, v, h, SLAB));
            if (h + depth == t->hidden) { /* any sooner, and they would be evicted again */
                wish(w, next_logits(t, &t->logits, v, c, tokens));
                wish(w, next_logits(t, &t->teacher, v, c, tokens));
            }
            if (t->dx) {
                const float *dx = t->dx + (part * t->hidden + h) * pitch + c;
                const Region cell = cell_of(t, &t->weight, v, h, SLAB);
                const Panels g = {w->panels, BLOCK * PANEL, b.data};
                NAME(multiply)(t, w, region(dx, depth, padded, pitch),
                               NAME(weight_operand)(t, w, cell, 0), g, words(t, n), v > first);
            }
            if (t->dw.data)
                NAME(multiply)(t, w, cell_of(t, &t->dw, v, h, SLAB), a, b, steps,
                               c > 0 || !t->dw_is_empty);
            forget_wishes(w);
        }
    }
}

/* Rounds the `width` numbers of dw, times a factor, to bfloat16, in one part. It gives dw's pages
 * back to the system as it goes, so that the two never take more memory than dw did. */
static TARGET void NAME(consume)(const Task *t, Worker *w, int64_t part) {
    const uintptr_t huge = 1 << 21;
    const float *const from = (const float *)t->dw.data, factor = t->factor;
    uint16_t *const to = t->rounded;
    uintptr_t kept = ((uintptr_t)from + huge - 1) & -huge;
    EACH(start, n, 0, t->width, huge / sizeof *from) {
        for (int64_t j = start; j < start + n; j++) to[j] = to_bfloat16(from[j] * factor) >> 16;
        for (; kept + huge <= (uintptr_t)(from + start + n); kept += huge)
            madvise((void *)kept, huge, MADV_DONTNEED);
    }
}

#include "decode.h"
#include "sparse.h"

static const Pass NAME(passes)[] = {
    NAME(forward),    NAME(divergence), NAME(overwrite),       NAME(backward),
    NAME(few_logits), NAME(sample),     NAME(sparse_backward), NAME(consume),
};

#undef NAME
#undef LANES
#undef VECTORS
#undef TARGET
#undef FMA
#undef NATIVE
