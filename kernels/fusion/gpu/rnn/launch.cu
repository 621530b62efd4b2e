// LSTM and GRU on the GPU: cuBLAS around a persistent recurrence, or a stepwise one where that
// does not fit.
#include "kernels/funcs/core/gpu_runtime.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/rnn/layer.h"
#include "kernels/fusion/common/rnn/passes.h"
#include "kernels/fusion/common/rnn/path.h"
#include "kernels/fusion/gpu/rnn/choice.h"
#include "kernels/fusion/gpu/rnn/common/launch.h"
#include "kernels/fusion/gpu/rnn/common/pack.cuh"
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

// Lays the weights out for the kernel that a plan is of, and launches it.
template <typename T, typename O, Precision kPrecision>
struct Launcher {
  Context& context;
  const rnn::Recurrence<T, O>& r;
  const rnn::Problem& problem;
  bool backward;

  void operator()(Stepwise) const {}

  void operator()(const wide::Plan& plan) const {
    if constexpr (kPrecision == Precision::kFloat32)
      wide::LaunchKernel(context, r, problem.weight_hh, plan, backward);
  }

  void operator()(const grid::Plan& plan) const {
    using namespace grid;
    const int parts = backward ? rnn::GatesOf(r.cell) : 1;
    const int64_t chunks = plan.groups * plan.chunks,
                  vectors = 2 * chunks * parts * plan.tiles * 32;
    const int64_t mail = backward ? chunks * plan.blocks * kChunkRows * plan.shape.units : 0;
    uint4* zeros = Zeros(vectors + mail);
    const uint32_t* largest = Largest();
    const dim3 pieces(plan.blocks, plan.warp_tiles, plan.shape.Pieces());
    uint2* weights = context.Workspace<uint2>(pieces.x * pieces.y * pieces.z * kMmaThreads);
    Launch(context, PackWeights<T>, {pieces, dim3(kMmaThreads)}, Slice(plan.shape.units),
           plan.shape, largest, weights);
    LaunchKernel<T, O, kPrecision>(context, r, plan,
                                   {weights, largest, zeros, parts, &zeros[vectors].x}, backward);
  }

  void operator()(const cluster::Plan& plan) const {
    using namespace cluster;
    const uint32_t* largest = Largest();
    uint4* weights = context.Workspace<uint4>(plan.blocks * kWeightVectors * kMmaThreads);
    Launch(context, PackWeights<T>, {dim3(plan.blocks, kWeightVectors), dim3(kMmaThreads)},
           Slice(kUnits), kPrecision, largest, weights);
    if constexpr (kPrecision != Precision::kFloat32)
      LaunchKernel<T, O, kPrecision>(context, r, plan, weights, largest, backward);
  }

  void operator()(const slim::Plan& plan) const {
    using namespace slim;
    Buffers buffers{};
    buffers.strip_bytes = (backward ? kTeam : 1) * plan.Tiles() * 32 * sizeof(uint4);
    buffers.group_bytes = plan.Strips() * buffers.strip_bytes;
    buffers.slot_bytes = plan.groups * buffers.group_bytes;
    const int64_t mail =
        backward && !plan.clustered ? plan.groups * plan.blocks * sizeof(SharedStorage::mail) : 0;
    buffers.vectors = reinterpret_cast<char*>(Zeros((2 * buffers.slot_bytes + mail) / 16));
    buffers.mailboxes = reinterpret_cast<uint32_t*>(buffers.vectors + 2 * buffers.slot_bytes);
    buffers.largest = Largest();
    const dim3 vectors(plan.blocks, plan.WarpTiles(), kTileVectors);
    uint4* weights = context.Workspace<uint4>(vectors.x * vectors.y * vectors.z * kMmaThreads);
    Launch(context, PackWeights<T>, {vectors, dim3(kMmaThreads)}, Slice(kUnits), kPrecision,
           buffers.largest, weights);
    buffers.weights = weights;
    if constexpr (kPrecision != Precision::kFloat32)
      LaunchKernel<T, O, kPrecision>(context, r, plan, buffers);
  }

  void operator()(const bulk::Plan& plan) const {
    using namespace bulk;
    const int64_t chunks = plan.groups * plan.chunks;
    const int64_t vectors = 2 * chunks * plan.VectorStages() * plan.StageBytes() / sizeof(uint4);
    const int64_t mail = backward ? chunks * plan.blocks * kTeam * kRows * plan.units / 4 : 0;
    uint4* zeros = Zeros(vectors + mail + chunks * kCounterWords / 4);
    const uint32_t* largest = Largest();
    const dim3 weight_panels(plan.blocks, plan.stages, kWeightPanels),
        pieces(kWeightPanelBytes / sizeof(uint4));
    uint4* weights =
        context.Workspace<uint4>(weight_panels.x * weight_panels.y * weight_panels.z * pieces.x);
    Launch(context, PackWeights<T>, {weight_panels, pieces}, Slice(plan.units), plan, kPrecision,
           largest, weights);
    const Buffers buffers{weights, largest, reinterpret_cast<char*>(zeros), &zeros[vectors].x,
                          &zeros[vectors + mail].x};
    if constexpr (kPrecision != Precision::kFloat32)
      LaunchKernel<T, O, kPrecision>(context, r, plan, buffers);
  }

  WeightSlice<T> Slice(int units) const {
    return {problem.weight_hh, int(r.hidden), rnn::GatesOf(r.cell), units, backward};
  }

  uint4* Zeros(int64_t count) const {
    uint4* zeros = context.Workspace<uint4>(count);
    context.Fill(zeros, 0, count * sizeof(uint4));
    return zeros;
  }

  // See scales.cuh.
  const uint32_t* Largest() const {
    if (kPrecision != Precision::kTf32) return nullptr;
    uint32_t* largest = context.Workspace<uint32_t>(1 + r.batch_size);
    context.Fill(largest, 0, sizeof(*largest));
    const dim3 block(32, kRowThreads / 32);
    Launch(context, FindLargest, {GridOf(CeilDiv(r.GateWidth() + r.batch_size, block.y)), block},
           rnn::Sizes(r), problem.weight_hh, problem.initial_h, largest);
    return largest;
  }
};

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

  Matrix Hold(const Matrix& b, int64_t, int64_t) const { return b; }

  Matrix Share(const Matrix& b, int64_t rows) { return Gemm.Share(b, rows); }

  // A span's launches take as long as about 2^30 multiply-adds, and pass over the weights.
  int64_t CutCost(const rnn::Sizes& sizes) const {
    return std::clamp<int64_t>((1 << 30) / (sizes.GateWidth() * sizes.hidden), 256, 4096);
  }

  template <typename T, typename O>
  bool RunPersistent(rnn::Recurrence<T, O>& r, const rnn::Problem& problem, bool backward) {
    if (r.Rows() == 0) return false;
    const RnnChoice choice =
        ChooseRnn(context.device.index, r, kPrecision, problem.projects, backward);
    const bool persistent = !std::holds_alternative<Stepwise>(choice);
    if (backward && persistent && !problem.sizes.packed_rows &&
        !std::holds_alternative<wide::Plan>(choice) &&
        (problem.bias_ih_grad || problem.bias_hh_grad)) {
      r.gate_grad_sums = context.Workspace<float>(r.batch_size * rnn::kGateGrads * r.hidden);
    }
    const Context::Scope buffers(context);
    std::visit(Launcher<T, O, kPrecision>{context, r, problem, backward}, choice);
    return persistent;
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

void RejectFloat64(DType dtype) {
  if (dtype != DType::kFloat64) return;
  throw TypeError("x must be float32, float16 or bfloat16 on the GPU, but is float64");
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
  RejectFloat64(problem.dtype);
  rnn::RunWithSaved(context, problem, [&](const rnn::Problem& p) { RunPass(context, p); });
}

}  // namespace

SEQFUSE_DEFINE_RNN_KERNELS(RunRnn)

bool RnnRunsPersistently(int device, const RnnShape& shape) {
  RejectFloat64(shape.dtype);
  const rnn::Sizes sizes{shape.cell,    false,        false,       shape.batch_size,
                         /*seq_len=*/3, shape.hidden, shape.hidden};
  const Precision precision = rnn::PrecisionOf(shape.dtype, shape.precision);
  const DeviceGuard guard(device);
  for (bool backward : {false, true}) {
    if (std::holds_alternative<Stepwise>(
            ChooseRnn(device, sizes, precision, shape.projects, backward)))
      return false;
  }
  return true;
}

}  // namespace seqfuse::gpu
