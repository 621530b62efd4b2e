// Mamba's scans and steps on the CPU: the backend of common/ssd/general.h.
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/core/simd.h"
#include "kernels/fusion/common/ssd/general.h"

namespace seqfuse::cpu {
namespace {

using namespace ssd;

struct OneThread {
  static constexpr int kSize = 1, lane = 0;

  template <typename Acc>
  Acc Sum(Acc value) const {
    return value;
  }

  void Sync() const {}
};

template <typename Task>
SEQFUSE_VECTORISED void RunTasks(const Task& task, int64_t begin, int64_t end) {
  for (int64_t index = begin; index < end; ++index) task(index);
}

template <typename Acc>
void ScanToken(const LinearScan<Acc>& scan, int ranks, int64_t token, int64_t head, Acc* state) {
  const int64_t rows = scan.rows, columns = scan.columns;
  const Decay<Acc> decay = scan.decay[token * scan.heads + head];
  const Acc gain = scan.gain[token * scan.heads + head];
  for (int64_t row = 0; row < rows; ++row, state += columns) {
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t index = scan.Index(token, rank, head);
      scan.out[index * rows + row] = DotProduct(state, scan.probe + index * columns, columns);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t index = scan.Index(token, rank, head);
      const Acc *right = scan.right + index * columns,
                weight = gain * scan.left[index * rows + row];
      const auto update = [&](const auto& value) {
#pragma omp simd
        for (int64_t i = 0; i < columns; ++i) state[i] = value(state[i], right[i]);
      };
      // A branch for each row spares the product with the decay's whole.
      if (rank > 0) {
        update([=](Acc old, Acc x) { return old + weight * x; });
      } else if (decay.whole == 0) {
        update([=](Acc old, Acc x) { return decay.rest * old + weight * x; });
      } else {
        update([=](Acc old, Acc x) { return decay.rest * old + (old + weight * x); });
      }
    }
  }
}

template <typename Acc>
void ScanHead(const LinearScan<Acc>& scan, const Span& span, int64_t head, Acc* state) {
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
    Acc* checkpoint = scan.CheckpointAt(span, step, head);
    if (checkpoint && !scan.reverse) std::copy_n(state, rows * columns, checkpoint);
    const int64_t token = scan.Token(span, step);
    if (const int64_t snapshot = scan.state_rows.After(span, step); snapshot >= 0) {
      for_elements([&](Acc value, int64_t row, int64_t i) {
        scan.StoreSnapshot(snapshot, token, head, row, i, value);
      });
    }
    // The compiler drops the loops over one rank.
    scan.ranks == 1 ? ScanToken(scan, 1, token, head, state)
                    : ScanToken(scan, scan.ranks, token, head, state);
    if (checkpoint && scan.reverse) std::copy_n(state, rows * columns, checkpoint);
  }
  if (!scan.to) return;
  for_elements([&](Acc value, int64_t row, int64_t i) {
    scan.to.Store(span.sequence, head, row, i, value);
  });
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
  void ForEachBeside(int64_t count, const Task& task) {
    ForEach(count, task);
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
                                  WithWidestVectors([&](auto) {
                                    ScanHead(scan, scan.spans.Whole(task / scan.heads),
                                             task % scan.heads, state);
                                  });
                                });
  }
};

void RunSsd(Context& context, Problem problem) {
  Backend backend{context};
  const Spans spans = SpansOf(context, problem.packed, problem.batch_size, problem.seq_len);
  problem.UseRows(RowsOf(context, problem.serving, spans));
  problem.dtype == DType::kFloat64 ? RunGeneral<double>(backend, problem, spans)
                                   : RunGeneral<float>(backend, problem, spans);
  FillPadding(context, problem, spans, FillSpans);
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedMamba2Scan, RunSsd, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba2Step, RunSsd, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3Scan, RunSsd, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3Step, RunSsd, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3MimoScan, RunSsd, ssd::Describe)
SEQFUSE_DEFINE_KERNELS(FusedMamba3MimoStep, RunSsd, ssd::Describe)

}  // namespace seqfuse::cpu
