// LSTM and GRU on the GPU: cuBLAS around a persistent recurrence, or a stepwise one where that
// does not fit.
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/passes.h"
#include "kernels/fusion/common/rnn/path.h"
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

const uint32_t* Largest(Context& context, const rnn::Sizes& sizes, const rnn::Problem& problem) {
  uint32_t* largest = context.Workspace<uint32_t>(1 + sizes.batch_size);
  context.Fill(largest, 0, sizeof(*largest));
  const dim3 block(32, kRowThreads / 32);
  const dim3 blocks = GridOf(CeilDiv(sizes.GateWidth() + sizes.batch_size, block.y));
  Launch(context, FindLargest, {blocks, block}, sizes, problem.weight_hh, problem.initial_h,
         largest);
  return largest;
}

struct RowRunner {
  Context& context;

  // With many rows a thread takes several columns, which spreads the cost of finding its row.
  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    if (rows == 0) return;
    const int64_t threads = std::clamp<int64_t>(columns / (rows >= 4096 ? 8 : 1), 32, 1 << 20);
    const int across = std::min(NextPowerOfTwo(threads), kRowThreads), down = kRowThreads / across;
    const dim3 grid(std::min<int64_t>(CeilDiv(rows, down), 1 << 20), CeilDiv(threads, across));
    Launch(context, RunRows<Task>, {grid, dim3(across, down)}, rows, task);
  }
};

template <Precision kPrecision>
struct Backend : RowRunner {
  gpu::Gemm Gemm;

  Matrix Hold(const Matrix& b, int64_t) const { return b; }

  template <typename Body>
  void ForSteps(const rnn::Sizes&, const Body& body) {
    body(*this);
  }

  Matrix Share(const Matrix& b, int64_t rows) { return Gemm.Share(b, rows); }

  // A span's launches take as long as about 2^30 multiply-adds, and pass over the weights.
  int64_t CutCost(const rnn::Sizes& sizes) const {
    return std::clamp<int64_t>((1 << 30) / (sizes.GateWidth() * sizes.hidden), 256, 4096);
  }

  template <typename T, typename O>
  bool RunPersistent(rnn::Recurrence<T, O>& r, const rnn::Problem& problem) {
    if (r.Rows() == 0) return false;
    const bool backward = problem.backward;
    const auto choice = ChooseRnn(context.device.index, r, kPrecision, problem.projects, backward);
    if (!choice) return false;
    if (backward && !problem.sizes.packed_rows && !std::holds_alternative<wide::Plan>(*choice) &&
        (problem.bias_ih_grad || problem.bias_hh_grad)) {
      r.gate_grad_sums = context.Workspace<float>(r.batch_size * rnn::kGateGrads * r.hidden);
    }
    const Context::Scope buffers(context);
    const uint32_t* largest =
        kPrecision == Precision::kTf32 ? Largest(context, r, problem) : nullptr;
    const Pass<T, O, kPrecision> pass{context, r, problem.weight_hh, largest, backward};
    const auto launch = [&](const auto& plan) {
      // The grid kernel has every precision, the wide one only float32, and the others the rest.
      using Plan = std::decay_t<decltype(plan)>;
      if constexpr (std::is_same_v<Plan, grid::Plan> ||
                    std::is_same_v<Plan, wide::Plan> == (kPrecision == Precision::kFloat32))
        LaunchKernel(pass, plan);
    };
    std::visit(launch, *choice);
    return true;
  }
};

template <typename T, typename O, Precision kPrecision>
void RunLayer(Context& context, const rnn::Problem& problem) {
  const bool tf32 = kPrecision == Precision::kTf32;
  // cuBLAS needs room to split the long inner dimension of the weights' gradients.
  const int64_t size = problem.sizes.Rows() * problem.sizes.hidden;
  const int mebibytes = size < (1 << 20)                                ? 4
                        : problem.backward && tf32 && size >= (1 << 23) ? 32
                                                                        : 8;
  Backend<kPrecision> backend{{context}, {context, tf32, size_t(mebibytes) << 20}};
  rnn::Layer<Backend<kPrecision>, T, O> layer(backend, problem);
  if (problem.backward) return layer.Backward();
  const std::string_view forced = ForcedRnnPath::Get().name;
  if (rnn::IsOneToken(problem) && (forced.empty() || forced == "stepwise")) return layer.Decode();
  layer.Forward();
}

// Float32 products take over twice as long, so only small LSTMs get them. A few steps, or a GRU's
// bounded state, sum too little rounding to need them.
template <typename T, Precision kPrecision>
void RunHalfLayer(Context& context, const rnn::Problem& problem) {
  const rnn::Sizes& sizes = problem.sizes;
  if (problem.backward || sizes.cell == rnn::Cell::kGru || sizes.hidden >= 128 ||
      sizes.seq_len <= 32)
    return RunLayer<T, T, kPrecision>(context, problem);
  RowRunner rows{context};
  rnn::ForwardInFloat32<T>(rows, problem, [&](const rnn::Problem& p) {
    RunLayer<float, float, Precision::kFloat32>(context, p);
  });
}

void RunPass(Context& context, const rnn::Problem& problem) {
  const ForcedRnnPath forced = ForcedRnnPath::Get();
  if (forced.name.empty() || forced.name == "token") {
    if (rnn::IsOneToken(problem) && token::Run(context, problem)) return;
    if (forced.by_test && !problem.backward)
      throw forced.DoesNotFit(problem.sizes, problem.projects);
  }
  switch (problem.precision) {
    case Precision::kFloat32:
      return RunLayer<float, float, Precision::kFloat32>(context, problem);
    case Precision::kTf32:
      return RunLayer<float, float, Precision::kTf32>(context, problem);
    case Precision::kFloat16:
      return RunHalfLayer<Float16, Precision::kFloat16>(context, problem);
    case Precision::kBFloat16:
      return problem.dtype == DType::kFloat32
                 ? RunLayer<float, BFloat16, Precision::kBFloat16>(context, problem)
                 : RunHalfLayer<BFloat16, Precision::kBFloat16>(context, problem);
  }
}

void RunRnn(Context& context, const rnn::Problem& problem) {
  RejectFloat64(problem.dtype, "x");
  rnn::RunWithSaved(context, problem, [&](const rnn::Problem& p) { RunPass(context, p); });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGru, RunRnn, rnn::Describe)
SEQFUSE_DEFINE_KERNELS(FusedLstm, RunRnn, rnn::Describe)

bool RnnRunsPersistently(int device, rnn::Cell cell, int64_t batch_size, int64_t hidden,
                         bool projects, DType dtype, const std::string& precision) {
  RejectFloat64(dtype, "x");
  const rnn::Sizes sizes{cell, false, false, batch_size, /*seq_len=*/3, hidden, hidden};
  const Precision rounding = rnn::PrecisionOf(dtype, precision);
  const DeviceGuard guard(device);
  return ChooseRnn(device, sizes, rounding, projects, /*backward=*/false) &&
         ChooseRnn(device, sizes, rounding, projects, /*backward=*/true);
}

}  // namespace seqfuse::gpu
