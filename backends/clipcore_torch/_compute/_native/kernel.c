/* Measures or scales the rows of many CPU tensors in one call. Start reading at clipcore_run.
 *
 * The rows are cut into tasks of similar size, and threads take batches of consecutive tasks. This
 * file uses neither Python's headers nor PyTorch's, so one build serves every release of both. Sums
 * of squares are accurate at any magnitude. No result depends on the number of threads or on the
 * instruction set.
 */

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

enum dtype { FLOAT32, BFLOAT16, FLOAT16 };
/* The operations before SCALE only read, and give a sum for each row. The others write. */
enum operation { SQUARED_NORMS, SQUARED_DISTANCES, DOT_PRODUCTS, SCALE, SHRINK_CHANGES };
enum {
    LANES = 32,             /* This many partial sums hide the latency of an addition. */
    BLOCK = 1024,           /* This many elements are widened, or summed in float32, at a time. */
    TASK = 1 << 15,         /* A task has at most this many elements. */
    MIN_THREADED = 1 << 17, /* Fewer elements than this do not repay waking the threads. */
    BATCHES_PER_THREAD = 4,
};

/* A tensor without gaps, as rows of equal length. `other` is the address of a second tensor
 * with the same layout, for the operations on pairs. */
typedef struct { int64_t address, other, dtype, rows, length; } matrix;

/* Several short rows, or a part of one long row. */
typedef struct {
    const matrix *m;
    int64_t start, rows, length;
    int64_t first_row;   /* The index of the task's first row among the rows of all tensors. */
    int64_t work_before; /* The number of elements in all earlier tasks. */
    double sum;
} task;

/* One call of clipcore_run. `work` is the number of elements in all of its tasks. */
typedef struct {
    enum operation operation;
    double *values;
    task *tasks;
    int64_t task_count, work, batch_count;
    atomic_int_fast64_t next_batch;
} job;

/* Vectors of eight lanes, at any address. Compilers do not vectorise all loops by themselves. */
typedef float floats __attribute__((vector_size(32), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(32), aligned(2), may_alias));

typedef void (*gomp_parallel)(void (*)(void *), void *, unsigned, unsigned);

/* On x86 without F16C, _Float16 is emulated, and slower than PyTorch. */
#if defined(__F16C__) || (defined(__FLT16_MANT_DIG__) && defined(__aarch64__))
const int clipcore_has_float16 = 1;
#else
const int clipcore_has_float16 = 0;
#endif

static inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

static inline void widen_float16(const uint16_t *from, float *restrict to, int64_t count) {
    int64_t i = 0;
#if defined(__F16C__)
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(from + i))));
    for (; i < count; i++) to[i] = _cvtsh_ss(from[i]);
#elif defined(__FLT16_MANT_DIG__)
    for (; i < count; i++) to[i] = ((const _Float16 *)from)[i];
#endif
}

static inline void narrow_float16(const float *from, uint16_t *restrict to, int64_t count) {
    int64_t i = 0;
#if defined(__F16C__)
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(to + i), _mm256_cvtps_ph(_mm256_loadu_ps(from + i), 0));
    for (; i < count; i++) to[i] = _cvtss_sh(from[i], 0);
#elif defined(__FLT16_MANT_DIG__)
    for (; i < count; i++) ((_Float16 *)to)[i] = (_Float16)from[i];
#endif
}

static inline float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Rounds to the nearest bfloat16, with ties to even. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

/* Returns up to BLOCK elements as float32, in place if they are float32 and else in `buffer`. */
static inline const float *load_block(
    int64_t address, enum dtype dtype, int64_t start, int64_t count, float *restrict buffer
) {
    if (dtype == FLOAT32) return (const float *)(intptr_t)address + start;
    const uint16_t *halves = (const uint16_t *)(intptr_t)address + start;
    if (dtype == FLOAT16)
        widen_float16(halves, buffer, count);
    else
        for (int64_t i = 0; i < count; i++) buffer[i] = from_bfloat16(halves[i]);
    return buffer;
}

static inline float sum_lanes(const floats sums[4]) {
    floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return ((all[0] + all[4]) + (all[2] + all[6])) + ((all[1] + all[5]) + (all[3] + all[7]));
}

/* Sums a block's squares in float32. With so few in each lane, that is good to a few parts in 1e7.
 * `count` must be a multiple of LANES. */
static inline float float_squares(const float *x, int64_t count) {
    floats sums[4] = {0};
    for (int64_t i = 0; i < count; i += LANES)
        for (int j = 0; j < 4; j++) {
            floats chunk = *(const floats *)(x + i + 8 * j);
            sums[j] += chunk * chunk;
        }
    return sum_lanes(sums);
}

/* Does the same for bfloat16, on two elements at a time, which needs no buffer and no shuffle. */
static inline float bfloat16_squares(const uint16_t *x, int64_t count) {
    floats sums[4] = {0};
    for (int64_t i = 0; i < count; i += LANES)
        for (int j = 0; j < 4; j += 2) {
            words pairs = *(const words *)(x + i + 8 * j);
            floats lows = (floats)(pairs << 16), highs = (floats)(pairs & 0xFFFF0000);
            sums[j] += lows * lows;
            sums[j + 1] += highs * highs;
        }
    return sum_lanes(sums);
}

/* Sums squares in double precision, where no square of a float32 overflows or underflows. */
static double double_squares(const float *x, int64_t count) {
    int has_nonzero = 0;
    for (int64_t i = 0; i < count; i++) has_nonzero |= x[i] != 0;
    double total = 0;
    for (int64_t i = 0; has_nonzero && i < count; i++) total += (double)x[i] * (double)x[i];
    return total;
}

static inline int is_in_range(float squares) { return squares > 1e-28f && squares < 1e38f; }

/* Sums the squares of at most BLOCK elements, or of their differences from `other`. It tries
 * float32 first, and double precision if that sum is out of range. */
static inline double block_squares(const matrix *m, int is_distance, int64_t start, int64_t count) {
    float buffer[BLOCK], other_buffer[BLOCK], differences[BLOCK], sum;
    int fills_lanes = count % LANES == 0;
    if (m->dtype == BFLOAT16 && fills_lanes && !is_distance) {
        sum = bfloat16_squares((const uint16_t *)(intptr_t)m->address + start, count);
        if (is_in_range(sum)) return sum;
    }
    const float *x = load_block(m->address, m->dtype, start, count, buffer);
    if (is_distance) {
        const float *y = load_block(m->other, m->dtype, start, count, other_buffer);
        for (int64_t i = 0; i < count; i++) differences[i] = x[i] - y[i];
        x = differences;
    }
    if (fills_lanes && is_in_range(sum = float_squares(x, count))) return sum;
    return double_squares(x, count);
}

static double sum_of_squares(const matrix *m, int is_distance, int64_t start, int64_t length) {
    int64_t tail_start = length - length % LANES;
    double total = 0;
    for (int64_t done = 0; done < tail_start; done += BLOCK)
        total += block_squares(m, is_distance, start + done, min64(BLOCK, tail_start - done));
    if (tail_start < length)
        total += block_squares(m, is_distance, start + tail_start, length - tail_start);
    return total;
}

static double sum_of_products(const matrix *m, int64_t start, int64_t length) {
    double total = 0;
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK], other_buffer[BLOCK];
        int64_t count = min64(BLOCK, length - done), i = 0;
        const float *x = load_block(m->address, m->dtype, start + done, count, buffer);
        const float *y = load_block(m->other, m->dtype, start + done, count, other_buffer);
        floats sums[4] = {0};
        for (; i + LANES <= count; i += LANES)
            for (int j = 0; j < 4; j++)
                sums[j] += *(const floats *)(x + i + 8 * j) * *(const floats *)(y + i + 8 * j);
        total += sum_lanes(sums);
        for (; i < count; i++) total += (double)x[i] * (double)y[i];
    }
    return total;
}

/* Moves elements to a fraction of the way from `other`. A fraction of 0 also removes a NaN. */
static void shrink_change(const matrix *m, float fraction, int64_t start, int64_t length) {
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK], other_buffer[BLOCK];
        int64_t count = min64(BLOCK, length - done);
        float *x = (float *)load_block(m->address, m->dtype, start + done, count, buffer);
        const float *y = load_block(m->other, m->dtype, start + done, count, other_buffer);
        if (fraction == 0)
            memcpy(x, y, count * sizeof(float));
        else
            for (int64_t i = 0; i < count; i++) x[i] = y[i] + fraction * (x[i] - y[i]);
        uint16_t *halves = (uint16_t *)(intptr_t)m->address + start + done;
        if (m->dtype == FLOAT16) narrow_float16(x, halves, count);
        if (m->dtype == BFLOAT16)
            for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat16(x[i]);
    }
}

static void scale(const matrix *m, float factor, int64_t start, int64_t length) {
    if (m->dtype == FLOAT32) {
        float *x = (float *)(intptr_t)m->address + start;
        for (int64_t i = 0; i < length; i++) x[i] *= factor;
        return;
    }
    uint16_t *x = (uint16_t *)(intptr_t)m->address + start;
    if (m->dtype == BFLOAT16) {
        for (int64_t i = 0; i < length; i++) x[i] = to_bfloat16(from_bfloat16(x[i]) * factor);
        return;
    }
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK];
        int64_t count = min64(BLOCK, length - done);
        widen_float16(x + done, buffer, count);
        for (int64_t i = 0; i < count; i++) buffer[i] *= factor;
        narrow_float16(buffer, x + done, count);
    }
}

static void run_task(const job *job, task *task) {
    for (int64_t row = 0; row < task->rows; row++) {
        int64_t start = task->start + row * task->length;
        double *value = job->values + task->first_row + row;
        if (job->operation >= SCALE) {
            if (*value != 1)
                (job->operation == SCALE ? scale : shrink_change)(
                    task->m, *value, start, task->length
                );
            continue;
        }
        task->sum = job->operation == DOT_PRODUCTS
            ? sum_of_products(task->m, start, task->length)
            : sum_of_squares(task->m, job->operation == SQUARED_DISTANCES, start, task->length);
        /* The parts of a long row are added up later, in a fixed order. */
        if (task->m->length <= TASK) *value = task->sum;
    }
}

/* Finds where a batch starts, so that all batches have about the same number of elements. */
static int64_t first_task(const job *job, int64_t batch) {
    int64_t low = 0, high = job->task_count, work = job->work * batch / job->batch_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (job->tasks[middle].work_before < work) low = middle + 1; else high = middle;
    }
    return low;
}

static void run_batches(void *argument) {
    job *job = argument;
    for (int64_t batch; (batch = atomic_fetch_add(&job->next_batch, 1)) < job->batch_count;) {
        int64_t stop = first_task(job, batch + 1);
        for (int64_t i = first_task(job, batch); i < stop; i++) run_task(job, job->tasks + i);
    }
}

static void *run_batches_in_thread(void *job) {
    run_batches(job);
    return NULL;
}

/* Runs the job without OpenMP. Starting a thread takes as long as processing 2^19 elements. */
static void run_in_new_threads(job *job, int64_t threads) {
    int64_t wanted = min64(threads - 1, job->work >> 20), started = 0;
    pthread_t workers[wanted + 1];
    while (started < wanted && !pthread_create(workers + started, NULL, run_batches_in_thread, job))
        started++;
    run_batches(job);
    while (started--) pthread_join(workers[started], NULL);
}

/* Counts the tasks and their elements. If `job->tasks` is allocated, this also fills it. */
static void plan_tasks(job *job, const matrix *matrices, int64_t count) {
    int64_t first_row = 0;
    job->task_count = job->work = 0;
    for (const matrix *m = matrices; m < matrices + count; first_row += m->rows, m++) {
        if (m->length == 0) continue;
        int64_t rows_per_task = m->length < TASK ? TASK / m->length : 1;
        for (int64_t row = 0; row < m->rows; row += rows_per_task) {
            int64_t rows = min64(rows_per_task, m->rows - row);
            for (int64_t done = 0; done < m->length; done += TASK) {
                int64_t start = row * m->length + done, length = min64(TASK, m->length - done);
                if (job->tasks)
                    job->tasks[job->task_count] =
                        (task){m, start, rows, length, first_row + row, job->work, 0};
                job->task_count++;
                job->work += rows * length;
            }
        }
    }
}

/* Runs one operation on `count` matrices. Returns 0, or 1 if memory ran out.
 *
 * `values` has a number for each row. That is the row's factor if the operation writes. Otherwise
 * it must be 0, and is replaced by the row's sum. `openmp` is OpenMP's GOMP_parallel, or NULL. */
int clipcore_run(
    int operation, const matrix *matrices, int64_t count, double *values, int threads,
    gomp_parallel openmp
) {
    job job = {.operation = operation, .values = values, .batch_count = 1};
    plan_tasks(&job, matrices, count);
    if (!(job.tasks = malloc((job.task_count + 1) * sizeof(task)))) return 1;
    plan_tasks(&job, matrices, count);

    if (threads < 2 || job.work < MIN_THREADED) {
        run_batches(&job);
    } else {
        job.batch_count = (int64_t)threads * BATCHES_PER_THREAD;
        /* Ask for all threads, as PyTorch does. OpenMP ends those that a smaller team omits. */
        if (openmp) openmp(run_batches, &job, threads, 0); else run_in_new_threads(&job, threads);
    }
    for (const task *task = job.tasks; task < job.tasks + job.task_count; task++)
        if (operation < SCALE && task->m->length > TASK) values[task->first_row] += task->sum;
    free(job.tasks);
    return 0;
}
