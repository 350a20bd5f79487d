/* Copies that change a dtype or a layout: widening, rounding, pairing and transposing. */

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
typedef int32_t four __attribute__((vector_size(16)));
#ifdef __clang__ /* `order` is the vector type of the indices */
#define SHUFFLE(order, ...) __builtin_shufflevector(__VA_ARGS__)
#else
#define SHUFFLE(order, a, b, ...) __builtin_shuffle(a, b, (order){__VA_ARGS__})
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
            quad low_ab = SHUFFLE(four, a, b, 0, 4, 1, 5), high_ab = SHUFFLE(four, a, b, 2, 6, 3, 7);
            quad low_cd = SHUFFLE(four, c, d, 0, 4, 1, 5), high_cd = SHUFFLE(four, c, d, 2, 6, 3, 7);
            *(quad *)out = SHUFFLE(four, low_ab, low_cd, 0, 1, 4, 5);
            *(quad *)(out + to_stride) = SHUFFLE(four, low_ab, low_cd, 2, 3, 6, 7);
            *(quad *)(out + 2 * to_stride) = SHUFFLE(four, high_ab, high_cd, 0, 1, 4, 5);
            *(quad *)(out + 3 * to_stride) = SHUFFLE(four, high_ab, high_cd, 2, 3, 6, 7);
        }
    for (int64_t i = 0; i < from.rows; i++)
        for (int64_t j = i < rows ? columns : 0; j < from.columns; j++)
            to[j * to_stride + i] = data[i * stride + j];
}
