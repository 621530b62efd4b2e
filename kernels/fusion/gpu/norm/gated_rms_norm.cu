// The gated RMS norm on the GPU. The threads along a block's x axis share a group of channels, and
// its y axis takes that group of several rows. In the backward pass a block stays with its group,
// so that it keeps the sums of the weight's gradient, and takes every `bands`-th set of rows.
#include "kernels/funcs/core/fast_divisor.h"
#include "kernels/funcs/core/load_floats.cuh"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/fusion/common/norm/element.h"
#include "kernels/fusion/common/norm/problem.h"
#include "kernels/fusion/gpu/norm/group_sums.cuh"

namespace seqfuse::gpu {
namespace {

using norm::Problem;
using Element = norm::Element<float>;

constexpr int kThreads = 128;    // of a block whose groups fit a warp
constexpr int kMostLanes = 512;  // of a group
constexpr int kPerLane = 16;     // channels
constexpr int kAxes = 3;         // of rows, in the vectorised kernels

struct Layout {
  FastDivisor groups, axes[kAxes - 1];
  int64_t bands;
  float eps, inverse_size;
  bool dense_weight;
  float* partials;  // [bands, channels]
};

// A thread's 16-byte vectors of a group, which lie `blockDim.x` vectors apart.
template <typename T>
struct Lane {
  static constexpr int kWidth = kWidestAccess / sizeof(T), kVectors = kPerLane / kWidth;
  using Vector = AlignedVector<T, kWidth>;

  const Problem& p;
  const Layout& layout;
  uint32_t band, first_channel;

  __device__ Lane(const Problem& problem, const Layout& given) : p(problem), layout(given) {
    const auto [quotient, group] = layout.groups.Divide(blockIdx.x);
    band = quotient;
    first_channel = group * uint32_t(p.group_size);
  }

  __device__ int Column(int vector) const { return (vector * blockDim.x + threadIdx.x) * kWidth; }
  __device__ bool Has(int vector) const { return Column(vector) < int(p.group_size); }

  __device__ const T* Group(norm::Input input, uint32_t row) const {
    const auto [rest, inner] = layout.axes[0].Divide(row);
    const auto [outer, middle] = layout.axes[1].Divide(rest);
    return p.inputs[input].At<T>({}) + first_channel + inner * p.axes[0].strides[input] +
           middle * p.axes[1].strides[input] + outer * p.axes[2].strides[input];
  }

  // What does not exist reads as zeros.
  __device__ void Load(norm::Input input, uint32_t row, Vector (&to)[kVectors]) const {
    const T* from = Group(input, row);
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      to[v] = row < p.rows && Has(v) ? Vector::LoadInput(from + Column(v)) : Vector::Zero();
  }

  __device__ void Prefetch(norm::Input input, uint32_t row) const {
    const T* from = Group(input, row);
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (row < p.rows && Has(v)) PrefetchToL2(from + Column(v));
    }
  }

  __device__ void LoadWeights(float (&to)[kVectors][kWidth]) const {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t channel = first_channel + (Has(v) ? Column(v) : 0);
      layout.dense_weight ? LoadFloats<kWidth>(p.weight.values, channel, to[v])
                          : p.weight.LoadSome<kWidth>({}, channel, to[v]);
    }
  }

  __device__ void Store(const FloatPointer& target, uint32_t row, int vector,
                        const float* values) const {
    if (row >= p.rows || !Has(vector)) return;
    T* to = static_cast<T*>(target.data) + row * p.channels + first_channel;
    Vector::Round(values).Store(to + Column(vector));
  }
};

// Short-lived blocks stay close together in memory, which is faster.
template <typename T>
__global__ void __launch_bounds__(kMostLanes, 2)
    NormVectors(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  constexpr int kWidth = Lane<T>::kWidth, kVectors = Lane<T>::kVectors;
  const Lane<T> lane(p, layout);
  const uint32_t row = lane.band * blockDim.y + threadIdx.y;
  typename Lane<T>::Vector xs[kVectors], gates[kVectors];
  JoinDependentLaunches();
  lane.Load(norm::kX, row, xs);
  lane.Load(norm::kGate, row, gates);
  float out[kVectors][kWidth], squares[1] = {};
  lane.LoadWeights(out);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    float x[kWidth], gate[kWidth];
    xs[v].Widen(x);
    gates[v].Widen(gate);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const Element element(x[c], gate[c], p.silu, p.norm_before_gate);
      squares[0] += element.Square();
      out[v][c] *= element.Gated();
    }
  }
  SumOverGroup(squares);
  const float rstd = rsqrtf(squares[0] * layout.inverse_size + layout.eps);
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    for (float& value : out[v]) value *= rstd;
    lane.Store(p.out, row, v, out[v]);
  }
}

// The registers have no room for the next row, which it has L2 fetch, nor for the sums.
template <typename T>
__global__ void __launch_bounds__(kMostLanes)
    NormVectorsBackward(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  constexpr int kWidth = Lane<T>::kWidth, kVectors = Lane<T>::kVectors;
  const Lane<T> lane(p, layout);
  float weights[kVectors][kWidth];
  lane.LoadWeights(weights);
  __shared__ __align__(16) float weight_grads[kMostLanes * kPerLane];  // [blockDim.y, across]
  const int across = blockDim.x * kPerLane;
  float* const own_grads = weight_grads + threadIdx.y * across;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) own_grads[lane.Column(i / kWidth) + i % kWidth] = 0;

  const uint32_t jump = layout.bands * blockDim.y;
  for (uint32_t top = lane.band * blockDim.y; top < p.rows; top += jump) {
    const uint32_t row = top + threadIdx.y;
    typename Lane<T>::Vector raw[norm::kInputs][kVectors];
#pragma unroll
    for (int i = 0; i < norm::kInputs; ++i) lane.Load(norm::Input(i), row, raw[i]);
#pragma unroll
    for (int i = 0; i < norm::kInputs; ++i) lane.Prefetch(norm::Input(i), row + jump);
    const auto for_channels = [&](int v, const auto& action) {
      float x[kWidth], gate[kWidth], out_grad[kWidth];
      raw[norm::kX][v].Widen(x);
      raw[norm::kGate][v].Widen(gate);
      raw[norm::kOutGrad][v].Widen(out_grad);
#pragma unroll
      for (int c = 0; c < kWidth; ++c)
        action(c, Element(x[c], gate[c], p.silu, p.norm_before_gate), out_grad[c]);
    };

    float sums[2] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      for_channels(v, [&](int c, const Element& element, float out_grad) {
        sums[0] += element.Square();
        sums[1] += out_grad * weights[v][c] * element.Gated();
      });
    }
    SumOverGroup(sums);
    if (row >= p.rows) continue;
    const float rstd = rsqrtf(sums[0] * layout.inverse_size + layout.eps);
    const float projection = sums[1] * layout.inverse_size * rstd * rstd;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float x_grad[kWidth], gate_grad[kWidth], weight_grad[kWidth];
      for_channels(v, [&](int c, const Element& element, float out_grad) {
        const auto grads = element.Backward(out_grad, weights[v][c], rstd, projection);
        x_grad[c] = grads.x;
        gate_grad[c] = grads.gate;
        weight_grad[c] = grads.weight;
      });
#pragma unroll
      for (int c = 0; c < kWidth; c += 4) {
        float4& sum = *reinterpret_cast<float4*>(own_grads + lane.Column(v) + c);
        const float4 old = sum;
        sum = {old.x + weight_grad[c], old.y + weight_grad[c + 1], old.z + weight_grad[c + 2],
               old.w + weight_grad[c + 3]};
      }
      lane.Store(p.out, row, v, x_grad);
      lane.Store(p.gate_grad, row, v, gate_grad);
    }
  }
  LaunchDependents();

  __syncthreads();
  float* partials = layout.partials + lane.band * p.channels + lane.first_channel;
#pragma unroll 1
  for (int c = threadIdx.y * blockDim.x + threadIdx.x; c < p.group_size;
       c += blockDim.x * blockDim.y) {
    float sum = 0;
#pragma unroll 1
    for (int y = 0; y < blockDim.y; ++y) sum += weight_grads[y * across + c];
    partials[c] = sum;
  }
}

// Either pass, for any layout and size. A block takes one row at a time, and reads it twice. The
// partial sums start as zeros.
__global__ void __launch_bounds__(kMostLanes)
    NormElements(const __grid_constant__ Problem p, const __grid_constant__ Layout layout) {
  const auto place = layout.groups.Divide(blockIdx.x);
  const int64_t band = place.quotient, group = place.remainder;
  const int64_t begin = group * p.group_size + threadIdx.x, end = (group + 1) * p.group_size;
  for (int64_t row = band; row < p.rows; row += layout.bands) {
    const TokenView x = p.Row(norm::kX, row), gate = p.Row(norm::kGate, row),
                    out_grads = p.Row(norm::kOutGrad, row);
    const auto for_channels = [&](const auto& action) {
#pragma unroll 1
      for (int64_t c = begin; c < end; c += blockDim.x) {
        const Element element(x.Load<float>({}, c), gate.Load<float>({}, c), p.silu,
                              p.norm_before_gate);
        action(c, element, p.weight.Load<float>({}, c), out_grads.Load<float>({}, c));
      }
    };
    float sums[2] = {};
    for_channels([&](int64_t, const Element& element, float weight, float out_grad) {
      sums[0] += element.Square();
      sums[1] += out_grad * weight * element.Gated();
    });
    SumOverGroup(sums);
    const float rstd = rsqrtf(sums[0] * layout.inverse_size + layout.eps);
    const float projection = sums[1] * layout.inverse_size * rstd * rstd;
    for_channels([&](int64_t c, const Element& element, float weight, float out_grad) {
      const int64_t at = row * p.channels + c;
      if (!p.backward) return p.out.Store(at, element.Gated() * weight * rstd);
      const auto grads = element.Backward(out_grad, weight, rstd, projection);
      p.out.Store(at, grads.x);
      p.gate_grad.Store(at, grads.gate);
      layout.partials[band * p.channels + c] += grads.weight;
    });
  }
}

bool HasVectors(const Problem& p, int width) {
  bool fits = p.rank <= kAxes && p.rows <= (1 << 30) && p.channels <= (1 << 30) &&
              p.group_size % width == 0 && p.group_size <= kMostLanes * kPerLane;
  for (int i = 0; i < (p.backward ? norm::kInputs : norm::kOutGrad); ++i) fits &= bool(p.inputs[i]);
  return fits && p.HasVectors(width);
}

// The grid is [rows], and `to` is [2, rows, channels].
template <typename T>
__global__ void __launch_bounds__(kThreads) CopyInputs(const __grid_constant__ Problem p, T* to) {
  for (int input = norm::kX; input <= norm::kGate; ++input) {
    const TokenView from = p.Row(norm::Input(input), blockIdx.x);
    T* row = to + (input * p.rows + blockIdx.x) * p.channels;
    for (int64_t c = threadIdx.x; c < p.channels; c += kThreads)
      row[c] = from.At<T>({})[c * from.channel_stride];
  }
}

// The kernels sum in different orders. On dense copies, the group's size alone chooses among them.
template <typename T>
Problem WithDenseInputs(Context& context, const Problem& p) {
  T* copies = context.Workspace<T>(2 * p.rows * p.channels);
  Launch(context, CopyInputs<T>, {GridOf(p.rows), dim3(kThreads)}, p, copies);
  Problem dense = p;
  dense.rank = 1;
  std::fill_n(dense.axes, Tensor::kMaxRank, StridedRows::Axis{});
  dense.axes[0] = {p.rows, {p.channels, p.channels}};
  dense.inputs[norm::kX] = {{copies, p.dtype}, 0, 0, 0, 1};
  dense.inputs[norm::kGate] = {{copies + p.rows * p.channels, p.dtype}, 0, 0, 0, 1};
  return dense;
}

template <typename T>
void LaunchNorm(Context& context, const Problem& p) {
  const bool vectorised = HasVectors(p, Lane<T>::kWidth);
  const auto kernel = !vectorised  ? NormElements
                      : p.backward ? NormVectorsBackward<T>
                                   : NormVectors<T>;
  const int wanted =
      std::min<int64_t>(CeilDiv(p.group_size, vectorised ? kPerLane : 4), kMostLanes);
  LaunchShape shape{dim3(1), dim3(CeilDiv(wanted, kWarpSize) * kWarpSize)};
  if (vectorised && wanted <= kWarpSize) {
    shape.block = dim3(NextPowerOfTwo(wanted), kThreads / NextPowerOfTwo(wanted));
  }

  const int64_t groups = p.channels / p.group_size;
  Layout layout{FastDivisor(GridOf(groups).x)};
  for (int axis = 0; vectorised && axis < std::min(p.rank, kAxes - 1); ++axis) {
    layout.axes[axis] = FastDivisor(std::max<int64_t>(p.axes[axis].size, 1));
  }
  layout.bands = CeilDiv(p.rows, shape.block.y);
  if (p.backward || !vectorised) {
    const int64_t resident = std::max<int64_t>(ResidentBlocks(context, kernel, shape) / groups, 1);
    layout.bands = std::min(layout.bands, resident);
  }
  layout.eps = p.eps;
  layout.inverse_size = 1.0 / p.group_size;
  layout.dense_weight = p.weight.channel_stride == 1 && CanLoadFloats(p.weight.values);
  if (p.backward) {
    layout.partials = context.Workspace<float>(layout.bands * p.channels);
    if (!vectorised) context.Fill(layout.partials, 0, layout.bands * p.channels * sizeof(float));
  }
  shape.grid = GridOf(layout.bands * groups);
  if (layout.bands > 0) {
    vectorised && !p.backward ? LaunchDependent(context, kernel, shape, p, layout)
                              : Launch(context, kernel, shape, p, layout);
  }
  if (!p.backward) return;
  SumPartials(context, layout.partials, layout.bands, p.channels, SumTargets<1>{p.weight_grad});
}

void RunNorm(Context& context, const Problem& p) {
  RejectFloat64(p.dtype, "x");
  DispatchFloating</*kWithDouble=*/false>(p.dtype, [&](auto type) {
    using T = decltype(type);
    if (p.channels == 0) return;
    constexpr int kWidth = Lane<T>::kWidth;
    const bool copies = !p.backward && p.rows > 0 && p.group_size % kWidth == 0 &&
                        !HasVectors(p, kWidth) && Options::Get().batch_invariant;
    LaunchNorm<T>(context, copies ? WithDenseInputs<T>(context, p) : p);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedGatedRmsNorm, RunNorm, norm::Describe)

}  // namespace seqfuse::gpu
