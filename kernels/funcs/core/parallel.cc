#include "kernels/funcs/core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include "kernels/funcs/core/options.h"

namespace seqfuse::cpu {
namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
[[maybe_unused]] const int kWatchForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int ThreadCount(const Context& context) {
  if (forked) return 1;
  if (const int threads = Options::Get().threads) return threads;
  return context.threads > 0 ? context.threads : omp_get_num_procs();
}

}  // namespace seqfuse::cpu
