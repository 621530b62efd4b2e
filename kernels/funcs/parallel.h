// Threads and vector instructions for the CPU kernels.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/funcs/context.h"

// Compiles a function, with all that it calls inlined, for the baseline processor and for AVX2.
#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__) && defined(__GLIBC__)
#define SEQFUSE_VECTORISED __attribute__((flatten, target_clones("avx2", "default")))
#else
#define SEQFUSE_VECTORISED
#endif

namespace seqfuse::cpu {

// SEQFUSE_NUM_THREADS if set, else the host's limit, else the number of usable processors.
int ThreadCount(const Context& context);

// Runs `task(i)` for every i below `count`. A task must not throw.
template <typename Task>
void ParallelFor(const Context& context, int64_t count, const Task& task) {
  const int threads = count > 1 ? std::min<int64_t>(ThreadCount(context), count) : 1;
  if (threads == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t i = 0; i < count; ++i) task(i);
}

}  // namespace seqfuse::cpu
