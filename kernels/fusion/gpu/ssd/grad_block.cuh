// What a block of the gradient kernel loads, and where it keeps it.
//
// A block is one warpgroup. It takes one key block of one chunk, and goes through some heads of a
// group, slice by slice. All gradients are sums over the key blocks and the slices.
#pragma once

#include "kernels/fusion/gpu/scan/row_loader.cuh"
#include "kernels/fusion/gpu/ssd/params.cuh"
#include "kernels/fusion/gpu/ssd/rotation.cuh"

namespace seqfuse::gpu::ssd {

// One iteration of a block's mainloop.
struct HeadSlice {
  int head, slice;
  int parity;  // of the iteration

  __device__ HeadSlice Next(int slices) const {
    const bool wraps = slice + 1 == slices;
    return {head + wraps, wraps ? 0 : slice + 1, parity ^ 1};
  }
};

template <typename T>
class GradBlock {
 public:
  // In float32 the later phases use the places of V, dO and W, and q and k are rotated in place.
  // So the next iteration's loads must wait for the end of this one.
  static constexpr bool kCompact = sizeof(T) == 4;

  // The grid is [slots, groups, splits, key blocks], so that the readers of one v run together. But
  // if only some key blocks rotate, these take longer and come first.
  __device__ explicit GradBlock(const GradParams& params) : params(params), layout(params.layout) {
    const unsigned others = gridDim.x / layout.key_blocks, parts = params.groups * params.splits;
    const bool is_uneven = layout.angle_blocks % layout.key_blocks != 0;
    const unsigned other = is_uneven ? blockIdx.x % others : blockIdx.x / layout.key_blocks;
    key_block = is_uneven ? blockIdx.x / others : blockIdx.x % layout.key_blocks;
    part = other % parts;
    slot_ = params.first_slot + other / parts;
    group_ = part / params.splits;
    first_head = group_ * layout.heads_per_group + part % params.splits * params.heads_per_split;
    end_head = min(first_head + params.heads_per_split, (group_ + 1) * layout.heads_per_group);
    const Span span = params.spans.AtSlot(slot_, kChunk);
    sequence = span.sequence;
    batch = span.batch;
    begin = span.begin;
    length = span.end - span.begin;
    starts_ = span.Starts();
  }

  // Returns false if the block has nothing to do. The whole block calls it.
  __device__ __forceinline__ bool Start() const {
    if (length <= 0) return false;
    if (threadIdx.x == 0) FindInputs();
    if (threadIdx.x == kWarpSize) FindOutputs();
    if (threadIdx.x == 2 * kWarpSize) FindCheckpoints();
    __syncthreads();
    return true;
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

  __device__ static GradAddresses& Addresses() {
    return reinterpret_cast<GradAddresses&>(Scalars(2));
  }

  __device__ static WarpSums& Sums() {
    return *reinterpret_cast<WarpSums*>(kCompact ? At(2).memory : (char*)(&Addresses() + 1));
  }

  __device__ bool Rotates() const { return key_block < layout.angle_blocks; }

  // The rows that all heads skip, if there is a mask.
  __device__ uint64_t Skipped() const { return layout.Skipped(ChunkHead(first_head)); }

  __device__ __forceinline__ void LoadKeys(uint64_t skipped) const {
    const QueriesAndKeys<T> to = layout.biases ? Raw() : Rotated();
    const auto load = [&](Matrix<T> matrix, const TokenView& view) {
      RowLoader(0, length, skipped)
          .Load<kKeyBlock>(matrix, TokenIterator::Of(view, {batch, begin, group_},
                                                     key_block * kKeyBlock, layout.key_dim));
    };
    load(to.q, params.q);
    load(to.k, params.k);
  }

  // Starts the loads of an iteration.
  __device__ __forceinline__ void Load(const HeadSlice& at, uint64_t skipped) const {
    const GradAddresses& addresses = Addresses();
    const auto load = [&](Matrix<T> matrix, const Strided& from, const TokenView& view) {
      const int first = at.slice * kSlice;
      const TokenIterator tokens{from.At<char>(at.head) + first * sizeof(T),
                                 uint32_t(view.step_stride * sizeof(T)),
                                 view ? (layout.value_dim - first) / int(16 / sizeof(T)) : 0};
      RowLoader(0, length, skipped).Load<kSlice>(matrix, tokens);
    };
    load(Values(), addresses.v, params.v);
    load(OutGrads(), addresses.out_grad, params.out_grad);
    LoadCheckpoint(State(), CheckpointOf(addresses.states, at));
    LoadCheckpoint(StateGrad(), CheckpointOf(addresses.state_grads, at));
    LoadStruct(Scalars(at.parity), *addresses.scalars.At<ChunkScalars>(at.head));
  }

  // The kernel reads the angles and their tables straight into registers.
  __device__ __forceinline__ void PrefetchAngles(int head) const {
    const int token = threadIdx.x % kChunk;
    if (token >= length >> layout.rank_bits) return;
    const GradAddresses& addresses = Addresses();
    if (threadIdx.x < kChunk) {
      PrefetchToL2(addresses.angles.At<float>(head) + token * params.angles.step_stride);
    } else {
      PrefetchToL2(addresses.thetas.At<Turns<T>>(head) + token * kBlockPairs);
      PrefetchToL2(addresses.first_thetas.At<uint32_t>(head));
    }
  }

  __device__ __forceinline__ Thetas<T> LoadThetas(int head) const {
    const GradAddresses& addresses = Addresses();
    return Thetas<T>::Load(addresses.first_thetas.At<uint32_t>(head),
                           addresses.thetas.At<Turns<T>>(head), layout.rank_bits);
  }

  // The units of the checkpoints of W and G'.
  __device__ __forceinline__ float2 Units(const HeadSlice& at) const {
    if (!std::is_same_v<T, Float16>) return {1, 1};
    const auto unit = [&](const Strided& checkpoints) {
      return *reinterpret_cast<const float*>(CheckpointOf(checkpoints, at) +
                                             params.checkpoint_bytes - kTailBytes);
    };
    return {unit(Addresses().states), unit(Addresses().state_grads)};
  }

  const GradParams& params;
  const Layout& layout;
  int key_block, part, first_head, end_head;  // a part is a split of a group
  int sequence, batch, begin, length;         // the last two count rows

 private:
  __device__ static Matrix<T> At(int index) { return Matrix<T>{DynamicShared()}.From(64 * index); }

  __device__ int64_t ChunkHead(int head) const { return int64_t{slot_} * layout.heads + head; }

  __device__ const char* CheckpointOf(const Strided& checkpoints, const HeadSlice& at) const {
    return checkpoints.At<char>(at.head * layout.slices + at.slice);
  }

  // The addresses are those of the block's first row and key block, and of a head's first slice.
  __device__ __forceinline__ void FindInputs() const {
    const GradParams& p = params;
    const int token = begin >> layout.rank_bits, pair = key_block * kBlockPairs;
    GradAddresses& to = Addresses();
    to.v = Strided::Of([&](int head) { return p.v.At<T>({batch, begin, head}); });
    to.out_grad = Strided::Of([&](int head) { return p.out_grad.At<T>({batch, begin, head}); });
    to.scalars = Strided::Of([&](int head) { return layout.scalars + ChunkHead(head); });
    to.thetas = Strided::Of(
        [&](int head) { return layout.ThetasOf<Turns<T>>(ChunkHead(head), key_block); });
    to.first_thetas =
        Strided::Of([&](int head) { return layout.FirstThetasOf(ChunkHead(head), key_block); });
    to.biases = Strided::Of([&](int head) { return layout.BiasesOf(head, key_block); });
    to.angles = Strided::Of([&](int head) {
      return p.angles.At<float>({batch, token, head}) + pair * p.angles.channel_stride;
    });
  }

  __device__ __forceinline__ void FindOutputs() const {
    const GradParams& p = params;
    const int token = begin >> layout.rank_bits, pair = key_block * kBlockPairs;
    const int64_t slices = layout.heads * layout.slices;
    GradAddresses& to = Addresses();
    to.angle_grads = Strided::Of([&](int head) {
      return p.angle_grads.At<float>({batch, token, p.shares_angles ? part : head}) + pair;
    });
    to.terms = Strided::Of([&](int head) {
      return p.terms + key_block * kTerms * p.term_stride +
             (int64_t{batch} * layout.heads + head) * (p.spans.seq_len >> layout.rank_bits) + token;
    });
    for (int i = 0; i < 2; ++i) {
      to.bias_parts[i] = Strided::Of([&](int head) {
        return p.bias_parts[i] + (slot_ * slices + head) * layout.ranks * layout.key_dim;
      });
    }
    to.d_parts = Strided::Of([&](int head) {
      return p.d_parts +
             (p.has_wide_d ? ChunkHead(head) * layout.value_dim : 4 * slot_ * slices + head);
    });
  }

  __device__ __forceinline__ void FindCheckpoints() const {
    const GradParams& p = params;
    const int64_t slices = layout.heads * layout.slices;
    GradAddresses& to = Addresses();
    const auto checkpoints = [&](const char* data, int row) {
      return Strided::Of(
          [&](int slice) { return data + (row * slices + slice) * p.checkpoint_bytes; });
    };
    // In `saved` a checkpoint lies at the tokens of the chunk before, as WorkTile has it.
    const Strided saved = Strided::Of([&](int slice) {
      return p.saved + ((batch * slices + slice) * p.spans.seq_len + begin - kChunk) *
                           (p.checkpoint_bytes / kChunk);
    });
    to.states = !p.saved  ? checkpoints(p.states, slot_)
                : starts_ ? checkpoints(p.first_states, sequence)
                          : saved;
    to.state_grads = checkpoints(p.state_grads, slot_);
  }

  __device__ __forceinline__ void LoadCheckpoint(Matrix<T> to, const char* checkpoint) const {
    constexpr int kPerLine = sizeof(T) / 2;  // the vectors in a row of 8 x 8
    const uint4* from =
        reinterpret_cast<const uint4*>(checkpoint + key_block * Matrix<T>::Bytes(kKeyBlock)) +
        ThreadInGroup();
#pragma unroll
    for (int i = 0; i < 4 * kPerLine; ++i) {
      const unsigned vector = i * kWarpgroupSize + threadIdx.x % kWarpgroupSize,
                     line = vector / kPerLine;
      const unsigned row = line / 32 % 4 * 16 + line % 16;
      const unsigned across = (line / 128 * 2 + line / 16 % 2) * kPerLine + vector % kPerLine;
      CpAsync(to.Panel(across / 8).Vector(row, across % 8), from + i * kWarpgroupSize, true);
    }
  }

  int slot_, group_;
  bool starts_;
};

}  // namespace seqfuse::gpu::ssd
