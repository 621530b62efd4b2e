// What a block of the gradient kernel loads, and where it keeps it.
//
// A block is one warpgroup. It takes one key block of one chunk, and goes through some heads of a
// group, slice by slice. All gradients are sums over the key blocks and the slices.
#pragma once

#include "kernels/fusion/gpu/ssd/params.cuh"
#include "kernels/fusion/gpu/ssd/rotation.cuh"

namespace seqfuse::gpu::ssd {

// One turn of a block's mainloop.
struct HeadSlice {
  int head, slice;
  int parity;  // of the turn

  __device__ HeadSlice Next(int slices) const {
    const bool wraps = slice + 1 == slices;
    return {head + wraps, wraps ? 0 : slice + 1, parity ^ 1};
  }
};

template <typename T>
class GradBlock {
 public:
  // In float32 the later phases use the places of V, dO and W, and q and k are rotated in place.
  // So the next turn's loads must wait for the end of this one.
  static constexpr bool kCompact = sizeof(T) == 4;

  __device__ explicit GradBlock(const GradParams& params)
      : params(params),
        layout(params.layout),
        key_block(blockIdx.x % layout.key_blocks),
        part(blockIdx.x / layout.key_blocks % (params.groups * params.splits)),
        slot(blockIdx.x / layout.key_blocks / (params.groups * params.splits)),
        group(part / params.splits),
        first_head(group * layout.heads_per_group + part % params.splits * params.heads_per_split),
        end_head(min(first_head + params.heads_per_split, (group + 1) * layout.heads_per_group)) {
    const Span span = params.spans.AtSlot(slot, kChunk);
    sequence = span.sequence;
    batch = span.batch;
    begin = span.begin;
    length = span.end - span.begin;
    starts_ = span.Starts();
    if (length > 0) kept_ = Copy::KeptOf(layout.Skipped(ChunkHead(first_head)));
  }

  __device__ static Matrix<T> Values() { return At(0); }
  __device__ static Matrix<T> OutGrads() { return At(1); }
  __device__ static Matrix<T> State() { return At(2); }
  __device__ static Matrix<T> StateGrad() { return At(3); }
  __device__ static QueriesAndKeys<T> Rotated() { return {At(4), At(5)}; }
  __device__ static QueriesAndKeys<T> Raw() { return {At(kCompact ? 4 : 6), At(kCompact ? 5 : 7)}; }
  __device__ static Matrix<T> ScoreGrads() { return At(kCompact ? 0 : 8); }  // dS^T

  // A warp's rows of 32 floats take the place of its own rows of dS^T.
  __device__ static Matrix<float> Crosses() { return {ScoreGrads().memory}; }
  __device__ static Matrix<float> BiasRows() { return {At(kCompact ? 1 : 9).memory}; }

  __device__ static ChunkScalars& Scalars(int parity) {
    return reinterpret_cast<ChunkScalars*>(At(kCompact ? 6 : 11).memory)[parity];
  }

  __device__ static WarpSums& Sums() {
    return *reinterpret_cast<WarpSums*>(kCompact ? At(2).memory : (char*)&Scalars(2));
  }

  __device__ bool Rotates() const { return key_block < layout.angle_blocks; }
  __device__ int64_t ChunkHead(int head) const { return int64_t{slot} * layout.heads + head; }
  __device__ int FirstToken() const { return begin >> layout.rank_bits; }

  __device__ __forceinline__ void LoadKeys() const {
    const QueriesAndKeys<T> to = layout.biases ? Raw() : Rotated();
    LoadRows(to.q, params.q, group, key_block * kKeyBlock, layout.key_dim);
    LoadRows(to.k, params.k, group, key_block * kKeyBlock, layout.key_dim);
  }

  // Starts the loads of a turn.
  __device__ __forceinline__ void Load(const HeadSlice& at) const {
    LoadRows(Values(), params.v, at.head, at.slice * kSlice, layout.value_dim);
    LoadRows(OutGrads(), params.out_grad, at.head, at.slice * kSlice, layout.value_dim);
    LoadCheckpoint(State(), StateOf(at));
    LoadCheckpoint(StateGrad(), StateGradOf(at));
    LoadStruct(Scalars(at.parity), layout.scalars[ChunkHead(at.head)]);
    if (Rotates()) PrefetchAngles(at.head);
  }

  // The units of the checkpoints of W and G'.
  __device__ __forceinline__ float2 Units(const HeadSlice& at) const {
    if (!std::is_same_v<T, Float16>) return {1, 1};
    const auto unit = [&](const char* checkpoint) {
      return *reinterpret_cast<const float*>(checkpoint + params.checkpoint_bytes - kTailBytes);
    };
    return {unit(StateOf(at)), unit(StateGradOf(at))};
  }

  // A token's first angle in the key block.
  __device__ const float* AnglesOf(int head, int token) const {
    return params.angles.At<float>({batch, FirstToken() + token, head}) +
           key_block * kBlockPairs * params.angles.channel_stride;
  }

  const GradParams& params;
  const Layout& layout;
  const int key_block, part, slot, group, first_head, end_head;
  int sequence, batch, begin, length;  // the last two count rows

 private:
  using Copy = TokenCopy<kChunk, kWarpgroupSize, 8>;

  __device__ static Matrix<T> At(int index) { return Matrix<T>{DynamicShared()}.From(64 * index); }

  __device__ const char* CheckpointAt(const char* checkpoints, int row, const HeadSlice& at) const {
    const int64_t index = (int64_t{row} * layout.heads + at.head) * layout.slices + at.slice;
    return checkpoints + index * params.checkpoint_bytes;
  }

  __device__ const char* StateGradOf(const HeadSlice& at) const {
    return CheckpointAt(params.state_grads, slot, at);
  }

  // In `saved` it lies at the tokens of the chunk before, as WorkTile has it.
  __device__ const char* StateOf(const HeadSlice& at) const {
    if (!params.saved) return CheckpointAt(params.states, slot, at);
    if (starts_) return CheckpointAt(params.first_states, sequence, at);
    const int64_t row = (int64_t{batch} * layout.heads + at.head) * layout.slices + at.slice;
    return params.saved +
           (row * params.spans.seq_len + begin - kChunk) * (params.checkpoint_bytes / kChunk);
  }

  __device__ __forceinline__ void LoadRows(Matrix<T> to, const TokenView& view, int head, int first,
                                           int end) const {
    const Copy copy(TokenIterator::Of(view, {batch, begin, head}, first, end), 0, length);
#pragma unroll
    for (int panel = 0; panel < 64 / Matrix<T>::kPanelColumns; ++panel)
      copy.Load(Copy::Own(to.Panel(panel)), panel, kept_);
  }

  __device__ __forceinline__ void LoadCheckpoint(Matrix<T> to, const char* checkpoint) const {
    constexpr int kPerLine = sizeof(T) / 2;  // the vectors in a row of 8 x 8
    const uint4* from =
        reinterpret_cast<const uint4*>(checkpoint + key_block * Matrix<T>::Bytes(kKeyBlock));
#pragma unroll
    for (int i = 0; i < 4 * kPerLine; ++i) {
      const unsigned vector = i * kWarpgroupSize + ThreadInGroup() % 128u, line = vector / kPerLine;
      const unsigned row = line / 32 % 4 * 16 + line % 16;
      const unsigned across = (line / 128 * 2 + line / 16 % 2) * kPerLine + vector % kPerLine;
      CpAsync(to.Panel(across / 8).Vector(row, across % 8), from + vector, true);
    }
  }

  // The kernel reads the angles and their tables straight into registers.
  __device__ __forceinline__ void PrefetchAngles(int head) const {
    const int token = threadIdx.x % kChunk;
    if (token >= length >> layout.rank_bits) return;
    if (threadIdx.x < kChunk) {
      PrefetchToL2(AnglesOf(head, token));
    } else {
      PrefetchToL2(Thetas<T>::Table(layout, ChunkHead(head), key_block) + token * kBlockPairs);
    }
  }

  bool starts_;
  uint32_t kept_ = 0;
};

}  // namespace seqfuse::gpu::ssd
