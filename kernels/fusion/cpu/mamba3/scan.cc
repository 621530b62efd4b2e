// Mamba-3's scan and step on the CPU: the backend of common/mamba3/general.h.
#include "kernels/funcs/core/parallel.h"
#include "kernels/fusion/common/mamba3/general.h"

namespace seqfuse::cpu {
namespace {

using namespace mamba3;

struct OneThread {
  static constexpr int kSize = 1, lane = 0;

  template <typename Acc>
  Acc Sum(Acc value) const {
    return value;
  }
};

template <typename Task>
SEQFUSE_VECTORISED void RunTasks(const Task& task, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) task(index);
}

template <typename Acc>
SEQFUSE_VECTORISED void ScanHead(const LinearScan<Acc>& scan, const Span& span, int64_t head,
                                 Acc* state) {
  const int64_t rows = scan.rows, columns = scan.columns;
  const auto for_elements = [&](const auto& action) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) action(state[row * columns + i], row, i);
    }
  };
  for_elements([&](Acc& value, int64_t row, int64_t i) {
    value = scan.from.template Load<Acc>(span.sequence, head, row, i);
  });
  for (int64_t done = 0; done < span.last - span.first; ++done) {
    const int64_t step = scan.reverse ? span.last - 1 - done : span.first + done;
    const int64_t index = scan.Index(span, step, head);
    const Acc *right = scan.right + index * columns, *probe = scan.probe + index * columns;
    Acc* checkpoint = scan.CheckpointAt(span, step, head);
    if (checkpoint && !scan.reverse) std::copy_n(state, rows * columns, checkpoint);
    for (int64_t row = 0; row < rows; ++row) {
      const Acc decay = scan.decay[index], gain = scan.gain[index] * scan.left[index * rows + row];
      Acc *values = state + row * columns, sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < columns; ++i) {
        sum += values[i] * probe[i];
        values[i] = decay * values[i] + gain * right[i];
      }
      scan.out[index * rows + row] = sum;
    }
    if (checkpoint && scan.reverse) std::copy_n(state, rows * columns, checkpoint);
  }
  if (const int64_t own = scan.pool[span.sequence]; scan.to && own >= 0) {
    for_elements([&](Acc value, int64_t row, int64_t i) {
      scan.to.template At<Acc>(own, head, row, i) = value;
    });
  }
}

struct Backend {
  Context& context;

  template <typename Task>
  void ForEach(int64_t count, const Task& task, int64_t run = 1024) {
    ParallelFor(context, CeilDiv(count, run), [&](int64_t index) {
      RunTasks(task, index * run, std::min(count, (index + 1) * run));
    });
  }

  template <typename Task>
  void ForTeams(int64_t count, const Task& task) {
    ForEach(
        count, [&](int64_t index) { task(index, OneThread{}); },
        CeilDiv(count + 1, 16 * ThreadCount(context)));
  }

  template <typename Acc>
  void Scan(const LinearScan<Acc>& scan) {
    ParallelForWithScratch<Acc>(context, scan.spans.count * scan.heads, scan.rows * scan.columns,
                                [&](int64_t task, Acc* state) {
                                  ScanHead(scan, scan.spans.Whole(task / scan.heads),
                                           task % scan.heads, state);
                                });
  }
};

void RunMamba3(Context& context, const Problem& problem) {
  Backend backend{context};
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  problem.dtype == DType::kFloat64 ? RunGeneral<double>(backend, problem, spans)
                                   : RunGeneral<float>(backend, problem, spans);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedMamba3Scan, RunMamba3, mamba3::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3Step, RunMamba3, mamba3::Describe)

}  // namespace seqfuse::cpu
