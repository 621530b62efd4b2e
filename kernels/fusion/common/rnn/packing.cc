#include "kernels/fusion/common/rnn/packing.h"

#include "kernels/funcs/core/error.h"

namespace seqfuse::rnn {
namespace {

// Cuts where that saves the most, and then each part again.
void Cut(const Stretch* first, const Stretch* last, int64_t least_saving,
         std::vector<TimeSpan>& spans) {
  const auto saving = [&](const Stretch& from) {
    return (first->batch_size - from.batch_size) * (last->EndStep() - from.first_step);
  };
  const Stretch* best = std::max_element(
      first, last + 1, [&](const Stretch& a, const Stretch& b) { return saving(a) < saving(b); });
  if (saving(*best) < least_saving) {
    return spans.push_back({first->first_step, last->EndStep() - first->first_step,
                            first->first_row, first->batch_size, last->batch_size});
  }
  Cut(first, best - 1, least_saving, spans);
  Cut(best, last, least_saving, spans);
}

}  // namespace

std::vector<Stretch> StretchesOf(const std::vector<int64_t>& packing) {
  if (packing.size() % 2) {
    throw ValueError("packing must have pairs of values, but its length is ", packing.size());
  }
  std::vector<Stretch> stretches;
  Stretch before{0, 0, 0, INT32_MAX};
  for (size_t i = 0; i < packing.size(); i += 2) {
    const int64_t steps = packing[i], batch_size = packing[i + 1];
    if (steps < 1 || batch_size < 1 || batch_size > before.batch_size) {
      throw ValueError("packing must have positive steps and batch sizes that never rise, but has ",
                       steps, " steps of ", batch_size, " at index ", i);
    }
    if (steps > (INT32_MAX - before.EndRow()) / batch_size) {
      throw ValueError("packing must describe fewer than 2^31 tokens");
    }
    stretches.push_back(before = {before.EndStep(), steps, before.EndRow(), batch_size});
  }
  return stretches;
}

std::vector<TimeSpan> CutIntoSpans(const std::vector<Stretch>& stretches, int64_t least_saving) {
  std::vector<TimeSpan> spans;
  Cut(&stretches.front(), &stretches.back(), std::max<int64_t>(least_saving, 1), spans);
  return spans;
}

}  // namespace seqfuse::rnn
