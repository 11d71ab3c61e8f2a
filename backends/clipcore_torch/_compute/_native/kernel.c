/* Passes over the rows of many CPU tensors in one call.
 *
 * It uses neither Python's headers nor PyTorch's, so one build serves every release of both. Sums
 * hold at any magnitude, and their bits depend neither on the threads nor on the instruction set.
 */

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

enum kind { FLOAT32, BFLOAT16, FLOAT16 };
enum pass { SQUARES, SQUARED_DISTANCES, PRODUCTS, SCALE, MOVE_BACK };
enum {
    LANES = 32,         /* Partial sums, enough to hide the latency of an addition. */
    BLOCK = 1024,       /* Elements that are widened, or summed in float32, at a time. */
    TASK = 1 << 15,     /* Elements that one thread takes at least. */
    THREADED = 1 << 17, /* Fewer elements do not repay waking the threads. */
    SHARES_A_THREAD = 4,
};

/* A tensor without gaps, as rows of equal length. `other` is for a pass over two. */
typedef struct { int64_t address, other, kind, rows, length; } matrix;

/* Several short rows, or a stretch of a long one. */
typedef struct {
    const matrix *of;
    int64_t start, rows, length;
    int64_t result;      /* The place of its first row among all tensors' rows. */
    int64_t work_before; /* The elements of all earlier tasks. */
    double sum;
} task;

typedef struct {
    enum pass pass;
    double *values;
    task *tasks;
    int64_t task_count, work, shares;
    atomic_int_fast64_t next_share;
} job;

/* Eight lanes, at any address. A compiler that is left to find them misses some. */
typedef float floats __attribute__((vector_size(32), aligned(2), may_alias));
typedef uint32_t words __attribute__((vector_size(32), aligned(2), may_alias));

typedef void (*team_runner)(void (*)(void *), void *, unsigned, unsigned);

/* On x86 without F16C, _Float16 is emulated, and slower than PyTorch. */
#if defined(__F16C__) || (defined(__FLT16_MANT_DIG__) && defined(__aarch64__))
const int clipcore_has_float16 = 1;
#else
const int clipcore_has_float16 = 0;
#endif

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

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

/* To the nearest, and halves to even. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

/* Up to BLOCK elements as float32: where they lie, or else in `buffer`. */
static inline const float *widened(
    int64_t address, enum kind kind, int64_t start, int64_t count, float *restrict buffer
) {
    if (kind == FLOAT32) return (const float *)(intptr_t)address + start;
    const uint16_t *halves = (const uint16_t *)(intptr_t)address + start;
    if (kind == FLOAT16)
        widen_float16(halves, buffer, count);
    else
        for (int64_t i = 0; i < count; i++) buffer[i] = from_bfloat16(halves[i]);
    return buffer;
}

static inline float sum_of(const floats sums[4]) {
    floats all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return ((all[0] + all[4]) + (all[2] + all[6])) + ((all[1] + all[5]) + (all[3] + all[7]));
}

/* A float32 sum is good to a few parts in 1e7 while each lane's is this short. */
static inline float quick_squares(const float *x, int64_t count) {
    floats sums[4] = {0};
    for (int64_t i = 0; i < count; i += LANES)
        for (int j = 0; j < 4; j++) {
            floats some = *(const floats *)(x + i + 8 * j);
            sums[j] += some * some;
        }
    return sum_of(sums);
}

/* Two at a time, which needs neither a buffer nor a shuffle. */
static inline float quick_bfloat16_squares(const uint16_t *x, int64_t count) {
    floats sums[4] = {0};
    for (int64_t i = 0; i < count; i += LANES)
        for (int j = 0; j < 4; j += 2) {
            words pairs = *(const words *)(x + i + 8 * j);
            floats lows = (floats)(pairs << 16), highs = (floats)(pairs & 0xFFFF0000);
            sums[j] += lows * lows;
            sums[j + 1] += highs * highs;
        }
    return sum_of(sums);
}

/* No square of a float32 overflows or vanishes in double precision. */
static double careful_squares(const float *x, int64_t count) {
    int has_any = 0;
    for (int64_t i = 0; i < count; i++) has_any |= x[i] != 0;
    double total = 0;
    for (int64_t i = 0; has_any && i < count; i++) total += (double)x[i] * (double)x[i];
    return total;
}

static inline int is_in_range(float squares) { return squares > 1e-28f && squares < 1e38f; }

/* Of at most BLOCK elements. */
static inline double block_squares(const matrix *of, int is_distance, int64_t start, int64_t count) {
    float buffer[BLOCK], other_buffer[BLOCK], differences[BLOCK], quick;
    int is_whole = count % LANES == 0;
    if (of->kind == BFLOAT16 && is_whole && !is_distance) {
        quick = quick_bfloat16_squares((const uint16_t *)(intptr_t)of->address + start, count);
        if (is_in_range(quick)) return quick;
    }
    const float *x = widened(of->address, of->kind, start, count, buffer);
    if (is_distance) {
        const float *y = widened(of->other, of->kind, start, count, other_buffer);
        for (int64_t i = 0; i < count; i++) differences[i] = x[i] - y[i];
        x = differences;
    }
    if (is_whole && is_in_range(quick = quick_squares(x, count))) return quick;
    return careful_squares(x, count);
}

static double sum_of_squares(const matrix *of, int is_distance, int64_t start, int64_t length) {
    int64_t whole = length - length % LANES;
    double total = 0;
    for (int64_t done = 0; done < whole; done += BLOCK)
        total += block_squares(of, is_distance, start + done, smaller(BLOCK, whole - done));
    if (whole < length) total += block_squares(of, is_distance, start + whole, length - whole);
    return total;
}

static double sum_of_products(const matrix *of, int64_t start, int64_t length) {
    double total = 0;
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK], other_buffer[BLOCK];
        int64_t count = smaller(BLOCK, length - done), i = 0;
        const float *x = widened(of->address, of->kind, start + done, count, buffer);
        const float *y = widened(of->other, of->kind, start + done, count, other_buffer);
        floats sums[4] = {0};
        for (; i + LANES <= count; i += LANES)
            for (int j = 0; j < 4; j++)
                sums[j] += *(const floats *)(x + i + 8 * j) * *(const floats *)(y + i + 8 * j);
        total += sum_of(sums);
        for (; i < count; i++) total += (double)x[i] * (double)y[i];
    }
    return total;
}

/* Keeps a share of the way from `other`. A share of 0 also clears a NaN. */
static void move_back(const matrix *of, float share, int64_t start, int64_t length) {
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK], other_buffer[BLOCK];
        int64_t count = smaller(BLOCK, length - done);
        float *x = (float *)widened(of->address, of->kind, start + done, count, buffer);
        const float *y = widened(of->other, of->kind, start + done, count, other_buffer);
        if (share == 0)
            memcpy(x, y, count * sizeof(float));
        else
            for (int64_t i = 0; i < count; i++) x[i] = y[i] + share * (x[i] - y[i]);
        uint16_t *halves = (uint16_t *)(intptr_t)of->address + start + done;
        if (of->kind == FLOAT16) narrow_float16(x, halves, count);
        if (of->kind == BFLOAT16)
            for (int64_t i = 0; i < count; i++) halves[i] = to_bfloat16(x[i]);
    }
}

static void scale(const matrix *of, float factor, int64_t start, int64_t length) {
    if (of->kind == FLOAT32) {
        float *x = (float *)(intptr_t)of->address + start;
        for (int64_t i = 0; i < length; i++) x[i] *= factor;
        return;
    }
    uint16_t *x = (uint16_t *)(intptr_t)of->address + start;
    if (of->kind == BFLOAT16) {
        for (int64_t i = 0; i < length; i++) x[i] = to_bfloat16(from_bfloat16(x[i]) * factor);
        return;
    }
    for (int64_t done = 0; done < length; done += BLOCK) {
        float buffer[BLOCK];
        int64_t count = smaller(BLOCK, length - done);
        widen_float16(x + done, buffer, count);
        for (int64_t i = 0; i < count; i++) buffer[i] *= factor;
        narrow_float16(buffer, x + done, count);
    }
}

static void run_task(const job *job, task *task) {
    for (int64_t row = 0; row < task->rows; row++) {
        int64_t start = task->start + row * task->length;
        double *value = job->values + task->result + row;
        if (job->pass >= SCALE) {
            if (*value != 1)
                (job->pass == SCALE ? scale : move_back)(task->of, *value, start, task->length);
            continue;
        }
        task->sum = job->pass == PRODUCTS
            ? sum_of_products(task->of, start, task->length)
            : sum_of_squares(task->of, job->pass == SQUARED_DISTANCES, start, task->length);
        if (task->of->length <= TASK) *value = task->sum;
    }
}

static int64_t first_task_of(const job *job, int64_t share) {
    int64_t low = 0, high = job->task_count, work = job->work * share / job->shares;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (job->tasks[middle].work_before < work) low = middle + 1; else high = middle;
    }
    return low;
}

static void run_shares(void *given) {
    job *job = given;
    for (int64_t share; (share = atomic_fetch_add(&job->next_share, 1)) < job->shares;) {
        int64_t stop = first_task_of(job, share + 1);
        for (int64_t i = first_task_of(job, share); i < stop; i++) run_task(job, job->tasks + i);
    }
}

static void *run_shares_in_thread(void *job) {
    run_shares(job);
    return NULL;
}

/* Where PyTorch has no OpenMP team to lend. Starting a thread takes as long as 2^19 elements. */
static void run_in_new_threads(job *job, int64_t threads) {
    int64_t wanted = smaller(threads - 1, job->work >> 20), started = 0;
    pthread_t helpers[wanted + 1];
    while (started < wanted && !pthread_create(helpers + started, NULL, run_shares_in_thread, job))
        started++;
    run_shares(job);
    while (started--) pthread_join(helpers[started], NULL);
}

/* Counts the tasks and the work, and lists the tasks too if the job has room for them. */
static void plan(job *job, const matrix *matrices, int64_t count) {
    int64_t result = 0;
    job->task_count = job->work = 0;
    for (const matrix *of = matrices; of < matrices + count; result += of->rows, of++) {
        if (of->length == 0) continue;
        int64_t rows_a_task = of->length < TASK ? TASK / of->length : 1;
        for (int64_t row = 0; row < of->rows; row += rows_a_task) {
            int64_t rows = smaller(rows_a_task, of->rows - row);
            for (int64_t done = 0; done < of->length; done += TASK) {
                int64_t start = row * of->length + done, length = smaller(TASK, of->length - done);
                if (job->tasks)
                    job->tasks[job->task_count] =
                        (task){of, start, rows, length, result + row, job->work, 0};
                job->task_count++;
                job->work += rows * length;
            }
        }
    }
}

/* `values` has a number for each row: a factor, or 0 to be replaced by the row's sum.
 * `run_team` is OpenMP's GOMP_parallel, or NULL. Returns 0, or 1 if memory ran out. */
int clipcore_run(
    int pass, const matrix *matrices, int64_t count, double *values, int threads,
    team_runner run_team
) {
    job job = {.pass = pass, .values = values, .shares = 1};
    plan(&job, matrices, count);
    if (!(job.tasks = malloc((job.task_count + 1) * sizeof(task)))) return 1;
    plan(&job, matrices, count);

    if (threads < 2 || job.work < THREADED) {
        run_shares(&job);
    } else {
        job.shares = (int64_t)threads * SHARES_A_THREAD;
        /* The whole team, as in PyTorch: OpenMP ends the threads that a smaller one leaves out. */
        if (run_team) run_team(run_shares, &job, threads, 0); else run_in_new_threads(&job, threads);
    }
    for (const task *task = job.tasks; task < job.tasks + job.task_count; task++)
        if (pass < SCALE && task->of->length > TASK) values[task->result] += task->sum;
    free(job.tasks);
    return 0;
}
