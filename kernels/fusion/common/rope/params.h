// The one problem that all rotary ops reduce to, forward and backward, on both devices.
//
// Each head x of up to three parts (q, k, v) is optionally normalised, then rotated pair by pair:
//
//   n = x * r * weight,  r = 1 / sqrt(mean(x^2) + eps)
//   y_a = n_a cos_a - n_b sin_a,  y_b = n_b cos_b + n_a sin_b
//
// The backward pass applies the transposed rotation to the output gradient, which gives g, and then
//
//   dx = r * (g * weight - x * r^2 * mean(g * weight * x)),  dweight = sum over heads of g * x * r
//
// Every element of every destination is overwritten, and no source is.
#pragma once

#include <cmath>

#include "kernels/funcs/core/any_pointer.h"
#include "kernels/funcs/core/rotation.h"
#include "kernels/funcs/sequence/packed_sequences.h"

namespace seqfuse::rope {

inline constexpr int kParts = 3;
inline constexpr int kNormedParts = 2;  // q and k
inline constexpr int kMaxAxes = 4;
inline constexpr int kInlineFrequencies = 128;

struct Token {
  int64_t batch;
  int64_t step;
};

// A [batch_size, seq_len, heads, head_dim] view.
struct HeadsView {
  void* data = nullptr;
  int64_t batch_stride = 0, step_stride = 0, head_stride = 0, channel_stride = 0;

  template <typename T>
  SEQFUSE_HOST_DEVICE T* Head(const Token& token, int64_t head) const {
    return static_cast<T*>(data) + token.batch * batch_stride + token.step * step_stride +
           head * head_stride;
  }
};

struct Part {
  int64_t heads = 0;
  HeadsView source;       // x, or the output gradient; without data it counts as zeros
  HeadsView destination;  // its channels are dense
  HeadsView input;        // x, in the backward pass of a norm
  FloatPointer weight;    // null without a norm
  int64_t weight_stride = 0;
  bool rotated = false;
};

// A token's position: its id or its index in its sequence, plus the offsets.
struct Positions {
  IndexPointer ids;
  int64_t axis_stride = 0, batch_stride = 0, step_stride = 0;
  // The pairs at which axes 1 to 3 begin; or if the axes are interleaved, at which they end.
  int64_t axis_bounds[kMaxAxes - 1] = {INT64_MAX, INT64_MAX, INT64_MAX};
  int interleaved_axes = 0;  // their number, or 0 if each axis has one run of pairs
  PackedSequences sequences;
  IndexPointer offsets;
  int64_t offsets_stride = 0;
  int64_t offset = 0;

  // The part of the position that needs no id. Sums are unsigned, so that absurd values wrap.
  SEQFUSE_HOST_DEVICE int64_t StartIn(int64_t sequence, uint64_t index) const {
    return (ids ? 0 : index) + (offsets ? offsets[sequence * offsets_stride] : 0) + offset;
  }

  // Returns false if the token is in no valid sequence.
  SEQFUSE_HOST_DEVICE bool Start(const Token& token, int64_t& start) const {
    const int64_t sequence = sequences ? sequences.Find(token.step) : token.batch;
    if (sequence < 0) return false;
    start = StartIn(sequence, token.step - (sequences ? sequences.Start(sequence) : 0));
    return true;
  }

  SEQFUSE_HOST_DEVICE bool HasAxes() const { return axis_stride != 0; }

  SEQFUSE_HOST_DEVICE int64_t OnAxis(const Token& token, int axis, uint64_t start) const {
    if (!ids) return start;
    return start + ids[axis * axis_stride + token.batch * batch_stride + token.step * step_stride];
  }

  SEQFUSE_HOST_DEVICE int AxisOf(int64_t pair) const {
    if (!interleaved_axes) {
      return (pair >= axis_bounds[0]) + (pair >= axis_bounds[1]) + (pair >= axis_bounds[2]);
    }
    const int axis = unsigned(pair) % interleaved_axes;
    return axis > 0 && pair < axis_bounds[axis - 1] ? axis : 0;
  }

  SEQFUSE_HOST_DEVICE int64_t Of(const Token& token, int64_t pair, int64_t start) const {
    return OnAxis(token, AxisOf(pair), start);
  }
};

struct Table {
  FloatPointer values;
  int64_t batch_stride = 0, row_stride = 0, channel_stride = 0;

  SEQFUSE_HOST_DEVICE int64_t RowStart(const Token& token, int64_t row) const {
    return token.batch * batch_stride + row * row_stride;
  }

  template <typename Acc>
  SEQFUSE_HOST_DEVICE Acc At(const Token& token, int64_t row, int64_t channel) const {
    return values.Load<Acc>(RowStart(token, row) + channel * channel_stride);
  }
};

// All but the frequencies from the host. A kernel that needs none starts sooner without them.
struct LeanParams {
  DType dtype;
  bool backward = false;
  bool interleaved = false;
  int64_t batch_size = 0, seq_len = 0, head_dim = 0;
  int64_t pairs = 0;
  Part parts[kParts];
  FloatPointer weight_grads[kNormedParts];
  double norm_eps = 0;

  Positions positions;
  bool has_tables = false;
  Table sin, cos;
  int64_t table_len = 0;
  double scale = 1;
  double ratio = 0;       // of each frequency to the one before, if they form a geometric series
  FloatPointer inv_freq;  // if null, Params has them
  int64_t inv_freq_stride = 0;

  SEQFUSE_HOST_DEVICE int64_t Tokens() const { return batch_size * seq_len; }
  SEQFUSE_HOST_DEVICE int64_t Heads() const {
    return parts[0].heads + parts[1].heads + parts[2].heads;
  }
  bool HasNorm() const { return parts[0].weight || parts[1].weight; }
  SEQFUSE_HOST_DEVICE bool HasWeightGrads() const { return weight_grads[0] || weight_grads[1]; }

  SEQFUSE_HOST_DEVICE Token TokenAt(int64_t index) const {
    const int64_t batch = index / seq_len;
    return {batch, index - batch * seq_len};
  }

  // Turns `head`, counted over all parts, into an index within its part, and returns that part.
  SEQFUSE_HOST_DEVICE int SplitHead(int64_t& head) const {
    if (head < parts[0].heads) return 0;
    head -= parts[0].heads;
    if (head < parts[1].heads) return 1;
    head -= parts[1].heads;
    return 2;
  }

  SEQFUSE_HOST_DEVICE int64_t ChannelA(int64_t pair) const { return interleaved ? 2 * pair : pair; }
  SEQFUSE_HOST_DEVICE int64_t ChannelB(int64_t pair) const {
    return interleaved ? 2 * pair + 1 : pair + pairs;
  }
};

struct Params : LeanParams {
  // Frequencies from the host travel as kernel parameters: no copy, and a CUDA graph keeps them.
  double frequencies[kInlineFrequencies];

  // A bad position gives NaN.
  template <typename Acc>
  SEQFUSE_HOST_DEVICE Rotation<Acc> RotationOf(const Token& token, int64_t pair) const {
    int64_t start;
    if (!positions.Start(token, start)) return {NAN, NAN, NAN, NAN};
    const int64_t position = positions.Of(token, pair, start);
    if (has_tables && (position < 0 || position >= table_len)) return {NAN, NAN, NAN, NAN};
    Acc cos_a, cos_b, sin_a, sin_b;
    if (has_tables) {
      cos_a = cos.At<Acc>(token, position, ChannelA(pair));
      cos_b = cos.At<Acc>(token, position, ChannelB(pair));
      sin_a = sin.At<Acc>(token, position, ChannelA(pair));
      sin_b = sin.At<Acc>(token, position, ChannelB(pair));
    } else {
      SinCos(
          position * (inv_freq ? inv_freq.Load<double>(pair * inv_freq_stride) : frequencies[pair]),
          sin_a, cos_a);
      sin_b = sin_a *= static_cast<Acc>(scale);
      cos_b = cos_a *= static_cast<Acc>(scale);
    }
    return Rotation<Acc>::Of(cos_a, cos_b, sin_a, sin_b, backward);
  }
};

}  // namespace seqfuse::rope
