// The recurrences of common/mamba3/general.h token by token, in float32.
//
// A few lanes hold each row of the state in registers, and the block stages the tokens in shared
// memory. Only `out` sums over the columns, so a very wide state is run in several passes.
#include "kernels/funcs/ptx/ld_st.cuh"
#include "kernels/funcs/tile/row_part.cuh"
#include "kernels/fusion/common/mamba3/general.h"
#include "kernels/fusion/gpu/mamba3/backend.cuh"

namespace seqfuse::gpu::mamba3 {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 16;  // of a lane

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

  // [stage][2][pitch] of probe and right, then [stage][block_rows] of decay and gain times left.
  float* vectors = reinterpret_cast<float*>(DynamicShared());
  float2* scalars = reinterpret_cast<float2*>(vectors + stage * 2 * pitch);
  const int64_t stages = CeilDiv(span.last - span.first, stage);
  for (int64_t done = 0; done < stages; ++done) {
    const int64_t first = span.first + (scan.reverse ? stages - 1 - done : done) * stage;
    const int count = span.last - first < stage ? span.last - first : stage;
    if (!scan.reverse) save(first);
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x; at < count * pitch; at += kThreads) {
      const int t = at / pitch, column = at % pitch;
      const bool inside = first_column + column < scan.columns;
      const int64_t source =
          scan.Index(span, first + t, head) * scan.columns + first_column + column;
      const float probe = inside ? scan.probe[source] : 0, right = inside ? scan.right[source] : 0;
      vectors[2 * t * pitch + column] = probe;
      vectors[(2 * t + 1) * pitch + column] = right;
    }
    for (int at = threadIdx.x; at < count * block_rows; at += kThreads) {
      const int64_t index = scan.Index(span, first + at / block_rows, head),
                    own = first_row + at % block_rows;
      scalars[at] = {scan.decay[index],
                     own < scan.rows ? scan.gain[index] * scan.left[index * scan.rows + own] : 0};
    }
    __syncthreads();

    for (int i = 0; i < count; ++i) {
      const int t = scan.reverse ? count - 1 - i : i;
      const float sum = state.Dot(vectors + 2 * t * pitch);
      const float2 by = scalars[t * block_rows + local_row];
      state.With(vectors + (2 * t + 1) * pitch,
                 [&](float& value, float x) { value = by.x * value + by.y * x; });
      if (row >= scan.rows || state.lane != 0) continue;
      float& out = scan.out[scan.Index(span, first + t, head) * scan.rows + row];
      out = first_column ? out + sum : sum;
    }
    if (scan.reverse) save(first);
  }
  if (const int64_t own = scan.pool[span.sequence]; scan.to && own >= 0) {
    for_columns(
        [&](float value, int64_t column) { scan.to.At<float>(own, head, row, column) = value; });
  }
}

struct ScanningBackend : Backend {
  void Scan(const LinearScan<float>& scan) {
    const int lanes = NextPowerOfTwo(std::min<int64_t>(CeilDiv(scan.columns, kColumns), kWarpSize));
    const int pitch = kColumns * lanes, block_rows = kThreads / lanes;
    const int stage = std::min(2048 / pitch, 16);  // it divides a chunk
    const int64_t blocks = scan.spans.count * scan.heads * CeilDiv(scan.rows, block_rows);
    const LaunchShape shape{GridOf(blocks), dim3(kThreads),
                            stage * 2 * (pitch + block_rows) * sizeof(float)};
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

}  // namespace seqfuse::gpu::mamba3
