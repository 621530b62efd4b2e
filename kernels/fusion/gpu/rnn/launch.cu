// LSTM and GRU on the GPU: cuBLAS around a persistent recurrence, or a stepwise one where that
// does not fit.
#include <cstdlib>

#include "kernels/funcs/launch.cuh"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/path.h"
#include "kernels/fusion/gpu/rnn/launch.h"
#include "kernels/fusion/gpu/rnn/pack.cuh"

namespace seqfuse::gpu {
namespace {

using persistent::Plan;
using rnn::Precision;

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

// At most one plan is set. With none, the layer runs stepwise.
struct Choice {
  std::optional<Plan> plan;
  std::optional<wide::Plan> wide_plan;
  std::optional<cluster::Plan> cluster_plan;

  bool IsPersistent() const { return plan || wide_plan || cluster_plan; }
};

// Honours SEQFUSE_RNN_PATH.
Choice Choose(int device, const rnn::Sizes& sizes, Precision precision, bool projects) {
  const char* text = std::getenv("SEQFUSE_RNN_PATH");
  const std::string forced = text ? text : "";
  // A step or two do not repay laying the weights out.
  if (forced == "stepwise" || (forced.empty() && sizes.seq_len <= 2)) return {};
  if (!forced.empty() && forced != "persistent" && forced != "grid") {
    throw ValueError("SEQFUSE_RNN_PATH must be 'persistent', 'grid' or 'stepwise', but is '",
                     forced, "'");
  }
  Choice choice;
  if (!projects && sizes.Rows() < INT32_MAX / 2) {
    if (forced != "grid")
      choice.cluster_plan = cluster::MakePlan(device, precision, sizes.batch_size, sizes.hidden);

    choice.plan =
        persistent::MakePlan(device, sizes.cell, precision, sizes.batch_size, sizes.hidden);
    if (choice.plan && choice.cluster_plan) {
      choice.cluster_plan->Cost() < Cost(*choice.plan) ? choice.plan.reset()
                                                       : choice.cluster_plan.reset();
    }
    if (!choice.plan && precision == Precision::kFloat32) {
      choice.wide_plan = wide::MakePlan(device, sizes.cell, sizes.batch_size, sizes.hidden);
    }
  }
  if (choice.IsPersistent() || forced != "persistent") return choice;
  throw ValueError(
      "SEQFUSE_RNN_PATH is 'persistent', but this GPU has no such kernel for batch_size ",
      sizes.batch_size, " and hidden_size ", sizes.hidden, projects ? " with a projection" : "");
}

template <Precision kPrecision>
struct Backend {
  Context& context;
  const gpu::Gemm Gemm{context, kPrecision == Precision::kTf32};

  // With many rows a thread takes several columns, which spreads the cost of finding its row.
  template <typename Task>
  void ForRows(int64_t rows, int64_t columns, const Task& task) {
    if (rows == 0) return;
    const int64_t threads = std::clamp<int64_t>(columns / (rows >= 4096 ? 8 : 1), 32, 1 << 20);
    const int across = std::min(NextPowerOfTwo(threads), kRowThreads), down = kRowThreads / across;
    const dim3 grid(std::min<int64_t>(CeilDiv(rows, down), 1 << 20), CeilDiv(threads, across));
    Launch(context, RunRows<Task>, {grid, dim3(across, down)}, rows, task);
  }

  template <typename T, typename O>
  bool RunPersistent(const rnn::Recurrence<T, O>& r, const rnn::Problem& problem, bool backward) {
    using namespace persistent;
    if (r.Rows() == 0) return false;
    const auto [plan, wide_plan, cluster_plan] =
        Choose(context.device.index, r, kPrecision, problem.projects);
    if constexpr (kPrecision == Precision::kFloat32) {
      if (wide_plan) wide::LaunchKernel(context, r, problem.weight_hh, *wide_plan, backward);
    } else if (cluster_plan) {
      RunClusters(r, problem.weight_hh, *cluster_plan, backward);
    }
    if (!plan) return wide_plan || cluster_plan;

    const int gates = rnn::GatesOf(r.cell), units = plan->shape.units;
    const int parts = backward ? gates : 1;
    const int64_t chunks = plan->groups * plan->chunks;
    // These count 16-byte words. One more holds the largest weight.
    const int64_t vectors = 2 * chunks * parts * plan->tiles * 32;
    const int64_t mail = backward ? chunks * plan->blocks * kChunkRows * units : 0;
    uint4* zeros = context.Workspace<uint4>(vectors + mail + 1);
    context.Fill(zeros, 0, (vectors + mail + 1) * sizeof(uint4));
    uint32_t* largest = &zeros[vectors + mail].x;
    if (kPrecision == Precision::kTf32) {
      Launch(context, FindLargest, {dim3(r.GateWidth()), dim3(kRowThreads)}, problem.weight_hh,
             r.hidden, largest);
    }
    const dim3 pieces(plan->blocks, plan->warp_tiles, plan->shape.Pieces());
    uint2* weights = context.Workspace<uint2>(pieces.x * pieces.y * pieces.z * kProductThreads);
    Launch(context, PackWeights, {pieces, dim3(kProductThreads)},
           WeightSlice{problem.weight_hh, int(r.hidden), gates, units, backward}, plan->shape,
           largest, weights);

    const Buffers buffers{weights, largest, zeros, parts, &zeros[vectors].x};
    LaunchKernel<T, O, kPrecision>(context, r, *plan, buffers, backward);
    return true;
  }

  template <typename T, typename O>
  void RunClusters(const rnn::Recurrence<T, O>& r, const rnn::View& weight,
                   const cluster::Plan& plan, bool backward) {
    using namespace cluster;
    const int64_t count = plan.blocks * kWeightVectors * kProductThreads;
    uint4* weights = context.Workspace<uint4>(count + 1);
    uint32_t* largest = &weights[count].x;
    if (kPrecision == Precision::kTf32) {
      context.Fill(largest, 0, sizeof(*largest));
      Launch(context, persistent::FindLargest, {dim3(r.GateWidth()), dim3(kRowThreads)}, weight,
             r.hidden, largest);
    }
    Launch(context, PackWeights, {dim3(plan.blocks, kWeightVectors), dim3(kProductThreads)},
           persistent::WeightSlice{weight, int(r.hidden), rnn::GatesOf(r.cell), kUnits, backward},
           kPrecision, largest, weights);
    LaunchKernel<T, O, kPrecision>(context, r, plan, weights, largest, backward);
  }
};

template <typename T, typename O, Precision kPrecision>
void RunLayer(Context& context, const rnn::Problem& problem) {
  Backend<kPrecision> backend{context};
  rnn::Layer<Backend<kPrecision>, T, O>(backend, problem).Run();
}

void RejectFloat64(DType dtype) {
  if (dtype != DType::kFloat64) return;
  throw TypeError("x must be float32, float16 or bfloat16 on the GPU, but is float64");
}

void RunRnn(Context& context, const rnn::Problem& problem) {
  RejectFloat64(problem.dtype);
  switch (problem.precision) {
    case Precision::kFloat32:
      return RunLayer<float, float, Precision::kFloat32>(context, problem);
    case Precision::kTf32:
      return RunLayer<float, float, Precision::kTf32>(context, problem);
    case Precision::kFloat16:
      return RunLayer<Float16, Float16, Precision::kFloat16>(context, problem);
    case Precision::kBFloat16:
      return problem.dtype == DType::kFloat32
                 ? RunLayer<float, BFloat16, Precision::kBFloat16>(context, problem)
                 : RunLayer<BFloat16, BFloat16, Precision::kBFloat16>(context, problem);
  }
}

}  // namespace

SEQFUSE_DEFINE_RNN_KERNELS(RunRnn)

bool RnnRunsPersistently(int device, const RnnShape& shape) {
  RejectFloat64(shape.dtype);
  const rnn::Sizes sizes{shape.cell,    false,        false,       shape.batch_size,
                         /*seq_len=*/3, shape.hidden, shape.hidden};
  return Choose(device, sizes, rnn::PrecisionOf(shape.dtype, shape.precision), shape.projects)
      .IsPersistent();
}

}  // namespace seqfuse::gpu
