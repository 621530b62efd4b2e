// The squared ReLU on the GPU. A thread takes one vector of a dense x, and else one element.
#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/rwkv7/squared_relu.h"

namespace seqfuse::gpu {
namespace {

using squared_relu::Problem;

constexpr int kThreads = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads) SquareVectors(const __grid_constant__ Problem p) {
  constexpr int kWidth = kWidestAccess / sizeof(T);
  using Vector = AlignedVector<T, kWidth>;
  const int64_t at = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kWidth;
  JoinDependentLaunches();
  if (at >= p.rows * p.channels) return;
  const auto load = [&](const TokenView& view) {
    return view ? Vector::LoadInput(view.At<T>({}) + at) : Vector::Zero();
  };
  const Vector xs = load(p.inputs[squared_relu::kX]),
               grads = load(p.inputs[squared_relu::kOutGrad]);
  float x[kWidth], out_grad[kWidth];
  xs.Widen(x);
  grads.Widen(out_grad);
#pragma unroll
  for (int c = 0; c < kWidth; ++c) x[c] = p.Apply(x[c], out_grad[c]);
  Vector::Round(x).Store(static_cast<T*>(p.out.data) + at);
}

__global__ void __launch_bounds__(kThreads) SquareElements(const __grid_constant__ Problem p) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / p.channels;
  if (row >= p.rows) return;
  const auto load = [&](int input) { return p.Row(input, row).Load<float>({}, at % p.channels); };
  p.out.Store(at, p.Apply(load(squared_relu::kX), load(squared_relu::kOutGrad)));
}

void RunSquaredRelu(Context& context, const Problem& p) {
  RejectFloat64(p.out.dtype, "x");
  const int64_t count = p.rows * p.channels, width = kWidestAccess / SizeOf(p.out.dtype);
  if (count == 0) return;
  bool is_dense = p.rank <= 1 && p.HasVectors(width);
  for (int i = 0; i < StridedRows::kTensors; ++i)
    is_dense &= p.rank == 0 || !p.inputs[i] || p.axes[0].strides[i] == p.channels;
  if (!is_dense)
    return Launch(context, SquareElements, {GridOf(CeilDiv(count, kThreads)), dim3(kThreads)}, p);
  DispatchFloating</*kWithDouble=*/false>(p.out.dtype, [&](auto type) {
    LaunchDependent(context, SquareVectors<decltype(type)>,
                    {GridOf(CeilDiv(count / width, kThreads)), dim3(kThreads)}, p);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedSquaredRelu, RunSquaredRelu, squared_relu::Describe)

}  // namespace seqfuse::gpu
