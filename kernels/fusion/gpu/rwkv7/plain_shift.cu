#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/gpu/rwkv7/plain_shift.h"

namespace seqfuse::gpu {
namespace {

using rwkv7::kMostMixes;
using rwkv7::ShiftProblem;

constexpr int kThreads = 128;

// The tokens of a thread in ShiftPlainly. With one mix, reading x twice would show.
SEQFUSE_HOST_DEVICE constexpr int StepsOf(bool several_mixes) { return several_mixes ? 2 : 4; }

// The forward pass of a plain call, which has nothing to set up. A thread takes 16 bytes of each
// token in a run, for the mix `blockIdx.y`.
//
// Memory takes one stream of writes faster than several. So the mixes take turns on each stretch of
// x, `blockIdx.z`, which stays in L2 because their stores are marked to leave it first.
template <typename T, bool kSeveral>
__global__ void __launch_bounds__(kThreads)
    ShiftPlainly(const __grid_constant__ ShiftProblem p, FastDivisor columns, FastDivisor runs,
                 uint32_t count) {
  constexpr int kWidth = kWidestAccess / sizeof(T), kSteps = StepsOf(kSeveral);
  using Vector = AlignedVector<T, kWidth>;
  const int mix = kSeveral ? blockIdx.y : 0;
  const uint32_t at = (blockIdx.z * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  if (at >= count) return;
  const auto [run, column] = columns.Divide(at);
  const auto [batch, index] = runs.Divide(run);
  const int step = index * kSteps, steps_left = int(p.seq_len) - step;
  const int64_t channel = int64_t{column} * kWidth;
  const T* from = p.x.At<T>({batch, step, 0}) + channel;
  Vector tokens[1 + kSteps] = {};  // from the token before the run on
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    if (i == 0 || i < steps_left) tokens[1 + i] = Vector::LoadInput(from + i * p.x.step_stride);
  }
  if (step > 0 || p.previous)
    tokens[0] = Vector::LoadInput(step > 0 ? from - p.x.step_stride
                                           : p.previous.At<T>({batch, 0, 0}) + channel);
  const Vector mu = Vector::LoadInput(p.mus[mix].At<T>({}) + channel);
  T* to = p.mixed[mix].At<T>({}) + p.mixed[0].Offset({batch, step, 0}) + channel;
#pragma unroll
  for (int i = 0; i < kSteps; ++i, to += p.channels) {
    float x[kWidth], before[kWidth], mixed[kWidth];
    tokens[1 + i].Widen(x);
    tokens[i].Widen(before);
    mu.Widen(mixed);
    for (int c = 0; c < kWidth; ++c) mixed[c] = x[c] + (before[c] - x[c]) * mixed[c];
    const Vector rounded = Vector::Round(mixed);
    kSeveral ? __stcs(reinterpret_cast<uint4*>(to), BitCast<uint4>(rounded)) : rounded.Store(to);
    if (i + 1 < steps_left) continue;
    if (mix == 0) tokens[1 + i].Store(p.last.At<T>({batch, 0, 0}) + channel);
    return;
  }
}

// A stretch of x takes a twelfth of L2. The floor keeps their number within a grid's z axis.
int BlocksInStretch(const Context& context) {
  const int bytes = DeviceAttribute(cudaDevAttrL2CacheSize, context.device.index) / 12;
  return std::max(bytes / (kThreads * StepsOf(true) * kWidestAccess), 256);
}

template <typename T>
bool LaunchPlainly(const Context& context, const ShiftProblem& p) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  const auto is_plain = [&](const TokenView& view) {
    return !view || (view.values.dtype == p.dtype && view.HasVectors(kWidestAccess));
  };
  const int64_t count = p.batch_size * p.seq_len * p.channels / kWidth;
  if (p.backward || p.packed || p.channels % kWidth || count == 0 || count > (1 << 30))
    return false;
  if (!is_plain(p.x) || !is_plain(p.previous) || !std::all_of(p.mus, p.mus + kMostMixes, is_plain))
    return false;
  for (int mix = 0; mix < p.mixes; ++mix) {
    if (!p.mus[mix]) return false;
  }
  const bool several = p.mixes > 1;
  const int64_t columns = p.channels / kWidth, runs = CeilDiv(p.seq_len, StepsOf(several)),
                threads = p.batch_size * runs * columns, blocks = CeilDiv(threads, kThreads);
  const int64_t stretches = several ? CeilDiv(blocks, BlocksInStretch(context)) : 1;
  Launch(context, several ? ShiftPlainly<T, true> : ShiftPlainly<T, false>,
         {dim3(CeilDiv(blocks, stretches), p.mixes, stretches), dim3(kThreads)}, p,
         FastDivisor(columns), FastDivisor(runs), uint32_t(threads));
  return true;
}

}  // namespace

bool RunPlainShift(const Context& context, const ShiftProblem& p) {
  if (p.dtype == DType::kFloat32) return LaunchPlainly<float>(context, p);
  return (p.dtype == DType::kFloat16 ? LaunchPlainly<Float16> : LaunchPlainly<BFloat16>)(context,
                                                                                         p);
}

}  // namespace seqfuse::gpu
