/* The one pool of threads, which all passes and all callers share.
 *
 * Idle threads sleep, so none spins on a core that Paddle needs. They are our own because a second
 * OpenMP runtime beside Paddle's can deadlock or abort. */

typedef void (*Pass)(const Task *task, Worker *worker, int64_t part);

typedef struct Job {
    Pass pass;
    const Task *task;
    int64_t taken, finished, failed; /* parts */
    struct Job *next;
} Job;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    Job *waiting; /* the jobs with parts that nobody has taken */
    int64_t threads;
} Pool;

#define EMPTY_POOL {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER}
static Pool pool = EMPTY_POOL;

/* A forked child has none of the threads, and perhaps a lock that one of them held. */
static void forget_pool(void) { pool = (Pool)EMPTY_POOL; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_pool);
}

/* Runs a waiting job's next part. The lock is held before and after, but not meanwhile. */
static void run_part(Job *job) {
    const int64_t part = job->taken++;
    if (job->taken == job->task->parts) {
        Job **link = &pool.waiting;
        while (*link != job) link = &(*link)->next;
        *link = job->next;
    }
    pthread_mutex_unlock(&pool.lock);
    /* Not posix_memalign: glibc's cannot reuse what the last pass freed, so the heap would grow. */
    char *const memory = malloc(sizeof(Worker) + 64);
    const int failed = !memory;
    if (memory) {
        Worker *const worker = (Worker *)(memory + -(uintptr_t)memory % 64);
        forget_wishes(worker);
        job->pass(job->task, worker, part);
        free(memory);
    }
    pthread_mutex_lock(&pool.lock);
    job->failed += failed;
    if (++job->finished == job->task->parts) pthread_cond_broadcast(&pool.has_finished);
}

static void *serve(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;)
        if (pool.waiting)
            run_part(pool.waiting);
        else
            pthread_cond_wait(&pool.has_work, &pool.lock);
    return NULL;
}

/* Runs all parts of a task, and returns how many failed. The caller takes parts too, so the task
 * gets done even if no thread can be started, or all are busy. */
static int64_t run_on_pool(Pass pass, const Task *task) {
    pthread_mutex_lock(&pool.lock);
    Job job = {pass, task, .next = pool.waiting};
    pool.waiting = &job;
    for (pthread_t thread; pool.threads < task->parts - 1; pool.threads++) {
        if (pthread_create(&thread, NULL, serve, NULL)) break;
        pthread_detach(thread);
    }
    for (int64_t i = 1; i < task->parts; i++) pthread_cond_signal(&pool.has_work);
    while (job.taken < task->parts) run_part(&job);
    while (job.finished < task->parts) pthread_cond_wait(&pool.has_finished, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
    return job.failed;
}
