// The switches that users and tests set in the environment. docs/behaviour.md lists them.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

struct Options {
  bool check = false;            // SEQFUSE_CHECK
  int threads = 0;               // SEQFUSE_NUM_THREADS
  std::string_view rnn_path;     // SEQFUSE_RNN_PATH
  bool batch_invariant = false;  // SEQFUSE_BATCH_INVARIANT, or SetBatchInvariant

  // For tests.
  bool poison = false;         // SEQFUSE_POISON
  int64_t segment_chunks = 0;  // SEQFUSE_SEGMENT_CHUNKS
  int shared_kib =
      0;  // SEQFUSE_SHARED_KIB: the most shared memory of a block, to stand in for other cards
  std::string_view test_path;  // SEQFUSE_TEST_PATH: a call that this kernel does not fit raises

  // As the environment is now.
  static Options Get();
};

// For all threads. Returns the setting before.
SEQFUSE_API bool SetBatchInvariant(bool enabled);

// For a call that does not fit this kernel, before it takes another one.
void RefuseIfTestForces(std::string_view kernel);

}  // namespace seqfuse
