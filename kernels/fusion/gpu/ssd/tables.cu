// Finds each chunk's scalars and angles ahead of the chunked kernels, where this serial work would
// hold up the products.
#include "kernels/fusion/common/ssd/token_stages.h"
#include "kernels/fusion/gpu/ssd/backend.cuh"
#include "kernels/fusion/gpu/ssd/workspace.cuh"

namespace seqfuse::gpu::ssd {
namespace {

constexpr int kChunkWarps = 8, kChainWarps = 16;

__device__ bool IsFinite(float x) { return fabsf(x) < INFINITY; }

template <typename Real>
__device__ uint32_t ToFixedPoint(Real turns) {
  return llrint(turns * Real(0x1p32));  // the whole turns drop out
}

__device__ float InRadians(uint32_t turns) { return turns * (2 * M_PI * 0x1p-32); }

// A token's step of theta, in turns. In float32 the errors of the tanh would add up to too much.
template <typename Word>
__device__ auto StepOf(float angle, float dt) {
  if constexpr (sizeof(Word) == 4) {
    return AngleTanh(angle) * (0.5 * dt);
  } else {
    return fmaf(Reciprocal(1 + Exp2(float(2 * M_LOG2E) * angle)), -2, 1) * (0.5f * dt);
  }
}

// Sums the steps of theta, with an angle in each lane. It returns the first row whose theta is not
// finite, which fixed point cannot show, or else kChunk.
template <typename Word>
__device__ int AddSteps(const Work<float>& w, const Layout& layout, const SpanTask& at,
                        int64_t chunk_head, uint64_t skipped, const float* dt) {
  constexpr int kBatch = 8;  // loads in flight
  static_assert((kChunk >> kMostRankBits) % kBatch == 0);
  const int tokens = layout.ChunkTokens(), place = PlaceOfPair(LaneIndex());
  int first_bad = kChunk;
  for (int block = 0; block < layout.angle_blocks; ++block) {
    const int pair = block * kBlockPairs + LaneIndex();
    const bool exists = pair < w.angles;
    const float* from = w.in.angles.At<float>(at.At(at.begin)) + pair * w.in.angles.channel_stride;
    Word* to = layout.ThetasOf<Word>(chunk_head, block) + place;
    if (exists && at.Starts() &&
        !IsFinite(w.initial.theta.Load<float>(at.sequence, at.head, 0, pair)))
      first_bad = 0;
    uint32_t sum = 0;
    for (int first = 0; first < tokens; first += kBatch) {
      float angles[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += w.in.angles.step_stride)
        angles[i] = exists && !(skipped >> ((first + i) << layout.rank_bits) & 1) ? *from : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += kBlockPairs) {
        const int row = (first + i) << layout.rank_bits;
        const auto step = StepOf<Word>(angles[i], dt[row]);
        sum += ToFixedPoint(IsFinite(step) ? step : 0);
        if (!IsFinite(step)) first_bad = min(first_bad, row);
        *to = sizeof(Word) == 4 ? sum : (sum + 0x8000) >> 16;
      }
    }
    layout.FirstThetasOf(chunk_head, block)[place] = sum;
  }
  return __reduce_min_sync(~0u, first_bad);
}

// A warp takes one head of a chunk, with two rows in each lane. It leaves the sum of the chunk's
// steps in `first_thetas`.
template <typename Word>
__global__ void __launch_bounds__(kChunkWarps* kWarpSize)
    FindChunkScalars(const __grid_constant__ Work<float> w, const __grid_constant__ Layout layout,
                     int64_t count) {
  static_assert(kChunk == 2 * kWarpSize);
  constexpr float kLeast = -160;  // it decays to 0, and keeps the sums finite
  __shared__ float steps[kChunkWarps][kChunk];
  const int64_t index = int64_t{blockIdx.x} * kChunkWarps + WarpIndex();
  if (index >= count) return;
  const int64_t slot = index / w.heads;
  const SpanTask at{w.spans.AtSlot(slot, layout.ChunkTokens()), slot, index - slot * w.heads, 0};
  if (at.begin >= at.end) return;
  ChunkScalars& chunk = layout.scalars[index];

  // Phase 1: the tokens' own scalars.
  float bits[2];
  uint64_t skipped = 0, last = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = kWarpSize * i + LaneIndex();
    const int64_t step = at.begin + (row >> layout.rank_bits);
    const bool kept = step < at.end && w.mask.Keeps(at.batch, step);
    const Coord coord = at.At(min(step, at.end - 1));
    const Trapezoid<float> own = w.TrapezoidAt<float>(coord);
    const float adt = w.AdtAt<float>(coord);
    const int64_t next = kept ? w.NextKept(at, step + 1) : at.last;
    const float for_earlier = w.WeightForEarlier(at, next);
    bits[i] = kept && layout.RankOf(row) == 0 ? float(M_LOG2E) * adt : 0;
    if (bits[i] < kLeast) bits[i] = kLeast;
    chunk.gamma[row] = kept ? own.Gamma() : 0;
    chunk.factor[row] = kept ? own.Gamma() + for_earlier : 0;
    chunk.dt[row] = steps[WarpIndex()][row] = kept ? own.dt : 0;
    skipped |= uint64_t{__ballot_sync(~0u, !kept)} << kWarpSize * i;
    last |= uint64_t{__ballot_sync(~0u, kept && next == at.last)} << kWarpSize * i;
  }
  __syncwarp();

  // Phase 2: the running sums. A bad angle turns the later tokens to NaN through their decays.
  const int first_bad = AddSteps<Word>(w, layout, at, index, skipped, steps[WarpIndex()]);
  double total = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = kWarpSize * i + LaneIndex();
    const double own = row == first_bad ? NAN : bits[i];
    const double sum = total + SumOfEarlierLanes(own) + own;
    chunk.high[row] = sum;
    chunk.low[row] = sum - float(sum);
    total = __shfl_sync(~0u, sum, kWarpSize - 1);
  }
  if (LaneIndex() != 0) return;
  const double decay = sizeof(Word) == 4 ? exp2(total) : Exp2(total);
  chunk.decay = decay;
  chunk.decay_rest = decay - float(decay);
  chunk.skipped = skipped;
  chunk.last = last;
  chunk.has_bad_angle = first_bad < kChunk;
}

// Turns the chunks' sums into theta at their starts. A block takes a key block of one head of a
// sequence, and each of its warps a share of the chunks.
__global__ void __launch_bounds__(kChainWarps* kWarpSize)
    ChainThetas(const __grid_constant__ Work<float> w, const __grid_constant__ Layout layout) {
  __shared__ uint32_t of_warps[kChainWarps][kBlockPairs];
  const int block = blockIdx.x % layout.angle_blocks, pair = block * kBlockPairs + LaneIndex();
  const int head = blockIdx.x / layout.angle_blocks % layout.heads;
  const Span span = w.spans.Whole(blockIdx.x / layout.angle_blocks / layout.heads);
  const int chunks = CeilDiv(span.last - span.first, layout.ChunkTokens());
  const int warps = blockDim.x / kWarpSize, share = (chunks + warps - 1) / warps;
  const int begin = WarpIndex() * share, end = min(begin + share, chunks);
  const int64_t first = w.spans.FirstSlot(span.sequence, layout.ChunkTokens()) * w.heads + head;
  const auto held = [&](int chunk) -> uint32_t& {
    return layout.FirstThetasOf(first + chunk * w.heads, block)[PlaceOfPair(LaneIndex())];
  };

  uint32_t sum = 0;
  bool is_bad = false;
#pragma unroll 4
  for (int chunk = begin; chunk < end; ++chunk) {
    sum += held(chunk);
    is_bad |= layout.scalars[first + chunk * w.heads].has_bad_angle;
  }
  of_warps[WarpIndex()][LaneIndex()] = sum;
  is_bad = __syncthreads_or(is_bad);

  const float initial =
      pair < w.angles ? w.initial.theta.Load<float>(span.sequence, head, 0, pair) : 0;
  uint32_t theta = IsFinite(initial) ? ToFixedPoint(initial * (0.5 * M_1_PI)) : 0;
  for (int warp = 0; warp < WarpIndex(); ++warp) theta += of_warps[warp][LaneIndex()];
  for (int chunk = begin; chunk < end; ++chunk) {
    const uint32_t steps = held(chunk);
    held(chunk) = theta;
    theta += steps;
    if (!w.rows.snapshot_every || pair >= w.angles) continue;
    const int64_t after = min(span.first + int64_t{chunk + 1} * layout.ChunkTokens(), span.last);
    w.snapshots.theta.Store<float>(w.rows.After(span, after - 1), head, 0, pair, InRadians(theta));
  }
  if (w.backward || !w.final_theta || WarpIndex() != warps - 1 || pair >= w.angles) return;
  const float final = chunks == 0 ? initial : is_bad ? NAN : InRadians(theta);
  w.final_theta.At<float>(span.sequence, head, 0, pair) = final + w.spans.NanIfInvalid();
}

// A task is one element of `biases`, counted with its channels in order.
struct ArrangeBiases {
  Layout layout;
  RankedView q_bias, k_bias;

  __device__ void operator()(int64_t index) const {
    const int column = index % kKeyBlock, rank = layout.RankOf(index / (2 * kKeyBlock));
    const int64_t block = index / (2 * kKeyBlock) >> layout.rank_bits;
    const int channel = block % layout.key_blocks * kKeyBlock + column;
    const TokenView bias = (index / kKeyBlock % 2 ? k_bias : q_bias).Rank(rank);
    layout.biases[index - column + 2 * PlaceOfPair(column / 2) + column % 2] =
        rank < layout.ranks && channel < layout.key_dim
            ? bias.Load<float>({0, 0, block / layout.key_blocks}, layout.UserChannel(channel))
            : 0;
  }
};

}  // namespace

void FillTables(Context& context, const Work<float>& w, Layout& layout) {
  const int64_t count = w.spans.Slots(layout.ChunkTokens()) * w.heads;
  layout.scalars = context.Workspace<ChunkScalars>(count);
  if (const int64_t pairs = count * layout.angle_blocks * kBlockPairs) {
    layout.first_thetas = context.Workspace<uint32_t>(pairs);
    layout.thetas = context.Workspace<char>(pairs * layout.ChunkTokens() * SizeOf(layout.dtype));
  }
  if (w.form != Form::kMamba2) {
    const int64_t biases = (w.heads * layout.key_blocks << layout.rank_bits) * 2 * kKeyBlock;
    layout.biases = context.Workspace<float>(biases);
    Backend{context}.ForEach(biases, ArrangeBiases{layout, w.in.q_bias, w.in.k_bias});
  }
  Launch(context,
         layout.dtype == DType::kFloat32 ? FindChunkScalars<Turns<float>>
                                         : FindChunkScalars<Turns<Float16>>,
         {GridOf(CeilDiv(count, kChunkWarps)), dim3(kChunkWarps * kWarpSize)}, w, layout, count);
  if (layout.angle_blocks == 0) return;
  const int warps = std::min<int64_t>(CeilDiv(w.seq_len, 4 * layout.ChunkTokens()), kChainWarps);
  Launch(context, ChainThetas,
         {GridOf(w.spans.count * w.heads * layout.angle_blocks), dim3(warps * kWarpSize)}, w,
         layout);
}

}  // namespace seqfuse::gpu::ssd
