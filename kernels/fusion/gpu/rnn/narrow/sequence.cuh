// Where a lane of the narrow kernel finds its two units in global memory.
#pragma once

#include "kernels/funcs/ptx/cp_async.cuh"
#include "kernels/fusion/common/rnn/recurrence.h"
#include "kernels/fusion/gpu/rnn/common/accesses.cuh"
#include "kernels/fusion/gpu/rnn/narrow/fragments.cuh"

namespace seqfuse::gpu::persistent::narrow {

using TwoUnits = Units<2, true>;

// Where a step is on the time axis.
struct Site {
  bool active;
  unsigned position;
};

// The ring in shared memory into which a thread copies its own inputs, kStages - 1 steps ahead.
template <typename T, int kCount, int kThreads>
struct InputRing {
  static constexpr int kStages = 6;
  using Pair = AlignedVector<T, 2>;

  struct Stage {
    Pair pairs[kCount][kThreads];
    unsigned rows[kThreads];

    __device__ void Copy(int index, const T* from, bool wanted) {
      CpAsync<sizeof(Pair)>(&pairs[index][threadIdx.x], from, wanted);
    }

    __device__ void Read(int index, float (&to)[2]) const {
      const Pair pair = pairs[index][threadIdx.x];
      pair.Widen(to);
    }
  } stages[kStages];

  __device__ static int Next(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }
};

template <typename T, typename O>
class Sequence {
 public:
  __device__ explicit Sequence(const rnn::Recurrence<T, O>& r)
      : batch(blockIdx.x * kRows + RowOf()),
        hidden(r.hidden),
        exists((batch < r.batch_size) & (FirstUnit() < hidden)),
        length(exists ? r.lengths[batch] : 0),
        r_(r),
        time_rows_(r.RowOf(0, 1)),
        first_row_(r.RowOf(batch, 0)) {}

  // The block's, which stops at its longest row.
  __device__ int Steps() const { return __reduce_max_sync(~0u, length); }

  __device__ bool Has(int step) const { return unsigned(step) < unsigned(length); }

  // A packed batch looks the position up, so ask a step before its use.
  __device__ Site At(int step) const {
    uint32_t position = r_.reverse ? length - 1 - step : step;
    LoadIf<4>(Has(step) & (r_.starts != nullptr), r_.starts + position, &position);
    return {Has(step), position};
  }

  __device__ unsigned RowAt(const Site& site) const {
    return site.position * time_rows_ + first_row_;
  }

  template <typename Value>
  __device__ static Value* Place(Value* matrix, unsigned row, unsigned pitch) {
    return matrix + FirstUnit() + uint64_t{row} * pitch;
  }

  // Of h, the state or the like, which have `count` rows for each sequence.
  __device__ float* Own(float* states, int count = 1) const {
    return Place(states, batch, count * hidden);
  }

  // Zeroes the first `count` values of each unit, past the sequence's end.
  template <typename Value>
  __device__ void ClearPadding(Value* matrix, unsigned pitch, int count) const {
    if (!exists || !matrix || r_.starts) return;
#pragma unroll 1
    for (int time = length; time < r_.seq_len; ++time) {
      Value* first = Place(matrix, time * time_rows_ + first_row_, pitch);
      for (int i = 0; i < count; ++i)
        units_.Store(true, first + i * hidden, [](int) { return 0.f; });
    }
  }

  const int batch, hidden;
  const bool exists;
  const int length;

 private:
  const rnn::Recurrence<T, O>& r_;
  const unsigned time_rows_, first_row_;
  const TwoUnits units_{2};
};

}  // namespace seqfuse::gpu::persistent::narrow
