/* The CPU kernel: a plain shared library, which library.py loads with ctypes.
 * This file compiles passes.h once for each instruction set, and holds what Python calls.
 *
 *     passes.h    the loops over the blocks of a chunk: start there
 *     multiply.h  the register tile, and the one matrix product around it
 *     pack.h      how the weight and the logits' gradient become its operands
 *     rows.h      the softmax's arithmetic between the products
 *
 * task.h defines the words that they use. */

#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "task.h"

#include "memory.h"

#include "convert.h"
#include "prefetch.h"

#include "pool.h"

/* An instruction set is its NAME, its TARGET attribute, the LANES of its vectors, its FMA, and
 * VECTORS, the width of the register tile: 2 with 16 registers, and 4 with 32. NATIVE allows x86
 * assembly. The baseline needs no check: SSE2 on x86-64, NEON on ARM64, scalar code elsewhere. */
#define NAME(name) name##_baseline
#define LANES 4
#define NATIVE 0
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
#include <cpuid.h>
#include <immintrin.h>

#define HAS __builtin_cpu_supports

#define NAME(name) name##_avx2
#define LANES 8
#define NATIVE 1
#define VECTORS 2
#define TARGET __attribute__((target("avx2,fma")))
#define FMA(a, b, c) ((floats)_mm256_fmadd_ps((__m256)(a), (__m256)(b), (__m256)(c)))
#include "passes.h"

#define NAME(name) name##_avx512
#define LANES 16
#define VECTORS 4
#ifdef EMULATE_AVX512 /* lets the tests run the 16-lane code on any x86-64 */
#define HAS_AVX512 1
#define IS_INTEL 1
#define NATIVE 0
#define TARGET
#define FMA(a, b, c) ((a) * (b) + (c))
#else
#define HAS_AVX512 (HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl"))
#define IS_INTEL __builtin_cpu_is("intel")
#define NATIVE 1
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl")))
#define FMA(a, b, c) ((floats)_mm512_fmadd_ps((__m512)(a), (__m512)(b), (__m512)(c)))
#endif
#include "passes.h"

static const Pass *const instruction_sets[] = {passes_baseline, passes_avx2, passes_avx512};

int panel_width(int set) { return set == 2 ? panel_avx512 : set ? panel_avx2 : panel_baseline; }

int best_instruction_set(void) {
    if (HAS_AVX512) return 2;
    return HAS("avx2") && HAS("fma");
}

/* Whether AVX-512 has a fast vdpbf16ps. Xeons with AMX have one that is slower than float32. */
int has_bfloat16(void) {
    unsigned last, a, b, c, d;
    if (!HAS_AVX512 || !__get_cpuid_count(7, 0, &last, &b, &c, &d) || last < 1) return 0;
    const int amx = d >> 22 & 1;
    return !amx && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
}
#else
static const Pass *const instruction_sets[] = {passes_baseline};

int panel_width(int set) { return panel_baseline; }

int best_instruction_set(void) { return 0; }

int has_bfloat16(void) { return 0; }
#endif

/* A core's data cache of level 1 or 2, in bytes; or a common size, if the system does not say. */
int cache_bytes(int level) {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    const long bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
    if (bytes > 0) return bytes;
#endif
    return level == 1 ? 32 << 10 : 512 << 10;
}

int task_bytes(void) { return sizeof(Task); }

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

/* Several times as fast as NumPy's. */
void copy_transposed(float *to, int64_t to_stride, const float *from, int64_t rows, int64_t columns,
                     int64_t stride) {
    EACH(i, m, 0, rows, LINE) EACH(j, n, 0, columns, BLOCK)
        transpose(to + j * to_stride + i, to_stride, region(from + i * stride + j, m, n, stride));
}

/* A stable counting sort. `starts` has width + 2 zeros; column j then begins at starts[j]. */
void sort_by_column(const Entry *entries, int64_t count, int64_t width, int64_t *starts,
                    Entry *sorted) {
    for (int64_t i = 0; i < count; i++) starts[entries[i].column + 2]++;
    for (int64_t j = 0; j < width; j++) starts[j + 2] += starts[j + 1];
    for (int64_t i = 0; i < count; i++) sorted[starts[entries[i].column + 1]++] = entries[i];
}
