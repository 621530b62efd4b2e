// What the step kernels share: which calls they take, and the rows that a block reads and writes.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/decay.h"
#include "kernels/funcs/core/launch.cuh"
#include "kernels/funcs/ptx/ld_st.cuh"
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

// Without `saves` a block checks its index itself, while its loads are in flight.
template <typename Problem>
class StepRows {
 public:
  __device__ StepRows(const Problem& p, int sequence, bool saves)
      : p_(p),
        sequence_(sequence),
        saves_(saves),
        source_(saves ? p.rows.sources[sequence] : p.serving.pool.At(sequence)) {}

  // The whole block calls it, before any store.
  __device__ void Check() {
    if (!saves_) source_ = p_.serving.pool.IfUnique(source_, sequence_, p_.batch_size);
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

// Four elements of a state, in one access.
template <typename S>
__device__ __forceinline__ void StoreFour(S* to, const float* values) {
  const auto rounded = AlignedVector<S, 4>::Round(values);
  if constexpr (sizeof(S) == 4) {
    StoreGlobal(to, BitCast<uint4>(rounded));
  } else {
    __stwb(reinterpret_cast<uint2*>(to), BitCast<uint2>(rounded));
  }
}

}  // namespace seqfuse::gpu
