#include "kernels/funcs/core/options.h"

#include <atomic>
#include <charconv>
#include <cstring>

#include "kernels/funcs/core/error.h"

extern char** environ;

namespace seqfuse {
namespace {

std::atomic<bool> is_batch_invariant = false;

int64_t WholeNumber(std::string_view name, std::string_view text, int64_t most) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr == end && value > 0 && value <= most) {
    return value;
  }
  throw ValueError(name, " must be a whole number from 1 to ", most, ", but is '", text, "'");
}

}  // namespace

// One pass over the environment costs as much as a single getenv.
Options Options::Get() {
  Options options;
  options.batch_invariant = is_batch_invariant;
  for (char** entry = environ; *entry; ++entry) {
    if (**entry != 'S' || std::strncmp(*entry, "SEQFUSE_", 8) != 0) continue;
    const std::string_view line = *entry;
    const std::string_view name = line.substr(0, line.find('='));
    const std::string_view value = line.substr(line.find('=') + 1);
    if (value.empty()) continue;
    if (name == "SEQFUSE_CHECK") options.check = value != "0";
    if (name == "SEQFUSE_NUM_THREADS") options.threads = WholeNumber(name, value, 4096);
    if (name == "SEQFUSE_RNN_PATH") options.rnn_path = value;
    if (name == "SEQFUSE_BATCH_INVARIANT") options.batch_invariant |= value != "0";
    if (name == "SEQFUSE_POISON") options.poison = value != "0";
    if (name == "SEQFUSE_SEGMENT_CHUNKS") {
      options.segment_chunks = WholeNumber(name, value, int64_t{1} << 40);
    }
    if (name == "SEQFUSE_SHARED_KIB") options.shared_kib = WholeNumber(name, value, 1024);
    if (name == "SEQFUSE_TEST_PATH") options.test_path = value;
  }
  return options;
}

bool SetBatchInvariant(bool enabled) { return is_batch_invariant.exchange(enabled); }

void RefuseIfTestForces(std::string_view kernel) {
  if (Options::Get().test_path != kernel) return;
  throw ValueError("SEQFUSE_TEST_PATH asks for the ", kernel,
                   " kernel, which this call does not fit");
}

}  // namespace seqfuse
