// The residual addition and its norm on the GPU. A block takes a row, of which each thread holds
// eight channels in registers. Any further parts of a wider row are read again in each round. In
// the backward pass a block takes every `gridDim.x`-th row, and keeps the parameters' sums.
#include "kernels/funcs/core/load_floats.cuh"
#include "kernels/funcs/sequence/raw_float.cuh"
#include "kernels/fusion/common/norm/add_norm.h"
#include "kernels/fusion/gpu/norm/group_sums.cuh"

namespace seqfuse::gpu {
namespace {

using add_norm::Problem;

constexpr int kWidth = 8, kMostLanes = 1024;

// Eight channels of a row, which stay packed until their use. The rows have one axis.
template <typename T>
struct Part {
  static constexpr int kSize = kWidestAccess / sizeof(T), kVectors = kWidth / kSize;
  using Vector = AlignedVector<T, kSize>;

  Vector vectors[kVectors];

  __device__ static const T* RowOf(const Problem& p, int input, int64_t row) {
    return p.inputs[input].At<T>({}) + row * p.axes[0].strides[input];
  }

  __device__ static void PrefetchRow(const Problem& p, int input, int64_t row) {
    if (p.inputs[input]) BulkPrefetchToL2(RowOf(p, input, row), p.channels * sizeof(T));
  }

  __device__ static Part Load(const Problem& p, int input, int64_t row, int64_t first) {
    Part part{};
    if (!p.inputs[input] || first >= p.channels) return part;
    const T* from = RowOf(p, input, row) + first;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) part.vectors[i] = Vector::LoadInput(from + i * kSize);
    return part;
  }

  __device__ static void LoadParameter(const Problem& p, const TokenView& view, int64_t first,
                                       float* to) {
    if (view && first < p.channels) LoadFloats<kWidth>(view.values, first, to);
  }

  __device__ static Part Round(const float* values, DType) {
    Part part;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) part.vectors[i] = Vector::Round(values + i * kSize);
    return part;
  }

  __device__ void Widen(float* to) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i].Widen(to + i * kSize);
  }

  __device__ void Store(const Problem& p, const FloatPointer& to, int64_t row,
                        int64_t first) const {
#pragma unroll
    for (int i = 0; i < kVectors && first < p.channels; ++i)
      vectors[i].Store(static_cast<T*>(to.data) + row * p.channels + first + i * kSize);
  }

  __device__ static bool Has(const Problem& p, int64_t first, int) { return first < p.channels; }
};

// For any dtype, layout and size. The sums keep their order, so the strides change no bit.
template <>
struct Part<void> {
  float values[kWidth];

  __device__ static void PrefetchRow(const Problem&, int, int64_t) {}

  __device__ static Part Load(const Problem& p, int input, int64_t row, int64_t first) {
    Part part{};
    LoadParameter(p, p.Row(input, row), first, part.values);
    return part;
  }

  __device__ __noinline__ static void LoadParameter(const Problem& p, const TokenView& view,
                                                    int64_t first, float* to) {
#pragma unroll 1
    for (int c = 0; c < kWidth && Has(p, first, c); ++c) to[c] = view.Load<float>({}, first + c);
  }

  __device__ static Part Round(const float* values, DType dtype) {
    Part part;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      part.values[c] = dtype == DType::kFloat32   ? values[c]
                       : dtype == DType::kFloat16 ? float(Float16(values[c]))
                                                  : float(BFloat16(values[c]));
    }
    return part;
  }

  __device__ void Widen(float* to) const {
#pragma unroll
    for (int c = 0; c < kWidth; ++c) to[c] = values[c];
  }

  __device__ __noinline__ void Store(const Problem& p, const FloatPointer& to, int64_t row,
                                     int64_t first) const {
#pragma unroll 1
    for (int c = 0; c < kWidth && Has(p, first, c); ++c)
      to.Store(row * p.channels + first + c, values[c]);
  }

  __device__ static bool Has(const Problem& p, int64_t first, int c) {
    return first + c < p.channels;
  }
};

// Calls `action(first, held)` for the thread's first part, and with kWide
// `action(first, load(first))` for each further one.
template <bool kWide, typename Held, typename Load, typename Action>
__device__ __forceinline__ void ForParts(const Problem& p, Held& held, const Load& load,
                                         const Action& action) {
  action(int64_t{threadIdx.x} * kWidth, held);
#pragma unroll 1
  for (int64_t first = (blockDim.x + threadIdx.x) * kWidth; kWide && first < p.channels;
       first += blockDim.x * kWidth) {
    Held further = load(first);
    action(first, further);
  }
}

template <bool kWide, typename Held, typename Load>
__device__ __forceinline__ float MeanOf(const Problem& p, Held& held, const Load& load) {
  if (p.rms) return 0;
  float sum[1] = {};
  ForParts<kWide>(p, held, load, [&](int64_t, const Held& part) {
    for (const float value : part.total) sum[0] += value;
  });
  SumOverGroup(sum);
  return sum[0] / p.channels;
}

// T is x's type, and R the residual's. The grid is [rows].
template <typename T, typename R, bool kWide>
__global__ void __launch_bounds__(kMostLanes) AddNorm(const __grid_constant__ Problem p) {
  struct Held {
    float total[kWidth], weight[kWidth] = {}, bias[kWidth] = {};
  };
  const int64_t row = blockIdx.x;
  const auto load = [&](int64_t first) {
    const auto x = Part<T>::Load(p, add_norm::kX, row, first);
    const auto residual = Part<R>::Load(p, add_norm::kResidual, row, first);
    Held held;
    Part<T>::LoadParameter(p, p.weight, first, held.weight);
    Part<T>::LoadParameter(p, p.bias, first, held.bias);
    float added[kWidth];
    x.Widen(added);
    residual.Widen(held.total);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) held.total[c] += added[c];
    Part<R>::Round(held.total, p.total.dtype).Widen(held.total);
    return held;
  };
  if (row == 0 && threadIdx.x * kWidth < p.channels) {
    PrefetchParameter(p.weight, 0, threadIdx.x * kWidth);
    PrefetchParameter(p.bias, 0, threadIdx.x * kWidth);
  }
  JoinDependentLaunches();
  Held held = load(threadIdx.x * kWidth);

  const float mean = MeanOf<kWide>(p, held, load);
  float squares[1] = {};
  ForParts<kWide>(p, held, load, [&](int64_t first, const Held& part) {
    Part<R>::Round(part.total, p.total.dtype).Store(p, p.total, row, first);
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const float centred = Part<T>::Has(p, first, c) ? part.total[c] - mean : 0;
      squares[0] = fmaf(centred, centred, squares[0]);
    }
  });
  SumOverGroup(squares);
  const float rstd = rsqrtf(squares[0] / p.channels + float(p.eps));
  ForParts<kWide>(p, held, load, [&](int64_t first, const Held& part) {
    float out[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c)
      out[c] = fmaf((part.total[c] - mean) * rstd, part.weight[c], part.bias[c]);
    Part<T>::Round(out, p.out.dtype).Store(p, p.out, row, first);
  });
}

// `partials` is [gridDim.x, 2, channels]. It must start as zeros if a row has further parts.
template <typename T, typename R, bool kWide>
__global__ void __launch_bounds__(kMostLanes)
    AddNormBackward(const __grid_constant__ Problem p, float* partials) {
  struct Held {
    float total[kWidth], out_grad[kWidth], weight[kWidth] = {};
    Part<R> total_grad;
  };
  const int64_t own = threadIdx.x * kWidth;
  partials += blockIdx.x * 2 * p.channels;
  float weight_sums[kWidth] = {}, bias_sums[kWidth] = {};
  for (int64_t row = blockIdx.x; row < p.rows; row += gridDim.x) {
    const auto load = [&](int64_t first) {
      Held held;
      const auto total = Part<R>::Load(p, add_norm::kTotal, row, first);
      const auto out_grad = Part<T>::Load(p, add_norm::kOutGrad, row, first);
      held.total_grad = Part<R>::Load(p, add_norm::kTotalGrad, row, first);
      Part<T>::LoadParameter(p, p.weight, first, held.weight);
      total.Widen(held.total);
      out_grad.Widen(held.out_grad);
      return held;
    };
    Held held = load(own);
    if (const int64_t next = row + gridDim.x; threadIdx.x == 0 && next < p.rows) {
      Part<T>::PrefetchRow(p, add_norm::kOutGrad, next);
      Part<R>::PrefetchRow(p, add_norm::kTotal, next);
      Part<R>::PrefetchRow(p, add_norm::kTotalGrad, next);
    }

    const float mean = MeanOf<kWide>(p, held, load);
    float sums[3] = {};  // of c^2, dn c and dn
    ForParts<kWide>(p, held, load, [&](int64_t first, const Held& part) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const float centred = Part<T>::Has(p, first, c) ? part.total[c] - mean : 0;
        const float grad = part.out_grad[c] * part.weight[c];
        sums[0] += centred * centred;
        sums[1] += grad * centred;
        sums[2] += grad;
      }
    });
    SumOverGroup(sums);
    const float share = 1.f / p.channels, rstd = rsqrtf(sums[0] * share + float(p.eps));
    const float along = sums[1] * share * rstd, mean_grad = p.rms ? 0 : sums[2] * share;
    ForParts<kWide>(p, held, load, [&](int64_t first, const Held& part) {
      float grad[kWidth];
      part.total_grad.Widen(grad);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        const float normed = (part.total[c] - mean) * rstd;
        grad[c] += rstd * (part.out_grad[c] * part.weight[c] - mean_grad - normed * along);
        if (&part == &held) {
          weight_sums[c] += part.out_grad[c] * normed;
          bias_sums[c] += part.out_grad[c];
        } else if (Part<T>::Has(p, first, c)) {
          partials[first + c] += part.out_grad[c] * normed;
          partials[p.channels + first + c] += part.out_grad[c];
        }
      }
      Part<T>::Round(grad, p.out.dtype).Store(p, p.out, row, first);
      Part<R>::Round(grad, p.total.dtype).Store(p, p.total, row, first);
    });
  }
  LaunchDependents();
  using Sums = Part<std::conditional_t<std::is_void_v<T>, void, float>>;
  const FloatPointer sums{partials, DType::kFloat32};
  Sums::Round(weight_sums, sums.dtype).Store(p, sums, 0, own);
  Sums::Round(bias_sums, sums.dtype).Store(p, sums, 1, own);
}

template <typename T, typename R>
void LaunchAddNorm(Context& context, const Problem& p) {
  const int64_t parts = CeilDiv(p.channels, kWidth);
  LaunchShape shape{GridOf(p.rows),
                    dim3(std::min<int64_t>(CeilDiv(parts, kWarpSize) * kWarpSize, kMostLanes))};
  constexpr bool kAlwaysWide = std::is_void_v<T>;
  const bool is_wide = parts > kMostLanes;
  if (!p.backward) {
    const auto kernel = is_wide ? AddNorm<T, R, true> : AddNorm<T, R, kAlwaysWide>;
    if (p.rows > 0) LaunchDependent(context, kernel, shape, p);
    return;
  }
  const auto kernel = is_wide ? AddNormBackward<T, R, true> : AddNormBackward<T, R, kAlwaysWide>;
  const int64_t bands = std::min<int64_t>(p.rows, ResidentBlocks(context, kernel, shape));
  float* partials = context.Workspace<float>(bands * 2 * p.channels);
  if (is_wide) context.Fill(partials, 0, bands * 2 * p.channels * sizeof(float));
  shape.grid = GridOf(bands);
  if (bands > 0) Launch(context, kernel, shape, p, partials);
  SumPartials(context, partials, bands, p.channels, SumTargets<2>{{p.weight_grad, p.bias_grad}});
}

void RunAddNorm(Context& context, const Problem& p) {
  RejectFloat64(p.out.dtype, "x");
  if (p.channels == 0) return;
  const auto is_dense = [](const TokenView& view) {
    return !view || (view.channel_stride == 1 && CanLoadFloats(view.values));
  };
  if (p.rank > 1 || !p.HasVectors(kWidth) || !is_dense(p.weight) || !is_dense(p.bias))
    return LaunchAddNorm<void, void>(context, p);
  DispatchFloating</*kWithDouble=*/false>(p.out.dtype, [&](auto type) {
    using T = decltype(type);
    (p.total.dtype == p.out.dtype ? LaunchAddNorm<T, T> : LaunchAddNorm<T, float>)(context, p);
  });
}

}  // namespace

SEQFUSE_DEFINE_KERNELS(FusedAddNorm, RunAddNorm, add_norm::Describe)

}  // namespace seqfuse::gpu
