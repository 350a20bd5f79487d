/* The CPU kernel: a plain shared library, which library.py loads with ctypes.
 * This file compiles passes.h once for each instruction set, and holds what Python calls. */

#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "task.h"

#include "memory.h"
#include "pool.h"

/* The baseline needs no check: SSE2 on x86-64, NEON on ARM64, scalar code elsewhere.
 * VECTORS is the width of the register tile: 2 with 16 registers, and 4 with 32. */
#define NAME(name) name##_baseline
#define LANES 4
#define TARGET
#ifdef __aarch64__
#include <arm_neon.h>
#define VECTORS 4
#define FMA(a, b, c) ((floats)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b)))
#else
#define VECTORS 2
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#include "passes.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAME(name) name##_avx2
#define LANES 8
#define VECTORS 2
#define TARGET __attribute__((target("avx2,fma")))
#define FMA(a, b, c) ((floats)_mm256_fmadd_ps((__m256)(a), (__m256)(b), (__m256)(c)))
#include "passes.h"

#define NAME(name) name##_avx512
#define LANES 16
#define VECTORS 4
#ifdef EMULATE_AVX512 /* lets the tests run the 16-lane code on any x86-64 */
#define HAS_AVX512 1
#define TARGET
#define FMA(a, b, c) ((a) * (b) + (c))
#else
#define HAS_AVX512 (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
#define TARGET __attribute__((target("avx512f,avx512dq")))
#define FMA(a, b, c) ((floats)_mm512_fmadd_ps((__m512)(a), (__m512)(b), (__m512)(c)))
#endif
#include "passes.h"

static const Pass *const instruction_sets[] = {passes_baseline, passes_avx2, passes_avx512};

int panel_width(int set) { return set == 2 ? panel_avx512 : set ? panel_avx2 : panel_baseline; }

int best_instruction_set(void) {
    if (HAS_AVX512) return 2;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#else
static const Pass *const instruction_sets[] = {passes_baseline};

int panel_width(int set) { return panel_baseline; }

int best_instruction_set(void) { return 0; }
#endif

/* Returns 0, unless memory ran out. */
int run_pass(int instruction_set, int pass, const Task *task) {
    return run_on_pool(instruction_sets[instruction_set][pass], task) > 0;
}

/* Huge pages make the first write to a weight's gradient several times cheaper. */
void prefer_huge_pages(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t page = sysconf(_SC_PAGESIZE), start = ((uintptr_t)memory + page - 1) & -page;
    if (bytes >= 1 << 22) madvise((void *)start, bytes - page, MADV_HUGEPAGE);
#endif
}

/* A stable counting sort. `starts` has width + 2 zeros; column j then begins at starts[j]. */
void sort_by_column(const Entry *entries, int64_t count, int64_t width, int64_t *starts,
                    Entry *sorted) {
    for (int64_t i = 0; i < count; i++) starts[entries[i].column + 2]++;
    for (int64_t j = 0; j < width; j++) starts[j + 2] += starts[j + 1];
    for (int64_t i = 0; i < count; i++) sorted[starts[entries[i].column + 1]++] = entries[i];
}
