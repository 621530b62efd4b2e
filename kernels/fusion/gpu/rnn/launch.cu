// LSTM and GRU on the GPU: cuBLAS around a persistent recurrence, or a stepwise one where that
// does not fit.
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/side_stream.h"
#include "kernels/fusion/common/rnn/float32_forward.h"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/one_token.h"
#include "kernels/fusion/common/rnn/path.h"
#include "kernels/fusion/common/rnn/stack.h"
#include "kernels/fusion/gpu/rnn/choice.h"
#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/token/kernel.h"

namespace seqfuse::gpu {
namespace {

using namespace persistent;

constexpr int kRowThreads = 256;

// The grid's y axis and the block's x axis cover the columns.
struct ThreadLoop {
  template <typename Body>
  __device__ void operator()(int64_t count, const Body& body) const {
    const int step = gridDim.y * blockDim.x;
    for (int64_t i = blockIdx.y * blockDim.x + threadIdx.x; i < count; i += step) body(i);
  }
};

template <typename Task>
__global__ void __launch_bounds__(kRowThreads)
    RunRows(int64_t rows, const __grid_constant__ Task task) {
  GridDependencySync();
  LaunchDependents();
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += step) {
    task(row, ThreadLoop{});
  }
}

// Fills `largest`, whose first word must start as 0. A warp takes a row: first those of the
// weights, then those of h.
__global__ void FindLargest(rnn::Sizes sizes, rnn::View weight, rnn::View h, uint32_t* largest) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y,
                batch = row - sizes.GateWidth();
  if (batch >= sizes.batch_size) return;
  const rnn::View view = batch < 0 ? weight : h;
  float found = batch < 0 ? 0 : 1;
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; view && first < sizes.hidden; first += kAtOnce * 32) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + i * 32;
      const float size =
          fabsf(LoadElementIf<float>(column < sizes.hidden, view, batch < 0 ? row : batch, column));
      found = fmaxf(found, isfinite(size) ? size : 0);
    }
  }
  const uint32_t bits = __reduce_max_sync(~0u, __float_as_uint(found));
  if (threadIdx.x > 0) return;
  if (batch >= 0) largest[1 + batch] = bits;
  if (batch < 0) atomicMax(largest, bits);
}

const uint32_t* Largest(Context& context, const rnn::Sizes& sizes, const rnn::View& weight,
                        const rnn::View& initial_h) {
  uint32_t* largest = context.Workspace<uint32_t>(1 + sizes.batch_size);
  context.Fill(largest, 0, sizeof(*largest));
  const dim3 block(32, kRowThreads / 32);
  const dim3 blocks = GridOf(CeilDiv(sizes.GateWidth() + sizes.batch_size, block.y));
  Launch(context, FindLargest, {blocks, block}, sizes, weight, initial_h, largest);
  return largest;
}

struct RowRunner {
  Context& context;
  bool starts_early = false;  // while the kernel before it ends

  // With many rows a thread takes several columns, which spreads the cost of finding its row.
  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    if (rows == 0) return;
    const int64_t threads = std::clamp<int64_t>(columns / (rows >= 4096 ? 8 : 1), 32, 1 << 20);
    const int across = std::min(NextPowerOfTwo(threads), kRowThreads), down = kRowThreads / across;
    const dim3 grid(std::min<int64_t>(CeilDiv(rows, down), 1 << 20), CeilDiv(threads, across));
    const LaunchShape shape{grid, dim3(across, down)};
    starts_early ? LaunchDependent(context, RunRows<Task>, shape, rows, task)
                 : Launch(context, RunRows<Task>, shape, rows, task);
  }
};

// Whether a sequence's bits must not depend on its batch. Then every call runs step by step.
bool IsInvariant(const rnn::Problem& p) { return !p.backward && Options::Get().batch_invariant; }

// Exact products take over twice as long, unless the kernel is the narrow one. So only small LSTMs
// get them. A few steps, or a GRU's bounded state, sum too little rounding to need them.
bool NeedsExactForward(const rnn::Problem& p) {
  return SizeOf(p.dtype) == 2 && !p.backward && p.sizes.cell == rnn::Cell::kLstm &&
         p.sizes.hidden < 128 && (p.sizes.seq_len > 32 || IsInvariant(p));
}

template <Precision kPrecision>
struct Backend : RowRunner {
  static constexpr int kUnits = 4;

  gpu::Gemm blas;
  int directions;
  bool invariant;

  Backend(Context& context, const rnn::Problem& p, int directions)
      : RowRunner{context},
        blas(context, kTf32, BlasBytes(p)),
        directions(directions),
        invariant(IsInvariant(p)),
        problem_(p) {}

  // No forward product adds.
  void Gemm(const Matrix& out, const Matrix& a, const Matrix& b, bool adds = false) {
    invariant ? InvariantGemm(context, out, a, b) : blas(out, a, b, adds);
  }

  Matrix Hold(const Matrix& b, int64_t) const { return b; }

  template <typename Body>
  void ForSteps(const rnn::Sizes&, const Body& body) {
    Backend team = *this;
    team.starts_early = true;
    body(team);
  }

  Matrix Share(const Matrix& b, int64_t rows) { return blas.Share(b, rows); }

  template <typename Body>
  void ForBoth(const Body& body) {
    SideStream side(context);
    Backend other(side, problem_, directions);
    body(other, 1);
    body(*this, 0);
  }

  // A span's launches take as long as about 2^30 multiply-adds, and pass over the weights. The
  // narrow kernel's blocks stop at their own rows' ends.
  int64_t CutCost(const rnn::Problem& p) const {
    if (IsNarrow(p)) return INT64_MAX;
    return std::clamp<int64_t>((1 << 30) / (p.sizes.GateWidth() * p.sizes.hidden), 256, 4096);
  }

  bool Folds(const rnn::Problem& p) const {
    constexpr int kFewestSteps = 8;  // which repay the product of the weights
    return (p.sizes.seq_len >= kFewestSteps || !ForcedRnnPath::Get().name.empty()) &&
           Choose(p.sizes, p.backward);
  }

  bool WantsInputSums(const rnn::Problem& p) const {
    return NeedsExactForward(p) && !p.projects && IsNarrow(p);
  }

  template <typename T, typename O>
  bool RunPersistent(const rnn::Recurrence<T, O>& r, rnn::View weight, const rnn::View& initial_h,
                     bool backward) {
    const auto choice = Choose(r, backward);
    if (!choice) return false;
    const bool is_narrow = std::holds_alternative<narrow::Plan>(*choice);
    if (is_narrow && !narrow::Reads(weight, r.hidden))
      weight = rnn::ViewOf(rnn::CopyOf<float>(*this, weight, r.GateWidth(), r.hidden));
    const uint32_t* largest =
        kTf32 && !is_narrow ? Largest(context, r, weight, initial_h) : nullptr;
    const Pass<T, O, kPrecision> pass{context, r, weight, largest, backward};
    const auto launch = [&](const auto& plan) {
      // Only the grid kernel has float32.
      using Plan = std::decay_t<decltype(plan)>;
      if constexpr (std::is_same_v<Plan, grid::Plan> || kPrecision != Precision::kFloat32)
        LaunchKernel(pass, plan);
    };
    std::visit(launch, *choice);
    return true;
  }

 private:
  static constexpr bool kTf32 = kPrecision == Precision::kTf32;

  // cuBLAS needs room to split the long inner dimension of the weights' gradients.
  static size_t BlasBytes(const rnn::Problem& p) {
    const int64_t size = p.sizes.Rows() * p.sizes.hidden;
    return (size < (1 << 20) ? 4 : p.backward && kTf32 && size >= (1 << 23) ? 32 : 8) << 20;
  }

  std::optional<AnyPlan> Choose(const rnn::Sizes& sizes, bool backward) const {
    if (sizes.Rows() == 0 || invariant) return {};
    return ChooseRnn(context.device.index, sizes, kPrecision, backward, directions);
  }

  bool IsNarrow(const rnn::Problem& p) const {
    const auto choice = Choose(p.sizes, p.backward);
    return choice && std::holds_alternative<narrow::Plan>(*choice);
  }

  const rnn::Problem& problem_;
};

template <typename T, typename O, Precision kPrecision>
void RunStack(Context& context, const rnn::Stack& stack, std::string_view forced) {
  const rnn::Problem& first = stack.problems[0];
  Backend<kPrecision> backend(context, first, stack.directions);
  if (rnn::IsOneToken(first) && !backend.invariant && (forced.empty() || forced == "stepwise")) {
    for (const rnn::Problem& p : stack.problems) rnn::Decode<O>(backend, p);
    return;
  }
  rnn::RunLayers<float>(backend, stack, [&](const rnn::Directions<float>& layer) {
    if constexpr (sizeof(T) == 2) {
      if (NeedsExactForward(first) && !backend.WantsInputSums(layer[0])) {
        Backend<Precision::kFloat32> exact(context, first, stack.directions);
        return rnn::ForwardInFloat32<T>(exact, layer, [&](const rnn::Directions<float>& wide) {
          rnn::RunLayer<float, float>(exact, wide);
        });
      }
    }
    rnn::RunLayer<T, O>(backend, layer);
  });
}

void RunPass(Context& context, const rnn::Stack& stack) {
  const rnn::Problem& first = stack.problems[0];
  const ForcedRnnPath forced = ForcedRnnPath::Get();
  if ((forced.name.empty() || forced.name == "token") && !IsInvariant(first)) {
    if (token::Run(context, stack)) return;
    if (forced.by_test && !first.backward) throw forced.DoesNotFit(first.sizes);
  }
  switch (first.precision) {
    case Precision::kFloat32:
      return RunStack<float, float, Precision::kFloat32>(context, stack, forced.name);
    case Precision::kTf32:
      return RunStack<float, float, Precision::kTf32>(context, stack, forced.name);
    case Precision::kFloat16:
      return RunStack<Float16, Float16, Precision::kFloat16>(context, stack, forced.name);
    case Precision::kBFloat16:
      return first.dtype == DType::kFloat32
                 ? RunStack<float, BFloat16, Precision::kBFloat16>(context, stack, forced.name)
                 : RunStack<BFloat16, BFloat16, Precision::kBFloat16>(context, stack, forced.name);
  }
}

void RunRnn(Context& context, const rnn::Stack& stack) {
  RejectFloat64(stack.problems[0].dtype, "x");
  RowRunner rows{context};
  rnn::RunConnected(rows, stack, [&](const rnn::Stack& connected) { RunPass(context, connected); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGru, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedLstm, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedRnnStack, RunRnn, rnn::Describe)

bool RnnRunsPersistently(int device, rnn::Cell cell, int64_t batch_size, int64_t hidden,
                         DType dtype, const std::string& precision) {
  RejectFloat64(dtype, "x");
  const rnn::Sizes sizes{cell, false, false, batch_size, /*seq_len=*/3, hidden, hidden};
  const Precision rounding = rnn::PrecisionOf(dtype, precision);
  const DeviceGuard guard(device);
  return !Options::Get().batch_invariant &&
         ChooseRnn(device, sizes, rounding, /*backward=*/false, 1) &&
         ChooseRnn(device, sizes, rounding, /*backward=*/true, 1);
}

}  // namespace seqfuse::gpu
