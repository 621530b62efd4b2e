// What the chunked forward pass saves for the backward pass: W, the prepared chunks, and the state
// before every fourth chunk.
//
// A head has the same bytes for each token, so that the size does not depend on the bounds of a
// packed batch. They lie in three planes. A whole chunk's tokens hold its prepared form, and a
// checkpoint lies at the tokens since the last one. Bytes that this leaves over are zeros.
#pragma once

#include "kernels/funcs/core/arithmetic.h"
#include "kernels/funcs/sequence/token_view.h"

namespace seqfuse::gated_delta {

inline constexpr int kChunk = 64;
inline constexpr int kSlice = 64;  // the rows of the state that a warpgroup holds
inline constexpr int kChunksPerCheckpoint = 4, kCheckpointTokens = kChunksPerCheckpoint * kChunk;

// The key_dim that the chunked kernels pad a head to, or 0 if they cannot take it.
inline int ChunkedDim(int64_t key_dim, int64_t value_dim) {
  if ((key_dim | value_dim) % 8 != 0 || key_dim > 256) return 0;
  return key_dim > 128 ? 256 : key_dim > 64 ? 128 : 64;
}

// The size of gpu/gated_delta/workspace.cuh's PreparedChunk, without the operands that may follow
// it.
constexpr int PreparedBytes(int element_bytes, int padded_dim) {
  return (element_bytes == 2 ? 16 : 21) * 1024 + (padded_dim > 128 ? 2048 : 1024);
}

// The tensor is float32, and none of its values is NaN unless a result is.
struct Saved {
  char* data = nullptr;  // null if absent, or if a backward op gets it in another layout
  int64_t seq_len, heads;
  int64_t value_bytes = sizeof(float), prepared_bytes = 0, checkpoint_bytes = 0;  // for each token

  static Saved For(DType dtype, int64_t seq_len, int64_t heads, int64_t key_dim, int64_t value_dim,
                   bool per_channel) {
    const int dim = ChunkedDim(key_dim, value_dim), size = SizeOf(dtype);
    if (!dim || dtype == DType::kFloat64) return {nullptr, seq_len, heads};
    return {nullptr,
            seq_len,
            heads,
            value_dim * size,
            PreparedBytes(size, dim) / kChunk + per_channel * 3 * dim * size,
            CeilDiv(value_dim, kSlice) * kSlice * dim * size / kCheckpointTokens};
  }

  SEQFUSE_HOST_DEVICE explicit operator bool() const { return data; }

  SEQFUSE_HOST_DEVICE int64_t TokenBytes() const {
    return value_bytes + prepared_bytes + checkpoint_bytes;
  }

  int64_t Bytes(int64_t batch_size) const { return batch_size * heads * seq_len * TokenBytes(); }

  TokenView Values(DType dtype) const {
    const int64_t size = SizeOf(dtype), of_head = seq_len * TokenBytes() / size;
    return {{data, dtype}, heads * of_head, value_bytes / size, of_head, 1};
  }

  // A token's place in the second plane, and in the third.
  SEQFUSE_HOST_DEVICE char* PreparedAt(const Coord& coord) const {
    return HeadAt(coord) + seq_len * value_bytes + coord.step * prepared_bytes;
  }

  SEQFUSE_HOST_DEVICE char* CheckpointAt(const Coord& coord) const {
    return HeadAt(coord) + seq_len * (value_bytes + prepared_bytes) + coord.step * checkpoint_bytes;
  }

  SEQFUSE_HOST_DEVICE char* StateBefore(const Coord& coord) const {
    return CheckpointAt(coord) - kCheckpointTokens * checkpoint_bytes;
  }

 private:
  SEQFUSE_HOST_DEVICE char* HeadAt(const Coord& coord) const {
    return data + (coord.batch * heads + coord.head) * seq_len * TokenBytes();
  }
};

}  // namespace seqfuse::gated_delta
