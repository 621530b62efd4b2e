// What a block of Mamba's kernels loads and stores. The keys are padded with zeros to kDim
// channels.
#pragma once

#include "kernels/funcs/tile/panels.cuh"
#include "kernels/fusion/common/ssd/ends.h"
#include "kernels/fusion/gpu/scan/token_copy.cuh"
#include "kernels/fusion/gpu/scan/work_tile.cuh"
#include "kernels/fusion/gpu/ssd/single_pass/scalars.cuh"

namespace seqfuse::gpu::ssd::single_pass {

inline constexpr int kWarps = Panel::kWarps, kThreads = 32 * kWarps;
static_assert(kChunk == 64 && kSlice == 64, "a chunk and a slice each fill a panel's rows");

// Only Hopper has the shared memory to load one chunk during another.
inline constexpr bool kPipelined = kHasWgmma;

struct Params {
  Work<float> work;
  const ChunkScalars* scalars;
};

template <int kDim>
struct Shape {
  static constexpr int kChunk = ssd::kChunk, kSliceRows = kSlice, kThreads = single_pass::kThreads;

  // A checkpoint is an image of W's panels, and then a float for each thread, which holds theta
  // many times over.
  static constexpr int kStateVectors = kSlice * kDim / 8;
  static constexpr int kCheckpointVectors = kStateVectors + kThreads / 4;

  // A segment takes W to `decay W + X`. Its summary is each thread's Carry, found with theta from
  // 0. In the main pass a block chains those of the segments before its own. The backward pass does
  // the same in reverse.
  static constexpr int kSummaryFloats = (1 + 17 * StripAccumulator<kDim>::kCount) * kThreads;
  static constexpr int kExtraSummarySlices = 0;
};

// What passes from chunk to chunk: a warp's part of W or of its gradient, and its pairs' theta.
template <int kDim>
struct Carry {
  StripAccumulator<kDim> state;
  double theta[StripAccumulator<kDim>::kCount] = {};
  float decay = 1;  // of the chunks so far
};

// The tensors that pass through panels. A vector of angles is four floats.
enum Operand {
  kQ,
  kK,
  kAngles,
  kV,
  kZ,
  kY,
  kQGrad,
  kKGrad,
  kAnglesGrad,
  kVGrad,
  kZGrad,
  kOperands
};

// Where a block's segment starts in each tensor. It lies in shared memory, to spare registers.
struct Iterators {
  TokenIterator operands[kOperands];
  const ChunkScalars* scalars;
  uint4* checkpoints;
  float* terms[kTerms];
};

template <typename T, int kDim>
class Block : public WorkTile<Shape<kDim>> {
 public:
  using Base = WorkTile<Shape<kDim>>;
  using Base::pass, Base::slice, Base::head, Base::slot, Base::span, Base::kStateVectors;
  using State = StripAccumulator<kDim>;
  static constexpr int kCount = State::kCount;

  __device__ Block(const Pass& pass, const Params& params, Iterators& iterators)
      : Base(pass), w(params.work), params_(params), iterators_(iterators) {}

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ bool Start() const {
    if (!span.Exists()) return false;
    if (const int operand = threadIdx.x; operand < kOperands) {
      const TokenView* const views[] = {&w.in.q,        &w.in.k,    &w.in.angles, &w.in.v,
                                        &w.in.z,        &w.y,       &w.q_parts,   &w.k_parts,
                                        &w.angle_parts, &w.grads.v, &w.grads.z};
      const TokenView* view = views[0];
#pragma unroll
      for (int i = 1; i < kOperands; ++i) view = operand == i ? views[i] : view;
      const int kind = operand % kQGrad;
      Coord start = this->CoordOf(0);
      if (operand < kAngles) start = w.InGroup(start);
      if (operand >= kQGrad && kind < kV) start = w.PartAt(slice, start);
      const int end = kind >= kV ? w.value_dim : kind == kAngles ? w.angles : w.key_dim;
      iterators_.operands[operand] =
          TokenIterator::Of(*view, start, kind >= kV ? slice * kSlice : 0, end);
    }
    if (WarpIndex() == 1) {
      const int64_t chunk =
          w.spans.FirstSlot(span.sequence, kChunk) + (span.begin - span.first) / kChunk;
      if (LaneIndex() == 0) {
        iterators_.scalars = params_.scalars + chunk * w.heads + head;
        iterators_.checkpoints = Base::Checkpoint(0);
      }
      if (LaneIndex() < kTerms)
        iterators_.terms[LaneIndex()] = &w.TermAt(slice, LaneIndex(), this->CoordOf(0));
    }
    __syncthreads();
    return true;
  }

  // Starts to load one panel of a chunk.
  __device__ __forceinline__ void Load(Operand operand, int chunk, Panel& panel,
                                       int index = 0) const {
    Copy(iterators_.operands[operand], chunk, this->length).Load(Copy::Own(panel.Rows()), index);
  }

  __device__ __forceinline__ void Store(Operand operand, int chunk, Panel& panel,
                                        int index = 0) const {
    Copy(iterators_.operands[operand], chunk, this->length)
        .Store(Copy::Read(Copy::Own(panel.Rows())), index);
  }

  __device__ __forceinline__ void Load(Operand operand, int chunk, Panel (&panels)[kCount]) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) Load(operand, chunk, panels[index], index);
  }

  __device__ __forceinline__ void Store(Operand operand, int chunk, Panel (&panels)[kCount]) const {
#pragma unroll
    for (int index = 0; index < kCount; ++index) Store(operand, chunk, panels[index], index);
  }

  __device__ __forceinline__ void LoadScalars(int chunk, ChunkScalars& scalars) const {
    LoadStruct(scalars, iterators_.scalars[chunk * w.heads]);
  }

  // Where one term of the scalars' gradients lies for a chunk's first token. The others follow.
  __device__ float* TermsOf(int term, int chunk) const {
    return InGlobal(iterators_.terms[term]) + chunk * kChunk;
  }

  __device__ __forceinline__ void StoreCheckpoint(int chunk, const Panel* state,
                                                  const float (&theta)[kCount]) const {
    uint4* to = Checkpoint(chunk);
    uint4 vectors[kOwnVectors];
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i)
      vectors[i] = reinterpret_cast<const uint4*>(state)[threadIdx.x + i * kThreads];
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) StoreGlobal(to + threadIdx.x + i * kThreads, vectors[i]);
    reinterpret_cast<float*>(to + kStateVectors)[threadIdx.x] =
        LaneIndex() & 4 ? theta[kCount - 1] : theta[0];
  }

  // Null panels are not wanted. A thread loads the very vectors that it has stored from them.
  __device__ __forceinline__ void LoadCheckpoint(int chunk, Panel* state, float* theta) const {
    if (this->StartsSequence(chunk)) return;
    const uint4* from = Checkpoint(chunk);
    if (threadIdx.x < kThreads / 4)
      CpAsync(theta + 4 * threadIdx.x, from + kStateVectors + threadIdx.x, true);
    if (!state) return;
    uint4* own = Copy::Own(state->Rows());
    from += own - state->vectors;
#pragma unroll
    for (int i = 0; i < kOwnVectors; ++i) CpAsync(own + i * kThreads, from + i * kThreads, true);
  }

  __device__ float ThetaBefore(int chunk, int strip, const float* loaded) const {
    return this->StartsSequence(chunk) ? InitialTheta(strip)
                                       : loaded[(threadIdx.x & ~4) + 4 * strip];
  }

  __device__ __forceinline__ State LoadState(const StateView& view) const {
    return this->SliceOf(view, w.value_dim, w.key_dim)
        .template Load<State>(1, this->NanIfInvalid());
  }

  // What the block starts with.
  __device__ __forceinline__ void LoadCarry(Carry<kDim>& carry) const {
    if (pass.summarising) return;
    carry.state = LoadState(pass.backward ? w.last_grad.s : w.folded_initial);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip)
      carry.theta[strip] = pass.backward ? 0 : InitialTheta(strip);
    for (int other = pass.backward ? this->LastSlot() : this->FirstSlot(); other != slot;
         other += pass.backward ? -1 : 1) {
      const float* summary = this->Summary(other) + threadIdx.x;
      const float decay = summary[0];
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip) {
        const float* own = summary + (1 + 17 * strip) * kThreads;
        const Rotation<float> rotation = RotationBy<float>(carry.theta[strip], false);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          Pair<float> added{own[2 * i * kThreads], own[(2 * i + 1) * kThreads]};
          rotation.Apply(added.a, added.b);
          const Pair<float> old = carry.state.At(strip, i);
          carry.state.Set(strip, i, {decay * old.a + added.a, decay * old.b + added.b});
        }
        carry.theta[strip] = Wrapped(carry.theta[strip] + own[16 * kThreads]);
      }
    }
  }

  __device__ __forceinline__ void StoreCarry(const Carry<kDim>& carry) const {
    if (pass.summarising) {
      float* summary = this->Summary(slot) + threadIdx.x;
      summary[0] = carry.decay;
#pragma unroll
      for (int strip = 0; strip < kCount; ++strip) {
        float* own = summary + (1 + 17 * strip) * kThreads;
#pragma unroll
        for (int i = 0; i < 16; ++i) own[i * kThreads] = carry.state[16 * strip + i];
        own[16 * kThreads] = carry.theta[strip];
      }
      return;
    }
    const StateView& to = pass.backward ? w.initial_grad.s : w.last.s;
    if (!to || !this->IsLast()) return;
    this->SliceOf(to, w.value_dim, w.key_dim).Store(carry.state, 1);
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      const int pair = State::PairIndex(strip);
      if (pass.backward || slice != 0 || LaneIndex() >= 4 || pair >= w.angles) continue;
      w.final_theta.At<float>(span.sequence, head, 0, pair) = carry.theta[strip];
    }
  }

  const Work<float>& w;

 private:
  using Copy = TokenCopy<kChunk, kThreads, 8>;
  static constexpr int kOwnVectors = kStateVectors / kThreads;
  static_assert(kCount <= 2, "a checkpoint has room for the theta of two strips");

  template <typename Value>
  __device__ static Value* InGlobal(Value* pointer) {
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  __device__ uint4* Checkpoint(int chunk) const {
    return InGlobal(iterators_.checkpoints) + int64_t{chunk} * Base::kCheckpointVectors;
  }

  __device__ float InitialTheta(int strip) const {
    const int pair = State::PairIndex(strip);
    return pair < w.angles
               ? w.initial.theta.Load<float>(span.sequence, head, 0, pair) + this->NanIfInvalid()
               : 0;
  }

  const Params& params_;
  Iterators& iterators_;
};

}  // namespace seqfuse::gpu::ssd::single_pass
