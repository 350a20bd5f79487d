/* The CPU kernel: a plain shared library, which library.py loads with ctypes.
 * This file compiles passes.h once for each instruction set, and runs a pass on threads. */

#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "task.h"

#include "memory.h"

typedef void (*Pass)(const Task *task, Worker *worker, int64_t part);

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

typedef struct {
    Pass pass;
    const Task *task;
    int64_t first, last;
    int failed;
} Team;

/* Runs the parts from `first` to `last`, one a thread. Each thread starts those for half of its
 * parts, so that all run after log2(parts) starts. None outlives the pass: nothing spins on a core
 * that Paddle needs, and neither a fork nor a second caller finds any state. The threads are our
 * own because a second OpenMP runtime beside Paddle's can deadlock or abort. */
static void *run_team(void *argument) {
    Team *team = argument;
    if (team->last - team->first == 1) {
        Worker *worker;
        if ((team->failed = posix_memalign((void **)&worker, 64, sizeof *worker))) return NULL;
        forget_wishes(worker);
        team->pass(team->task, worker, team->first);
        free(worker);
        return NULL;
    }
    Team low = *team, high = *team;
    low.last = high.first = (team->first + team->last) / 2;
    pthread_t thread;
    const int started = pthread_create(&thread, NULL, run_team, &high) == 0;
    run_team(&low);
    if (started)
        pthread_join(thread, NULL);
    else
        run_team(&high);
    team->failed = low.failed || high.failed;
    return NULL;
}

/* Returns 0, unless memory ran out. */
int run_pass(int instruction_set, int pass, const Task *task) {
    Team team = {instruction_sets[instruction_set][pass], task, 0, task->parts, 0};
    run_team(&team);
    return team.failed;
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
