#include "kernels/funcs/core/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>

namespace seqfuse::cpu {
namespace {

// OpenMP's threads do not survive a fork, and a child that waits for them hangs.
bool forked = false;
[[maybe_unused]] const int kWatchForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

int ThreadCount(const Context& context) {
  if (forked) return 1;
  if (const char* text = std::getenv("SEQFUSE_NUM_THREADS"); text && *text) {
    char* end;
    const long count = std::strtol(text, &end, 10);
    if (*end || count < 1 || count > 4096) {
      throw ValueError("SEQFUSE_NUM_THREADS must be a whole number from 1 to 4096, but is '", text,
                       "'");
    }
    return count;
  }
  return context.threads > 0 ? context.threads : omp_get_num_procs();
}

}  // namespace seqfuse::cpu
