/* Vector arithmetic on LANES floats, in GCC's and Clang's vector extensions.
 * It is compiled once for each instruction set, with the macros that kernel.c explains. */

#define floats NAME(floats)
#define ints NAME(ints)
#define bits NAME(bits)
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

#define INLINE ALWAYS_INLINE TARGET
#define AT(pointer) (*(floats *)(pointer))
#define TILE _Alignas(64) floats
#define SPLAT(x) ((float)(x) - (floats){0})
#define SELECT(mask, a, b) ((floats)(((mask) & (ints)(a)) | (~(mask) & (ints)(b))))
#define KEEP(mask, a) ((floats)((mask) & (ints)(a)))
#define ZIPPED(i) i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19
#ifdef __clang__ /* With a count it unrolls before it inlines, and vectors then lie in memory. */
#define UNROLLED _Pragma("clang loop unroll(full)") for
#else
#define UNROLLED _Pragma("GCC unroll 16") for
#endif

/* Ignores NaN in `a`. */
INLINE floats NAME(larger)(floats a, floats b) {
#if LANES == 8
    return (floats)_mm256_max_ps((__m256)a, (__m256)b);
#elif NATIVE
    return (floats)_mm512_max_ps((__m512)a, (__m512)b);
#else
    return SELECT(a > b, a, b);
#endif
}

/* As in convert.h, but in the lower half. */
INLINE bits NAME(to_bfloat16)(floats x) {
    const floats rounded = (floats)((bits)x + 0x7fff + ((bits)x >> 16 & 1));
    return (bits)SELECT(x == x, rounded, SPLAT(NAN)) >> 16;
}

/* As in convert.h, but in squares of 16 where the registers hold one. Zipping its upper half with
 * its lower half, four times over, transposes it. */
static TARGET void NAME(transpose)(float *to, int64_t to_stride, Region from) {
#if LANES == 16
    const int64_t rows = from.rows & -16, columns = from.columns & -16, stride = from.stride;
    const float *data = (const float *)from.data;
    for (int64_t i = 0; i < rows; i += 16)
        for (int64_t j = 0; j < columns; j += 16) {
            floats x[5][16];
            UNROLLED (int k = 0; k < 16; k++) x[0][k] = AT(data + (i + k) * stride + j);
            UNROLLED (int n = 0; n < 4; n++) UNROLLED (int k = 0; k < 8; k++) {
                x[n + 1][2 * k] = SHUFFLE(ints, x[n][k], x[n][k + 8], ZIPPED(0), ZIPPED(4));
                x[n + 1][2 * k + 1] = SHUFFLE(ints, x[n][k], x[n][k + 8], ZIPPED(8), ZIPPED(12));
            }
            UNROLLED (int k = 0; k < 16; k++) AT(to + (j + k) * to_stride + i) = x[4][k];
        }
    transpose(to + columns * to_stride, to_stride,
              region(data + columns, rows, from.columns - columns, stride));
    to += rows, from = region(data + rows * stride, from.rows - rows, from.columns, stride);
#endif
    transpose(to, to_stride, from);
}

INLINE double NAME(lane_sum)(floats x) {
    double sum = 0;
    for (int i = 0; i < LANES; i++) sum += x[i];
    return sum;
}

/* Splits exp(x) into power * (1 + result), with power = 2^n and |x - n ln 2| <= ln 2 / 2.
 * The minimax polynomial of degree 6 is then off by less than 4e-9. */
INLINE floats NAME(exp_parts)(floats x, floats *power) {
    /* Adding this leaves n + 127, the power's exponent, in the low bits. */
    const floats rounder = SPLAT(0x1.8p23f + 127);
    floats shifted = FMA(x, SPLAT(M_LOG2E), rounder);
    floats n = shifted - rounder;
    floats r = FMA(n, SPLAT(-0x1.62ep-1f), x); /* ln 2 in two parts, the first product exact */
    r = FMA(n, SPLAT(0x1.62ep-1 - M_LN2), r);
    *power = (floats)((bits)shifted << 23);
    /* Terms are paired, since the length of the chain of dependencies sets the speed. */
    floats square = r * r;
    floats low = FMA(r, SPLAT(0.16666521), SPLAT(0.49999994));
    floats high = FMA(square, SPLAT(0.001381461), FMA(r, SPLAT(0.008368711), SPLAT(0.04166839)));
    return FMA(square, FMA(square, high, low), r);
}

/* exp(x) for x up to about 0. NaN stays NaN. Results below exp(TINY) become 0, because denormal
 * numbers would slow the matmuls that follow. */
#define TINY -50
INLINE floats NAME(exp)(floats x) {
    const ints counts = ~(x < SPLAT(TINY));
    floats power, rest = NAME(exp_parts)(KEEP(counts, x), &power);
    return KEEP(counts, FMA(power, rest, power));
}

/* tanh(x) and its slope, from exp(-2|x|) - 1 so that both keep their relative accuracy. */
INLINE floats NAME(tanh)(floats x, floats *slope) {
    ints sign = (ints)x & INT32_MIN;
    floats size = (floats)((ints)x ^ sign);
    ints flat = size > SPLAT(12);
    floats power, rest = NAME(exp_parts)(SELECT(flat, SPLAT(12), size) * -2.0f, &power);
    floats less_one = FMA(power, rest, power - 1.0f);
    floats inverse = 1.0f / (less_one + 2.0f);
    *slope = KEEP(~flat, FMA(power, rest, power) * 4.0f * inverse * inverse);
    return (floats)((ints)((0.0f - less_one) * inverse) | sign);
}

/* log(exp(a) + exp(b)), with log(1 + e) as the series of 2 atanh(e / (2 + e)). */
INLINE floats NAME(log_add_exp)(floats a, floats b) {
    floats e = NAME(exp)((floats)((ints)(a - b) | INT32_MIN));
    floats u = e / (e + 2.0f), square = u * u, series = SPLAT(2.0 / 13);
    for (int k = 11; k > 0; k -= 2) series = FMA(square, series, SPLAT(2.0 / k));
    return FMA(u, series, NAME(larger)(a, b));
}

/* probability * x, where 0 * inf is 0: a bias of -inf rules an entry out. */
INLINE floats NAME(weighted)(floats probability, floats x) {
    return KEEP(probability != SPLAT(0), probability * x);
}
