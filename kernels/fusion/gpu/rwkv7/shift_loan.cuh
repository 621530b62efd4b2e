// Lets the backward pass of a token shift with one mix do without a workspace.
//
// The first kernel leaves out some spans in the middle of the last sequence, and stores its blocks'
// sums for mu's gradient in those rows of x's gradient. Repay adds the sums up, and computes the
// rows. A sum lies in the vector of channels that it belongs to, so a thread there overwrites only
// what it has read itself.
#pragma once

#include "kernels/funcs/core/aligned_vector.h"
#include "kernels/funcs/core/reduce.cuh"
#include "kernels/fusion/common/rwkv7/token_shift.h"

namespace seqfuse::gpu {

struct Loan {
  int64_t first_slot = 0, end_slot = 0;  // of the spans that are left out
  int64_t first_step = 0;                // of the rows
  int pieces = 0, bands = 0;             // the first pieces of the rows each hold a band's sums

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return pieces > 0; }
};

template <typename T>
inline constexpr int kRowsInPiece = sizeof(float) / sizeof(T);

// A block of Repay takes a 32-byte sector of every row, and a thread one vector of one piece.
inline constexpr int kRepayVectors = 2, kMostRepayThreads = 512;

// There is none for a packed batch, for short sequences, or for the many bands of a narrow x.
template <typename T>
Loan LoanFor(const Spans& spans, int64_t span, int bands) {
  const int64_t count = CeilDiv(bands * kRowsInPiece<T>, span),
                before = CeilDiv(spans.seq_len, span) - 1 - count;
  const int pieces = count * span / kRowsInPiece<T>;
  if (spans.bounds || before < 1 || pieces * kRepayVectors > kMostRepayThreads) return {};
  const int64_t end_slot = spans.Slots(span) - 1;
  // A span writes the gradients from the token before it on.
  return {end_slot - count, end_slot, before * span - 1, pieces, bands};
}

// Where a band's sum for a channel lies.
template <typename T>
__device__ float* BorrowedSum(const rwkv7::ShiftProblem& p, const Loan& loan, int64_t band,
                              int64_t channel) {
  constexpr int kWidth = kWidestAccess / sizeof(T), kSums = kWidestAccess / sizeof(float);
  const int own = channel % kWidth;
  const int64_t step = loan.first_step + band * kRowsInPiece<T> + own / kSums;
  T* vector = p.x_grad.At<T>({p.batch_size - 1, step, 0}) + channel - own;
  return reinterpret_cast<float*>(vector) + own % kSums;
}

template <typename T>
__global__ void __launch_bounds__(kMostRepayThreads)
    Repay(const __grid_constant__ rwkv7::ShiftProblem p, const __grid_constant__ Loan loan) {
  constexpr int kWidth = kWidestAccess / sizeof(T), kAcross = kRepayVectors * kWidth;
  constexpr int kRows = kRowsInPiece<T>;
  using Vector = AlignedVector<T, kWidth>;
  __shared__ float shared[kMostRepayThreads / kWarpSize][kAcross];
  const int64_t first_channel = int64_t{blockIdx.x} * kAcross,
                channel = first_channel + threadIdx.x % kRepayVectors * kWidth;
  float mu_grads[kWidth] = {};
  if (const int piece = threadIdx.x / kRepayVectors; piece < loan.pieces && channel < p.channels) {
    const auto at = [&](const TokenView& view, int row) {
      return view.At<T>({p.batch_size - 1, loan.first_step + piece * kRows + row, 0}) + channel;
    };
    Vector xs[kRows + 1], grads[kRows + 1] = {}, sums[kRows] = {};
    float mu[kWidth];
#pragma unroll
    for (int row = 0; row <= kRows; ++row) {
      xs[row] = Vector::LoadInput(at(p.x, row));
      if (p.mixed[0]) grads[row] = Vector::LoadInput(at(p.mixed[0], row));
    }
    p.mus[0].LoadSome<kWidth>({}, channel, mu);
    GridDependencySync();
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (piece < loan.bands) sums[row] = Vector::Load(at(p.x_grad, row));
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float x[kWidth], next_x[kWidth], grad[kWidth], next_grad[kWidth];
      xs[row].Widen(x);
      xs[row + 1].Widen(next_x);
      grads[row].Widen(grad);
      grads[row + 1].Widen(next_grad);
      for (int c = 0; c < kWidth; ++c) {
        mu_grads[c] += next_grad[c] * (x[c] - next_x[c]);
        grad[c] = grad[c] - grad[c] * mu[c] + next_grad[c] * mu[c];
      }
      for (int i = 0; i < Vector::kWords; ++i)
        mu_grads[row * Vector::kWords + i] += BitCast<float>(sums[row].words[i]);
      Vector::Round(grad).Store(at(p.x_grad, row));
    }
  }
#pragma unroll
  for (int c = 0; c < kWidth; ++c) {
    const int lane = threadIdx.x % kWarpSize;
    for (int distance = kRepayVectors; distance < kWarpSize; distance *= 2)
      mu_grads[c] += __shfl_xor_sync(0xffffffff, mu_grads[c], distance);
    if (lane < kRepayVectors) shared[threadIdx.x / kWarpSize][lane * kWidth + c] = mu_grads[c];
  }
  __syncthreads();
  if (threadIdx.x >= kAcross || first_channel + threadIdx.x >= p.channels) return;
  float sum = 0;
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) sum += shared[warp][threadIdx.x];
  p.mu_grads[0].Store(first_channel + threadIdx.x, sum);
}

template <typename T>
void LaunchRepay(const Context& context, const rwkv7::ShiftProblem& p, const Loan& loan) {
  const int64_t blocks = CeilDiv(p.channels * sizeof(T), kRepayVectors * kWidestAccess);
  const int warps = CeilDiv(loan.pieces * kRepayVectors, kWarpSize);
  LaunchDependent(context, Repay<T>, {GridOf(blocks), dim3(warps * kWarpSize)}, p, loan);
}

}  // namespace seqfuse::gpu
