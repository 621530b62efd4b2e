// The summaries of the delta rules, whose transition is a matrix.
//
// A segment takes a state S to S P + Q. Its summary is Q, and in further slices P, which starts
// from the identity and has no values. Chaining then turns Q into the state after the segment. The
// backward pass does the same in reverse.
#pragma once

#include "kernels/funcs/core/launch.cuh"
#include "kernels/fusion/common/chain/problem.h"
#include "kernels/fusion/gpu/scan/work_tile.cuh"

namespace seqfuse::gpu {

// The keys are padded with zeros to kKeyDim channels.
template <int kRows, int kKeyDim>
struct AffineShape {
  // Whether the first segments' main pass runs beside the other segments' summaries. The state
  // after each is then its summary.
  static constexpr bool kFirstRunsEarly = false;
  static constexpr int kSliceRows = kRows, kKeys = kKeyDim;
  static constexpr int kSummaryFloats = kSliceRows * kKeys,
                       kExtraSummarySlices = kKeys / kSliceRows;
};

template <typename Shape>
class AffineWorkTile : public WorkTile<Shape> {
 public:
  using Base = WorkTile<Shape>;
  using Base::Base, Base::pass, Base::slice, Base::slot;

  // How many of the block's slices are needed. No state comes before the first segment's P, which
  // only the whole transition needs.
  __device__ int ActiveSlices() const {
    if (!this->span.Exists()) return 0;
    if (Shape::kFirstRunsEarly && pass.summarising && this->IsFirst() && !pass.only_summaries)
      return 0;
    const bool skips_map = this->IsFirst() && (pass.backward || !pass.only_summaries);
    return min((skips_map ? pass.slices : pass.Slices()) - slice, pass.slices_per_block);
  }

  // The state, or its gradient, with which the block starts, times `factor`. `first` is that of the
  // sequence.
  template <typename State>
  __device__ State LoadState(const StateMatrix& first, float factor) const {
    StateMatrix from = SummaryOf(slot + (pass.backward ? 1 : -1));
    if (pass.summarising) from.rows = 0;
    if (this->IsFirst()) from = first;
    const bool copies = !Shape::kFirstRunsEarly && this->IsFirst() && this->CopiesPoolRow();
    if (copies && !pass.summarising) from = SummaryOf(this->LastSlot());
    State state = from.Load<State>(factor, this->NanIfInvalid());
    if (copies && pass.summarising) SummaryOf(this->LastSlot()).Store(state, 1 / factor);
#pragma unroll
    for (int i = 0; i < State::kValues; ++i) {
      const auto [row, column] = State::Position(i);
      if ((slice - pass.slices) * Shape::kSliceRows + row == column) state[i] = factor;
    }
    return state;
  }

  template <typename State>
  __device__ void StoreState(const State& state, StateMatrix last, float factor) const {
    if (!this->IsLast()) last.rows = 0;
    if (pass.summarising || (Shape::kFirstRunsEarly && this->IsFirst() && !this->IsLast()))
      last = SummaryOf(slot);
    last.Store(state, factor);
  }

 private:
  __device__ StateMatrix SummaryOf(int of_slot) const {
    return {{this->Summary(of_slot), DType::kFloat32}, Shape::kKeys, 1, INT32_MAX, Shape::kKeys};
  }
};

inline constexpr int kChainThreads = 256;

// The rows of Q that a thread of ChainSegments has a value of. Its block reads all of P.
template <int kKeys>
inline constexpr int kChainRows = kKeys == 64 ? 1 : 4;

// Turns each segment's Q into the state after it. The grid is [MostCut() * heads, blocks of rows].
template <int kKeys, int kSliceRows>
__global__ void __launch_bounds__(kChainThreads) ChainSegments(const Pass pass) {
  constexpr int kOwn = kChainRows<kKeys>, kAtOnce = kKeys < 128 ? kKeys : 128;
  constexpr int64_t kFloats = kSliceRows * kKeys;
  __shared__ float rows[kChainThreads / kKeys][kKeys][kOwn];
  const Segments& segments = pass.segments;
  const Span span = segments.CutAt(blockIdx.x / pass.heads);
  const int64_t count = segments.CountIn(span);
  if (count <= 2) return;
  const int64_t slot = segments.FirstSlot(span) + (pass.backward ? count - 1 : 0);
  const int row = threadIdx.x / kKeys, column = threadIdx.x % kKeys;
  const int own = blockIdx.y * kChainThreads * kOwn + threadIdx.x;
  const int64_t head_stride = pass.summary_slices * kFloats;
  float* summary = pass.summaries + (slot * pass.heads + blockIdx.x % pass.heads) * head_stride;
  float values[kOwn];
  for (int j = 0; j < kOwn; ++j) values[j] = summary[own + j * kChainThreads];
  for (int64_t done = 2; done < count; ++done) {
    summary += (pass.backward ? -pass.heads : pass.heads) * head_stride;
    const float* maps = summary + pass.slices * kFloats;
#pragma unroll
    for (int first = 0; first < kKeys; first += kAtOnce) {
      float map[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) map[i] = maps[(first + i) * kKeys + column];
      if (first == 0) {
        __syncthreads();
        for (int j = 0; j < kOwn; ++j) {
          rows[row][column][j] = values[j];
          values[j] = summary[own + j * kChainThreads];
        }
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kOwn; ++i)
        values[i % kOwn] =
            fmaf(rows[row][first + i / kOwn][i % kOwn], map[i / kOwn], values[i % kOwn]);
    }
    for (int j = 0; j < kOwn; ++j) summary[own + j * kChainThreads] = values[j];
  }
}

// Chains all segments into the outputs of a scan's summary.
template <typename Shape, typename Problem>
void ChainIntoOutputs(const Context& context, const Pass& pass, const Problem& p) {
  const Segments& segments = pass.segments;
  const int64_t of_head = pass.summary_slices * Shape::kSummaryFloats,
                of_slot = pass.heads * of_head;
  const auto from_slice = [&](int slice) {
    return chain::Stretches{
        {pass.summaries + slice * Shape::kSummaryFloats,
         segments.spans.FirstSlot(1, segments.length) * of_slot, of_head, Shape::kKeys, 1},
        of_slot * int64_t{sizeof(float)}};
  };
  chain::Problem chained{DType::kFloat32, segments.CountIn(segments.spans.Whole(0)),
                         p.batch_size,    p.heads,
                         p.value_dim,     p.key_dim,
                         pass.backward};
  chained.states = from_slice(0);
  chained.transitions = from_slice(pass.slices);
  chained.out.s = pass.backward ? p.initial_grad : p.last;
  chained.product = p.transition;
  RunChain(context, chained);
}

template <typename Shape, typename Problem>
void LaunchChain(const Context& context, const Pass& pass, const Problem& p) {
  if (pass.only_summaries) return ChainIntoOutputs<Shape>(context, pass, p);
  const int blocks = pass.slices * Shape::kSummaryFloats / kChainThreads / kChainRows<Shape::kKeys>;
  Launch(context, ChainSegments<Shape::kKeys, Shape::kSliceRows>,
         {GridOf(pass.segments.MostCut() * pass.heads, blocks), dim3(kChainThreads)}, pass);
}

}  // namespace seqfuse::gpu
