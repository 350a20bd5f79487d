/* The processor's limit: independent multiply-adds on the widest vectors, with no memory access. */

#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#ifdef __aarch64__
#define SUMS 24
#else
#define SUMS 12
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));

float multiply_add(int64_t count, float factor) {
    floats sums[SUMS], total = {0}, term = total + factor;
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) sums[i] = term * (float)i;
    for (; count > 0; count -= SUMS * LANES)
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * term + term;
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; i++) total += sums[i];
    for (int i = 1; i < LANES; i++) total[0] += total[i];
    return total[0];
}
