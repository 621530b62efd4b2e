// The recurrences of common/ssd/general.h token by token, in float32.
//
// A few lanes hold each row of the state in registers, and the block stages the tokens in shared
// memory. Only `out` sums over the columns, so a very wide state is run in several passes.
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/tile/row_part.cuh"
#include "kernels/fusion/common/ssd/general.h"
#include "kernels/fusion/gpu/ssd/backend.cuh"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 16;     // of a lane
constexpr int kMostTokens = 16;  // in shared memory
static_assert(kChunk % kMostTokens == 0, "a checkpoint falls between two stages");

// The grid is [sequences * heads * blocks of rows]. `stage` tokens are in shared memory at once.
__global__ void __launch_bounds__(kThreads) ScanRows(const __grid_constant__ LinearScan<float> scan,
                                                     int lanes, int stage, int64_t first_column) {
  const int block_rows = kThreads / lanes, pitch = kColumns * lanes,
            local_row = threadIdx.x / lanes;
  const int64_t row_blocks = CeilDiv(scan.rows, block_rows), task = blockIdx.x / row_blocks;
  const int64_t head = task % scan.heads, first_row = blockIdx.x % row_blocks * block_rows;
  const int64_t row = first_row + local_row;
  const Span span = scan.spans.Whole(task / scan.heads);
  RowPart<kColumns> state{{}, int(threadIdx.x % lanes), lanes};
  const auto for_columns = [&](const auto& action) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int64_t column = first_column + state.Column(i);
      if (row < scan.rows && column < scan.columns) action(state.values[i], column);
    }
  };
  const auto save = [&](int64_t step) {
    if (float* to = scan.CheckpointAt(span, step, head)) {
      for_columns([&](float value, int64_t column) { to[row * scan.columns + column] = value; });
    }
  };
  for_columns([&](float& value, int64_t column) {
    value = scan.spans.NanIfInvalid() + scan.from.Load<float>(span.sequence, head, row, column);
  });

  // For each token and rank, [2][pitch] of probe and right, and [block_rows] of gain times left.
  const int ranks = scan.ranks;
  float* vectors = reinterpret_cast<float*>(DynamicShared());
  float* weights = vectors + stage * ranks * 2 * pitch;
  __shared__ Decay<float> decays[kMostTokens];
  const int64_t stages = CeilDiv(span.last - span.first, stage);
  for (int64_t done = 0; done < stages; ++done) {
    const int64_t first = span.first + (scan.reverse ? stages - 1 - done : done) * stage;
    const int count = span.last - first < stage ? span.last - first : stage;
    const int64_t token = scan.Token(span, first);
    if (!scan.reverse) save(first);
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x; at < count * ranks * pitch; at += kThreads) {
      const int slot = at / pitch, column = at % pitch;
      const bool inside = first_column + column < scan.columns;
      const int64_t source = scan.Index(token, slot, head) * scan.columns + first_column + column;
      const float probe = inside ? scan.probe[source] : 0, right = inside ? scan.right[source] : 0;
      vectors[2 * slot * pitch + column] = probe;
      vectors[(2 * slot + 1) * pitch + column] = right;
    }
    for (int at = threadIdx.x; at < count * ranks * block_rows; at += kThreads) {
      const int slot = at / block_rows;
      const int64_t own = first_row + at % block_rows;
      const float gain = scan.gain[(token + slot / ranks) * scan.heads + head];
      weights[at] =
          own < scan.rows ? gain * scan.left[scan.Index(token, slot, head) * scan.rows + own] : 0;
    }
    if (threadIdx.x < count)
      decays[threadIdx.x] = scan.decay[(token + threadIdx.x) * scan.heads + head];
    __syncthreads();

    for (int i = 0; i < count; ++i) {
      const int t = scan.reverse ? count - 1 - i : i, begin = t * ranks, end = begin + ranks;
      for (int slot = begin; slot < end; ++slot) {
        const float sum = state.Dot(vectors + 2 * slot * pitch);
        if (row >= scan.rows || state.lane != 0) continue;
        float& out = scan.out[scan.Index(token, slot, head) * scan.rows + row];
        out = first_column ? out + sum : sum;
      }
      if (const int64_t snapshot = scan.state_rows.After(span, first + t); snapshot >= 0) {
        for_columns([&](float value, int64_t column) {
          scan.StoreSnapshot(snapshot, token + t, head, row, column, value);
        });
      }
      const Decay<float> decay = decays[t];
      const float weight = weights[begin * block_rows + local_row];
      state.With(vectors + (2 * begin + 1) * pitch,
                 [&](float& value, float x) { value = decay.MultiplyAdd(value, weight * x); });
      for (int slot = begin + 1; slot < end; ++slot)
        state.Add(weights[slot * block_rows + local_row], vectors + (2 * slot + 1) * pitch);
    }
    if (scan.reverse) save(first);
  }
  for_columns(
      [&](float value, int64_t column) { scan.to.Store(span.sequence, head, row, column, value); });
}

struct ScanningBackend : Backend {
  void Scan(const LinearScan<float>& scan) {
    // One token's ranks stay within the 48 KB that any kernel may have, and a stage within 24.
    const int most_lanes = scan.ranks > 8 ? 16 : kWarpSize;
    const int lanes =
        NextPowerOfTwo(std::min<int64_t>(CeilDiv(scan.columns, kColumns), most_lanes));
    const int pitch = kColumns * lanes, block_rows = kThreads / lanes;
    const size_t token_bytes = scan.ranks * (2 * pitch + block_rows) * sizeof(float);
    int stage = kMostTokens;
    while (stage > 1 && stage * token_bytes > 24 << 10) stage /= 2;
    const int64_t blocks = scan.spans.count * scan.heads * CeilDiv(scan.rows, block_rows);
    const LaunchShape shape{GridOf(blocks), dim3(kThreads), stage * token_bytes};
    for (int64_t column = 0; blocks > 0 && column < scan.columns; column += pitch) {
      Launch(context, ScanRows, shape, scan, lanes, stage, column);
    }
  }
};

}  // namespace

void RunRecurrent(Context& context, const Problem& problem, const Spans& spans) {
  ScanningBackend backend{{context}};
  RunGeneral<float>(backend, problem, spans);
}

}  // namespace seqfuse::gpu::ssd
