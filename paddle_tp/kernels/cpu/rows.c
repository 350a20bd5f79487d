/* The CPU row kernel: a plain shared library, which rows.py loads with ctypes.
 * kernels/interface.py says what each pass computes; rows.py and sparse.py mirror the structs. */

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "columns.h"

#define BLOCK 512
#define MAX_THREADS 256
#define SCRATCH _Alignas(64) float

typedef struct {
    float *raw;
    const float *bias;
    int64_t stride, width;
    double softcap, temperature; /* a softcap of 0 is none */
} Logits;

typedef struct {
    Logits logits;
    const int64_t *labels;
    const float *class_weight;
    float *max, *sum, *label, *total, *moment, *argmax;
} StatisticsTask;

typedef struct {
    Logits logits;
    const int64_t *labels;
    const float *class_weight;
    const float *max, *exp, *label, *total, *moment;
} GradientTask;

typedef struct {
    Logits logits;
    const float *max, *log_sum;
} Distribution;

typedef struct {
    Distribution student, teacher;
    double share;
    float *teacher_term, *student_term;
    const float *scale;
} DivergenceTask;

typedef struct {
    const float *cut; /* the threshold, as a value of exp(s - max) */
    const double *offsets;
    float *count;
    uint32_t *kept; /* a bit for each logit */
    GradientTask gradient; /* last, since its mirror in rows.py is longer */
} SampleTask;

typedef struct {
    const int64_t *starts;
    const Entry *entries;
    float *tokens, *matrix; /* [C, H] packed; [V, H], or [H, V] if `hidden_major` */
    int64_t hidden, width, stride, hidden_major, part_size;
} ProductTask;

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
typedef int32_t quad_order __attribute__((vector_size(16)));
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (quad_order){__VA_ARGS__})
#endif

/* For the products, a `row` is one part of the work. */
typedef void (*Pass)(const void *task, int64_t row);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

/* Adding 0 keeps this a vector loop. As memcpy it becomes `rep movs`, which is slow to start. */
#define COPY(to, from, n) for (int64_t j = 0; j < (n); j++) (to)[j] = (from)[j] + 0.0f

/* The baseline needs no check: SSE2 on x86-64, NEON on ARM64, scalar code elsewhere. */
#define NAME(name) name##_baseline
#define LANES 4
#define TARGET
#ifdef __aarch64__
#include <arm_neon.h>
#define FMA(a, b, c) ((floats)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b)))
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#include "passes.h"

#ifdef __x86_64__
#include <immintrin.h>

#define NAME(name) name##_avx2
#define LANES 8
#define TARGET __attribute__((target("avx2,fma")))
#define FMA(a, b, c) ((floats)_mm256_fmadd_ps((__m256)(a), (__m256)(b), (__m256)(c)))
#include "passes.h"

#define NAME(name) name##_avx512
#define LANES 16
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

int best_instruction_set(void) {
    if (HAS_AVX512) return 2;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#else
static const Pass *const instruction_sets[] = {passes_baseline};

int best_instruction_set(void) { return 0; }
#endif

typedef struct {
    Pass pass;
    const void *task;
    int64_t rows;
    _Atomic int64_t next;
} Queue;

static void *drain(void *argument) {
    Queue *queue = argument;
    for (int64_t row; (row = atomic_fetch_add(&queue->next, 1)) < queue->rows;)
        queue->pass(queue->task, row);
    return NULL;
}

/* Rows are independent, so the result does not depend on the number of threads. The threads are
 * our own because a second OpenMP runtime beside Paddle's can deadlock or abort. */
void run_pass(int instruction_set, int pass, const void *task, int64_t rows, int threads) {
    Queue queue = {instruction_sets[instruction_set][pass], task, rows, 0};
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started < smaller(threads - 1, MAX_THREADS) &&
           pthread_create(&helpers[started], NULL, drain, &queue) == 0)
        started++;
    drain(&queue);
    while (started > 0) pthread_join(helpers[--started], NULL);
}

/* Zeroes fresh memory. Huge pages make that several times cheaper for a weight's gradient. */
void clear(void *memory, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    uintptr_t page = sysconf(_SC_PAGESIZE), start = ((uintptr_t)memory + page - 1) & -page;
    if (bytes >= 1 << 22) madvise((void *)start, bytes - page, MADV_HUGEPAGE);
#endif
    memset(memory, 0, bytes);
}
