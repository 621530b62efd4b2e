// What the step kernels share: which calls they take, and the rows that a block reads and writes.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/ptx/predicated.cuh"
#include "kernels/funcs/sequence/state_rows.h"

namespace seqfuse::gpu {

// A scan of one token is a step too, unless its bits must be those that it has in a packed batch.
template <typename Problem>
bool IsStep(const Problem& p) {
  constexpr int kGridLimit = 65535;
  if (p.backward || p.packed || p.mask.data || p.serving.has_initial_state.data) return false;
  if (p.seq_len == 0 || (p.seq_len > 1 && !p.serving.saves)) return false;
  if (p.batch_size == 0 || std::max(p.batch_size, p.heads) > kGridLimit) return false;
  return p.is_step || !Options::Get().batch_invariant;
}

// Whether each head is dense, in vectors of four along the view's columns.
inline bool HasDenseHeads(const StateView& state, int64_t columns) {
  const int64_t size = state.IsHalf() ? 2 : 4;
  const uintptr_t offsets =
      reinterpret_cast<uintptr_t>(state.data) | (state.sequence_stride | state.head_stride) * size;
  return state && state.column_stride == 1 && state.row_stride == columns && columns % 4 == 0 &&
         offsets % (4 * size) == 0;
}

// Calls `body(element, saves)` with a value of the state's type and a bool constant. A step with
// `save_indices` gets its tables first.
template <typename Problem, typename Body>
void DispatchStep(Context& context, Problem& p, const Spans& spans, DType state, const Body& body) {
  if (p.serving.saves) p.rows = RowsOf(context, p.serving, spans);
  DispatchFloating</*kWithDouble=*/false>(state, [&](auto element) {
    p.serving.saves ? body(element, std::true_type{}) : body(element, std::false_type{});
  });
}

// A block loads from its index before that is checked: with `saves` by the kernel before it, which
// is still running, and else by the block itself. The launch must be a LaunchDependent.
template <typename Problem>
class StepRows {
 public:
  __device__ StepRows(const Problem& p, int sequence, bool saves)
      : p_(p), sequence_(sequence), saves_(saves) {
    if (!saves) JoinDependentLaunches();
    source_ = p.serving.pool.At(sequence);
  }

  // The unchecked row of the sequence that starts at least this many blocks later.
  __device__ int64_t RowAhead(int blocks, int blocks_per_sequence) const {
    const int ahead = sequence_ + (blocks - 1) / blocks_per_sequence + 1;
    return ahead < p_.batch_size ? p_.serving.pool.At(ahead) : PoolIndices::kSkipped;
  }

  // Has L2 fetch this block's share of a head, for a sequence whose blocks start soon. The grid is
  // [shares, heads, sequences]. It pays for a half state, of which a block has few bytes in flight.
  template <typename S>
  __device__ void PrefetchAhead(const StateView& state) const {
    constexpr int kBlocksAhead = 400, kApart = 64 / sizeof(S);
    if constexpr (sizeof(S) == 2) {
      const int64_t row = RowAhead(kBlocksAhead, gridDim.x * gridDim.y);
      const int at = (blockIdx.x * blockDim.x + threadIdx.x) * kApart;
      if (row >= 0 && at < int(p_.key_dim * p_.value_dim))
        PrefetchToL2(&state.At<S>(row, blockIdx.y, 0, 0) + at);
    }
  }

  // The whole block calls it, before any store.
  __device__ void Check() {
    if (saves_) GridDependencySync();
    source_ = saves_ ? p_.rows.sources[sequence_]
                     : p_.serving.pool.IfUnique(source_, sequence_, p_.batch_size);
  }

  __device__ int Tokens() const { return saves_ ? p_.seq_len : 1; }

  // A negative row is none.
  __device__ int64_t Source() const { return source_; }
  __device__ int64_t Target(int token) const {
    return saves_ ? p_.rows.saves[sequence_ * Tokens() + token] : source_;
  }

  // What y is in a sequence that has no row.
  __device__ float OrBlank(float y) const {
    return source_ >= 0 ? y : source_ == PoolIndices::kBad ? NAN : 0;
  }

 private:
  const Problem& p_;
  const int sequence_;
  const bool saves_;
  int64_t source_;
};

// decay * state + added. A half state is too coarse to need the decay's two parts.
template <typename S>
__device__ __forceinline__ float Decayed(const Decay<float>& decay, float state, float added) {
  return sizeof(S) == 2 ? fmaf(decay.rest, state, added) : decay.MultiplyAdd(state, added);
}

// A decay in the form that Decayed takes.
template <typename S>
__device__ __forceinline__ Decay<float> ForState(const Decay<float>& decay) {
  return sizeof(S) == 2 ? Decay<float>{0, decay.Value()} : decay;
}

}  // namespace seqfuse::gpu
