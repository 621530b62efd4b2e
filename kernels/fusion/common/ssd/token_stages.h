// The stages of general.h that come before and after its recurrences. A lane keeps to the same
// channels of a row until the team syncs: every kSize-th of the values, and of the keys' pairs.
#pragma once

#include "kernels/funcs/core/decay.h"
#include "kernels/fusion/common/ssd/pairs.h"
#include "kernels/fusion/common/ssd/work.h"

namespace seqfuse::ssd {

template <typename Acc>
struct General : Work<Acc> {
  // [batch_size, seq_len, ranks, heads, ...], with zeros for a masked token. `out` is W q, and
  // later do.
  Acc *q, *k, *v, *out, *v_grad;
  // [batch_size, seq_len, heads, ...]. `theta` counts from the chunk's start.
  Acc *theta, *factor, *gamma, *decay_value;
  Decay<Acc>* decay;
  // [slots, heads, ...]
  double* chunk_theta;  // each chunk's sum, and later theta at its start
  Acc *states, *state_grads, *step_grads;

  SEQFUSE_HOST_DEVICE int64_t Index(const Coord& coord) const {
    return (coord.batch * this->seq_len + coord.step) * this->heads + coord.head;
  }

  SEQFUSE_HOST_DEVICE Acc* Keys(Acc* rows, const Coord& coord, int rank) const {
    return rows + Row(coord, rank) * this->key_dim;
  }

  SEQFUSE_HOST_DEVICE Acc* Values(Acc* rows, const Coord& coord, int rank) const {
    return rows + Row(coord, rank) * this->value_dim;
  }

  // At a token that is not masked. Before a sequence's first one it is the initial theta.
  SEQFUSE_HOST_DEVICE double ThetaAt(const SpanTask& at, int64_t step, int64_t pair) const {
    const bool is_before = step < at.first;
    const int64_t chunk = is_before ? 0 : (step - at.first) / kChunk;
    const int64_t slot = this->spans.FirstSlot(at.sequence, kChunk) + chunk;
    return chunk_theta[(slot * this->heads + at.head) * this->angles + pair] +
           (is_before ? 0 : theta[Index(at.At(step)) * this->angles + pair]);
  }

  SEQFUSE_HOST_DEVICE Acc ThetaAfter(const SpanTask& at, int64_t, int64_t pair) const {
    return Wrapped(ThetaAt(at, this->PreviousKept(at, at.end - 1), pair));
  }

  SEQFUSE_HOST_DEVICE Rotation<Acc> RotationAt(const SpanTask& at, int64_t step, int64_t pair,
                                               bool backward) const {
    if (pair >= this->angles) return {1, 1, 0, 0};
    return RotationBy<Acc>(ThetaAt(at, step, pair), backward);
  }

 private:
  SEQFUSE_HOST_DEVICE int64_t Row(const Coord& coord, int rank) const {
    return ((coord.batch * this->seq_len + coord.step) * this->ranks + rank) * this->heads +
           coord.head;
  }
};

template <typename Acc, typename Team>
SEQFUSE_HOST_DEVICE Acc Dot(const Acc* x, const Acc* y, int64_t count, const Team& team) {
  Acc sum = 0;
  SEQFUSE_SIMD_SUM(sum)
  for (int64_t i = team.lane; i < count; i += Team::kSize) sum += x[i] * y[i];
  return team.Sum(sum);
}

// The errors of a float32 tanh would add up in theta. This one is several times faster than libm's.
SEQFUSE_HOST_DEVICE double AngleTanh(double x) { return 1 - 2 / (1 + exp(2 * x)); }

struct AddAngles {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      double sum = 0;
      for (int64_t step = at.begin; step < at.end; ++step) {
        const Coord coord = at.At(step);
        if (!w.mask.Keeps(at.batch, step)) continue;
        sum += M_PI * AngleTanh(in.angles.Load<Acc>(coord, pair)) * in.dt.Load<Acc>(coord, 0);
        w.theta[w.Index(coord) * w.angles + pair] = Wrapped(sum + M_PI) - M_PI;
      }
      w.chunk_theta[(at.slot * w.heads + at.head) * w.angles + pair] = sum;
    }
  }
};

struct ChainAngles {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const int64_t first = w.spans.FirstSlot(at.sequence, kChunk);
    const StateView &from = w.initial.theta, &to = w.final_theta;
    for (int64_t pair = team.lane; pair < w.angles; pair += Team::kSize) {
      double theta = w.spans.NanIfInvalid() + from.Load<Acc>(at.sequence, at.head, 0, pair);
      for (int64_t chunk = 0; chunk < CeilDiv(at.last - at.first, kChunk); ++chunk) {
        double& held = w.chunk_theta[((first + chunk) * w.heads + at.head) * w.angles + pair];
        const double after = Wrapped(theta + held);
        held = theta;
        theta = after;
      }
      if (to && !w.backward) to.At<Acc>(at.sequence, at.head, 0, pair) = theta;
    }
  }
};

struct PrepareTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Inputs& in = w.in;
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      const bool kept = w.mask.Keeps(at.batch, step);
      for (int rank = 0; rank < w.ranks; ++rank) {
        const auto copy = [&](const TokenView& from, const TokenView& bias, Acc* to) {
          const Coord group = w.InGroup(coord);
          for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
            to[i] = kept ? from.Load<Acc>(group, i) : 0;
          for (int64_t i = team.lane; kept && bias && i < w.key_dim; i += Team::kSize)
            to[i] += bias.Load<Acc>(coord, i);
        };
        copy(in.q.Rank(rank), in.q_bias.Rank(rank), w.Keys(w.q, coord, rank));
        copy(in.k.Rank(rank), in.k_bias.Rank(rank), w.Keys(w.k, coord, rank));
        const TokenView values = in.v, weights = in.mimo_v.Rank(rank);
        Acc* v = w.Values(w.v, coord, rank);
        for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize)
          v[i] = kept ? values.Load<Acc>(coord, i) : 0;
        for (int64_t i = team.lane; kept && weights && i < w.value_dim; i += Team::kSize)
          v[i] *= weights.Load<Acc>(coord, i);
      }
      team.Sync();
      for (int64_t pair = team.lane; kept && pair < w.angles; pair += Team::kSize) {
        const Rotation<Acc> rotation = w.RotationAt(at, step, pair, false);
        const Channels channels = w.ChannelsOf(pair);
        for (int rank = 0; rank < w.ranks; ++rank) {
          Acc *q = w.Keys(w.q, coord, rank), *k = w.Keys(w.k, coord, rank);
          rotation.Apply(q[channels.a], q[channels.b]);
          rotation.Apply(k[channels.a], k[channels.b]);
        }
      }
      if (team.lane != 0) continue;
      const int64_t index = w.Index(coord);
      w.decay[index] = Decay<Acc>::Of(kept ? w.template AdtAt<Acc>(coord) : 0);
      w.decay_value[index] = w.decay[index].Value();
      w.gamma[index] = kept ? w.template TrapezoidAt<Acc>(coord).Gamma() : 0;
      w.factor[index] = kept ? w.gamma[index] + w.WeightForEarlier(at, step + 1) : 0;
    }
  }
};

// Finds y, or in the backward pass dz and do, and the parts of the gradients of the weights
// between o and y.
struct GateTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    const Acc blank = w.spans.NanIfInvalid();
    const TokenView result = w.backward ? w.grads.z : w.y;
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      const bool kept = w.mask.Keeps(at.batch, step);
      // Each rank's share of the result. The backward pass has no other use for `v_grad` yet.
      Acc* const shares = w.backward ? w.v_grad : w.out;
      for (int rank = 0; rank < w.ranks; ++rank) {
        Acc* out = w.Values(w.out, coord, rank);
        if (!kept) {
          for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) out[i] = 0;
          continue;
        }
        AddOwnToken(w, coord, rank, out, team);
        Acc* share = w.Values(shares, coord, rank);
        w.form == Form::kMimo ? GateRank(w, at, coord, rank, out, share, team)
                              : GateAlone(w, coord, out, share, team);
      }
      if (!result) continue;
      Acc* sums = w.Values(shares, coord, 0);
      for (int rank = 1; kept && rank < w.ranks; ++rank) {
        const Acc* share = w.Values(shares, coord, rank);
        for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) sums[i] += share[i];
      }
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize)
        result.Store(coord, i, kept ? blank + sums[i] : blank);
    }
  }

 private:
  // Turns W q into o.
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void AddOwnToken(const General<Acc>& w, const Coord& coord, int rank,
                                              Acc* out, const Team& team) {
    const Acc gamma = w.template TrapezoidAt<Acc>(coord).Gamma();
    const Acc decay = w.decay_value[w.Index(coord)], *own = w.Values(w.v, coord, rank);
    const TokenView d = w.in.d;
    const Acc shared_d = d.Load<Acc>(coord, 0);
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize)
      out[i] = decay * out[i] + (w.d_width > 1 ? d.Load<Acc>(coord, i) : shared_d) * own[i];
    for (int other = 0; other < w.ranks; ++other) {
      const Acc score = Dot(w.Keys(w.q, coord, rank), w.Keys(w.k, coord, other), w.key_dim, team);
      const Acc* v = w.Values(w.v, coord, other);
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) out[i] += gamma * score * v[i];
    }
  }

  // Takes o through the gate. In the backward pass it turns o into do.
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void GateAlone(const General<Acc>& w, const Coord& coord, Acc* out,
                                            Acc* share, const Team& team) {
    const TokenView y = w.y, z = w.in.z;
    if (!w.backward) {
      for (int64_t i = team.lane; z && i < w.value_dim; i += Team::kSize)
        share[i] = out[i] * Gate<Acc>(z.Load<Acc>(coord, i)).value;
      return;
    }
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
      const Gate<Acc> gate(z.Load<Acc>(coord, i));
      const Acc dy = y.Load<Acc>(coord, i);
      share[i] = dy * gate.slope * out[i];
      out[i] = z ? dy * gate.value : dy;
    }
  }

  // The same for one rank of the multi-input form, with its norm and its weights.
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void GateRank(const General<Acc>& w, const SpanTask& at,
                                           const Coord& coord, int rank, Acc* out, Acc* share,
                                           const Team& team) {
    const Inputs& in = w.in;
    const auto weight = [&](const TokenView& view, int64_t i) {
      return view ? view.Load<Acc>(coord, i) : 1;
    };
    const TokenView mimo_z = in.mimo_z.Rank(rank), mimo_out = in.mimo_out.Rank(rank);
    Acc scale = 1, along = 0;
    if (in.norm_weight) {
      scale = 1 / sqrt(Dot(out, out, w.value_dim, team) / w.value_dim + Acc(w.norm_eps));
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) out[i] *= scale;
    }
    // What multiplies out[i] on its way to y.
    const auto opening = [&](int64_t i) {
      const Acc gate = in.z ? Gate<Acc>(in.z.Load<Acc>(coord, i) * weight(mimo_z, i)).value : 1;
      return weight(in.norm_weight, i) * gate * weight(mimo_out, i);
    };
    if (!w.backward) {
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) share[i] = out[i] * opening(i);
      return;
    }

    const auto part = [&](Parameter parameter) { return w.PartOf(parameter, at.slot, 0, at.head); };
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
      const Acc z = in.z.Load<Acc>(coord, i), both = w.y.template Load<Acc>(coord, i) * out[i];
      const Acc by_norm = weight(in.norm_weight, i), by_out = weight(mimo_out, i);
      const Gate<Acc> gate(z * weight(mimo_z, i));
      const Acc gate_grad = in.z ? both * by_norm * by_out * gate.slope : 0;
      share[i] = gate_grad * weight(mimo_z, i);
      const Acc gated = in.z ? both * gate.value : both;
      part(kMimoZ)[rank * w.value_dim + i] += gate_grad * z;
      part(kMimoOut)[rank * w.value_dim + i] += gated * by_norm;
      part(kNormWeight)[i] += gated * by_out;
      along += gated * by_norm * by_out;
    }
    if (in.norm_weight) along = team.Sum(along) / w.value_dim;
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
      const Acc grad = w.y.template Load<Acc>(coord, i) * opening(i);
      out[i] = in.norm_weight ? scale * (grad - along * out[i]) : grad;
    }
  }
};

}  // namespace seqfuse::ssd
