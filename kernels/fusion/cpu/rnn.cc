// LSTM and GRU on the CPU: the stepwise recurrence, with all products in float32 or float64.
#include <omp.h>

#include <optional>

#include "kernels/funcs/blas/packed_matrix.h"
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/parallel.h"
#include "kernels/funcs/core/simd.h"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/passes.h"

namespace seqfuse::cpu {
namespace {

constexpr int64_t kMinTaskElements = 4096;
constexpr int64_t kFewestPackedSteps = 4;
// A thread repays its barriers with this many weights, and reading all weights with this many rows.
constexpr int64_t kFewestWeights = 40'000, kFewestRows = 12;

struct VectorLoop {
  template <typename Body>
  void operator()(int64_t count, const Body& body) const {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) body(i);
  }
};

template <typename Task>
void RunRows(const Task& task, int64_t begin, int64_t end) {
  WithWidestVectors([&](auto) {
    for (int64_t row = begin; row < end; ++row) task(row, VectorLoop{});
  });
}

// A weight, packed if it serves enough products to repay that.
struct Held {
  Matrix whole;
  std::optional<PackedMatrix> packed;
};

// One of the threads that run all steps together. Either each has its own sequences and waits for
// none, or each has its own part of the weights, which then stays in its cache.
struct Team {
  bool shares_weights;
  int64_t member = omp_get_thread_num(), size = omp_get_num_threads();

  void Gemm(const Matrix& out, const Matrix& a, const Held& b) const {
    const int64_t panels = b.packed->Panels();
    if (!shares_weights) {
      const int64_t count = End(out.rows) - Begin(out.rows);
      return b.packed->Multiply(out.Rows(Begin(out.rows), count), a.Rows(Begin(a.rows), count), 0,
                                panels);
    }
#pragma omp barrier
    b.packed->Multiply(out, a, Begin(panels), End(panels));
#pragma omp barrier
  }

  // A thread always has the same rows, so only the products need barriers.
  template <typename Task>
  void ForRows(int64_t rows, int64_t, const Task& task) const {
    RunRows(task, Begin(rows), End(rows));
  }

 private:
  int64_t Begin(int64_t count) const { return count * member / size; }
  int64_t End(int64_t count) const { return count * (member + 1) / size; }
};

struct Backend {
  Context& context;

  void Gemm(const Matrix& out, const Matrix& a, const Matrix& b) { cpu::Gemm(context, out, a, b); }
  void Gemm(const Matrix& out, const Matrix& a, const Held& b) { Gemm(out, a, b.whole); }

  Held Hold(const Matrix& b, int64_t products) {
    if (products < kFewestPackedSteps) return {b, {}};
    return {b, PackedMatrix(context, b)};
  }

  template <typename Body>
  void ForSteps(const rnn::Sizes& sizes, const Body& body) {
    if (sizes.seq_len < kFewestPackedSteps) return body(*this);
    const int64_t most = ThreadCount(context), rows = sizes.batch_size;
    const int64_t sharers = std::min(most, sizes.GateWidth() * sizes.output / kFewestWeights);
    const bool shares_weights = sharers > 1 && rows < kFewestRows * sharers;
    const int threads = shares_weights ? sharers : std::clamp<int64_t>(rows, 1, most);
#pragma omp parallel num_threads(threads)
    {
      const Team team{shares_weights};
      body(team);
    }
  }

  Matrix Share(const Matrix& b, int64_t) const { return b; }

  // In tokens of padding: each span packs the weights again.
  int64_t CutCost(const rnn::Sizes&) const { return 64; }

  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    const int64_t run = CeilDiv(kMinTaskElements, std::max<int64_t>(columns, 1));
    ParallelFor(context, CeilDiv(rows, run), [&](int64_t index) {
      RunRows(task, index * run, std::min(rows, (index + 1) * run));
    });
  }

  template <typename Recurrence>
  bool RunPersistent(const Recurrence&, const rnn::Problem&) {
    return false;
  }
};

void RunRnn(Context& context, const rnn::Problem& problem) {
  Backend backend{context};
  DispatchFloating(problem.dtype, [&](auto type) {
    using T = decltype(type);
    using Acc = AccumulatorOf<T>;
    const auto forward = [&](const rnn::Problem& p) {
      rnn::Layer<Backend, Acc, Acc> layer(backend, p);
      rnn::IsOneToken(p) ? layer.Decode() : layer.Forward();
    };
    rnn::RunWithSaved(context, problem, [&](const rnn::Problem& p) {
      if (p.backward) return rnn::Layer<Backend, T, Acc>(backend, p).Backward();
      if constexpr (sizeof(T) == 2) return rnn::ForwardInFloat32<T>(backend, p, forward);
      forward(p);
    });
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGru, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedLstm, RunRnn, rnn::Describe)

}  // namespace seqfuse::cpu
