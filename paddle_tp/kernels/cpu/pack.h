/* Packing: the weight and the logits' gradient as operands of the product. */

/* Copies a cell of the weight into the worker's, where its rows cannot share a cache set. */
static TARGET Strided NAME(copy_cell)(Worker *w, Region cell, int64_t dtype, int how) {
    const int64_t stride = cell.stride * cell.item, down = how == PAIR_ACROSS ? 2 : 1;
    float *to = w->cell;
    for (int64_t i = 0; i < cell.rows; i += down, to += PITCH(SLAB)) {
        const char *row = cell.data + i * stride;
        for (int64_t ahead = 8; ahead < 8 + down; ahead++)
            for (int64_t j = 0; j < cell.columns * cell.item; j += 64)
                __builtin_prefetch(row + ahead * stride + j);
        if (how == WIDEN)
            widen(to, row, cell.columns, dtype);
        else if (how == PAIR_ALONG)
            pair_along(to, row, cell.columns, dtype);
        else
            pair_across(to, row, i + 1 < cell.rows ? row + stride : NULL, cell.columns, dtype);
    }
    return (Strided){w->cell, PITCH(SLAB), 1};
}

/* A cell as the A of a product, whose rows are vocabulary entries, or else hidden units. It is read
 * where it lies if it consists of words already, and the sum runs along its rows. */
static TARGET Strided NAME(weight_operand)(const Task *t, Worker *w, Region cell, int of_entries) {
    const int64_t dtype = t->weight.dtype;
    if (of_entries == t->weight.vocab_last)
        return transposed(NAME(copy_cell)(w, cell, dtype, t->pairs ? PAIR_ACROSS : WIDEN));
    const int even = (cell.stride | cell.columns | (uintptr_t)cell.data / 2) % 2 == 0;
    if (t->pairs ? dtype == BFLOAT16 && even : dtype == FLOAT32)
        return (Strided){(const float *)cell.data, cell.stride / (1 + t->pairs), 1};
    return NAME(copy_cell)(w, cell, dtype, t->pairs ? PAIR_ALONG : WIDEN);
}

/* Stores a tile of the gradient G, whose first token is the group's c-th, for both products.
 * dx sums over the vocabulary, with G as its B; and dw over the tokens, with G as its A. */
INLINE void NAME(pack_gradient)(const Task *t, Worker *w, Tile tile, int64_t c, floats *g) {
    float *panel = w->panels + c / PANEL * PANEL * BLOCK + c % PANEL;
    if (!t->pairs) {
        if (t->dx) EACH_ENTRY AT(panel + j * PANEL) = g[j];
        if (t->dw.data) EACH_ENTRY AT(w->block + j * PITCH(GROUP) + c) = g[j];
        return;
    }
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
    for (int64_t j = 0; j < tile.n; j += 2) {
        const bits low = NAME(to_bfloat16)(g[j]);
        const bits high = j + 1 < tile.n ? NAME(to_bfloat16)(g[j + 1]) : (bits){0};
        float *row = w->block + j * PITCH(GROUP) + c / 2;
        AT(panel + j / 2 * PANEL) = (floats)(low | high << 16);
        *(halves *)row = __builtin_convertvector(low, halves);
        *(halves *)(row + PITCH(GROUP)) = __builtin_convertvector(high, halves);
    }
}

/* If dw is [H, W], G is the B of its product, and so is turned into panels of [GROUP, PANEL]. */
static TARGET void NAME(turn_gradient)(Worker *w, int64_t n, int64_t depth) {
    EACH(j, m, 0, n, PANEL) {
        float *panel = w->turned + j * GROUP;
        if (m < PANEL) memset(panel, 0, depth * PANEL * sizeof(float));
        NAME(transpose)(panel, PANEL, region(w->block + j * PITCH(GROUP), m, depth, PITCH(GROUP)));
    }
}
