// Exports the `cblas_sgemm` that MLX calls on Linux. Most products go to scipy-openblas32, which
// prefixes its symbols. Those of decoding, x @ w.T for a few rows of x, are computed here: OpenBLAS
// first copies w into panels, which for so few rows takes longer than the arithmetic.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#define PARAMETERS \
  int order, int tx, int tw, int m, int n, int k, float alpha, const float *x, int ldx, \
      const float *w, int ldw, float beta, float *y, int ldy
#define ARGUMENTS order, tx, tw, m, n, k, alpha, x, ldx, w, ldw, beta, y, ldy
void scipy_cblas_sgemm(PARAMETERS);
int scipy_openblas_get_num_threads(void);
void scipy_openblas_set_num_threads(int);

#ifdef __x86_64__
#define WITH_FMA __attribute__((target("avx2,fma")))
#define HAS_FMA (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else  // not measured on other processors, so they keep OpenBLAS
#define WITH_FMA
#define HAS_FMA 0
#endif

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };
enum {
  MOST_ROWS = 64,          // of x, for a product to be computed here
  LANES = 8,               // floats in a vector
  PANEL = 16,              // rows of x that are multiplied together
  STRIP = 6,               // rows of w; with a panel they fill 12 of the 16 vector registers
  CHUNK = 96,              // rows of w that a thread takes at a time
  THREADS = 8,             // at most, since these products are bound by memory
  SPINS = 100,             // times that an idle thread looks for work before it sleeps
  LEAST_SHARED = 1 << 22,  // multiplications, for OpenBLAS to use several threads
};
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));

typedef struct {
  int m, n, k, ldw, ldy;
  float alpha, beta, *y;
  const float *w, *panels;  // x as [panels, k, PANEL], padded with zeros
} Product;

// Computes y for one panel of x and one strip of w. `vectors` is a constant in each copy.
WITH_FMA __attribute__((always_inline)) static inline void tile(
    const Product *p, int row, int column, int vectors) {
  const int width = p->n - column < STRIP ? p->n - column : STRIP;
  const float *w[STRIP], *x = p->panels + (long)row * p->k;
  for (int j = 0; j < STRIP; j++) w[j] = p->w + (long)(column + (j < width ? j : 0)) * p->ldw;
  const float *ahead = w[0] + 2L * STRIP * p->ldw;
  Vector sums[STRIP][PANEL / LANES] = {0};
  for (long i = 0; i < p->k; i++) {
    __builtin_prefetch(ahead + STRIP * i, 0, 2);
#pragma GCC unroll 6
    for (int j = 0; j < STRIP; j++)
      for (int v = 0; v < vectors; v++) sums[j][v] += w[j][i] * ((const Vector *)(x + PANEL * i))[v];
  }
  Vector scaled[STRIP][PANEL / LANES];
#pragma GCC unroll 6
  for (int j = 0; j < STRIP; j++)
    for (int v = 0; v < vectors; v++) scaled[j][v] = p->alpha * sums[j][v];
  for (int r = 0; r < PANEL && row + r < p->m; r++) {
    float *y = p->y + (long)(row + r) * p->ldy + column;
    for (int j = 0; j < width; j++)
      y[j] = scaled[j][r / LANES][r % LANES] + (p->beta ? p->beta * y[j] : 0);
  }
}

WITH_FMA static void multiply_chunk(const Product *p, int chunk) {
  for (int column = chunk * CHUNK; column < (chunk + 1) * CHUNK && column < p->n; column += STRIP)
    for (int row = 0; row < p->m; row += PANEL)
      p->m - row > LANES ? tile(p, row, column, 2) : tile(p, row, column, 1);
}

// Threads take chunks as they come free, so the caller never waits for one that is not running.
static Product shared;
static atomic_int untaken, unfinished;
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, asleep = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static int take_chunks(void) {
  int taken = 0;
  for (int left; (left = untaken) > 0;)
    if (atomic_compare_exchange_weak(&untaken, &left, left - 1)) {
      multiply_chunk(&shared, (shared.n + CHUNK - 1) / CHUNK - left);
      unfinished--;
      taken++;
    }
  return taken;
}

static void *work(void *unused) {
  for (;;) {
    for (int idle = 0; idle < SPINS; sched_yield()) idle = take_chunks() ? 0 : idle + 1;
    pthread_mutex_lock(&asleep);
    while (!untaken) pthread_cond_wait(&wake, &asleep);
    pthread_mutex_unlock(&asleep);
  }
  return unused;
}

// Starts the workers, and keeps them off the caller's core. Linux would leave one there, beside an
// idle core, for longer than a product takes.
static void place_workers(void) {
  static pthread_t workers[THREADS - 1];
  static int count, avoided = -1;
  while (count < THREADS - 1 && count < scipy_openblas_get_num_threads() - 1 &&
         !pthread_create(&workers[count], NULL, work, NULL))
    count++;
  const int core = sched_getcpu();
  cpu_set_t cores;
  if (core == avoided || core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
  avoided = core;
  CPU_CLR(core, &cores);
  for (int n = 0; n < count; n++) pthread_setaffinity_np(workers[n], sizeof cores, &cores);
}

static void multiply(Product product) {
  place_workers();
  shared = product;
  pthread_mutex_lock(&asleep);
  untaken = unfinished = (product.n + CHUNK - 1) / CHUNK;
  pthread_cond_broadcast(&wake);
  pthread_mutex_unlock(&asleep);
  take_chunks();
  while (unfinished) sched_yield();
}

// The caller holds `in_use`.
static void route(PARAMETERS) {
  const int is_thin = order == ROW_MAJOR && tx == PLAIN && tw == TRANSPOSED && m <= MOST_ROWS &&
                      n >= 2 * CHUNK && k >= 256 && HAS_FMA;
  float *panels = is_thin ? calloc((size_t)(m + PANEL - 1) / PANEL * PANEL * k, 4) : NULL;
  if (!panels) {
    // OpenBLAS's threads spin long after a product, on the cores that ours need.
    const int threads = scipy_openblas_get_num_threads();
    if ((double)m * n * k < LEAST_SHARED) scipy_openblas_set_num_threads(1);
    scipy_cblas_sgemm(ARGUMENTS);
    scipy_openblas_set_num_threads(threads);
    return;
  }
  for (long r = 0; r < m; r++)
    for (long i = 0; i < k; i++) panels[(r / PANEL * k + i) * PANEL + r % PANEL] = x[r * ldx + i];
  multiply((Product){m, n, k, ldw, ldy, alpha, beta, y, w, panels});
  free(panels);
}

void cblas_sgemm(PARAMETERS) {
  pthread_mutex_lock(&in_use);
  route(ARGUMENTS);
  pthread_mutex_unlock(&in_use);
}
