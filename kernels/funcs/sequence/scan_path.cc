#include "kernels/funcs/sequence/scan_path.h"

#include <atomic>
#include <cstdio>

#include "kernels/funcs/core/options.h"

namespace seqfuse {
namespace {

constexpr double kLarge = 1 << 30;  // updates, which take about a millisecond

std::atomic<const char*> last_path = nullptr;

}  // namespace

void NoteStepPath() { last_path.store("step", std::memory_order_relaxed); }
void NoteChunkedPath() { last_path.store("chunked", std::memory_order_relaxed); }

// A kernel may run on a framework's own threads, from which Python's warnings are out of reach.
void NoteRecurrentPath(const char* scan, double updates) {
  static std::atomic<bool> warned = false;
  RefuseIfTestForces("chunked");
  last_path.store("recurrent", std::memory_order_relaxed);
  if (updates < kLarge || warned.exchange(true)) return;
  std::fprintf(stderr,
               "SeqFuse: %s runs token by token, which is about ten times slower than on the "
               "tensor cores. Its docs list the dtypes and head sizes that those take\n",
               scan);
}

const char* LastScanPath() { return last_path.load(std::memory_order_relaxed); }

}  // namespace seqfuse
