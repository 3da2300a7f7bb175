// Prints the most bytes per second that OMP_NUM_THREADS threads read from memory, over several ways of reading.
// It shares no code with the engine.

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Line __attribute__((vector_size(64)));

static const size_t kBytes = 1ul << 30, kHugePage = 2ul << 20;
static volatile uint64_t sink;

// Several sequential streams keep more cache misses in flight than one.
static double read_rate(const Line* lines, size_t streams, size_t prefetch_ahead) {
  const size_t threads = omp_get_max_threads();
  // Short of a power of two, so that the streams fall into different cache sets.
  const size_t length = kBytes / sizeof(Line) / threads / streams - 67;
  const double started = omp_get_wtime();
#pragma omp parallel
  {
    const Line* own = lines + omp_get_thread_num() * streams * length;
    Line sum = {0};
    for (size_t at = 0; at < length; at++) {
      for (size_t stream = 0; stream < streams; stream++) {
        const Line* line = own + stream * length + at;
        if (prefetch_ahead) __builtin_prefetch(line + prefetch_ahead, 0, 2);
        sum ^= *line;
      }
    }
    for (int lane = 0; lane < 8; lane++) sink = sum[lane];
  }
  return threads * streams * length * sizeof(Line) / (omp_get_wtime() - started);
}

int main(void) {
  Line* lines = aligned_alloc(kHugePage, kBytes);
  if (!lines) return 1;
  madvise(lines, kBytes, MADV_HUGEPAGE);
  // Unwritten pages would all be the same page of zeros.
#pragma omp parallel for
  for (size_t at = 0; at < kBytes; at += kHugePage) memset((char*)lines + at, 1, kHugePage);

  double best = 0;
  for (size_t streams = 1; streams <= 16; streams *= 2) {
    for (size_t ahead = 0; ahead <= 64; ahead = ahead ? ahead * 4 : 16) {
      const double rate = read_rate(lines, streams, ahead);
      if (rate > best) best = rate;
    }
  }
  printf("%.0f\n", best);
}
