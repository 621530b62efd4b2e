// Threads and vector instructions for the CPU kernels.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/context.h"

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

// The same as `task(i, scratch)`, with `size` uninitialised values that no running task shares.
template <typename Value, typename Task>
void ParallelForWithScratch(Context& context, int64_t count, int64_t size, const Task& task) {
  const int64_t threads = std::min<int64_t>(ThreadCount(context), count);
  const int64_t pitch =
      size + 64 / sizeof(Value);  // keeps the threads off each other's cache lines
  Value* scratch = context.Workspace<Value>(threads * pitch);
  std::atomic<int64_t> next = 0;
  ParallelFor(context, threads, [&](int64_t thread) {
    for (int64_t i = next++; i < count; i = next++) task(i, scratch + thread * pitch);
  });
}

// Adds up `rows` rows of partial sums, `pitch` apart, in order. A null target is skipped.
template <typename Acc>
void SumRows(const Acc* partials, int64_t rows, int64_t pitch, int64_t width,
             const FloatPointer& target) {
  for (int64_t column = 0; target && column < width; ++column) {
    Acc sum = 0;
    for (int64_t row = 0; row < rows; ++row) sum += partials[row * pitch + column];
    target.Store(column, sum);
  }
}

}  // namespace seqfuse::cpu
