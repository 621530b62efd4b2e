// The last stage of general.h's backward pass. Its lanes keep to their channels, as in
// token_stages.h.
#pragma once

#include "kernels/fusion/common/ssd/token_stages.h"

namespace seqfuse::ssd {

// Turns a chunk's W^T do, G'^T v and G' k into its gradients, or their parts.
template <typename Acc, typename Team>
class ChunkGrads {
 public:
  SEQFUSE_HOST_DEVICE ChunkGrads(const General<Acc>& w, const SpanTask& at, const Team& team)
      : w(w), at(at), team(team), chunk_(at.slot * w.heads + at.head) {}

  SEQFUSE_HOST_DEVICE void Run() {
    Acc adt_grad = at.IsEmpty() ? 0 : SumAtStart();
    for (int64_t step = at.begin; step < at.end; ++step) {
      const Coord coord = at.At(step);
      if (!w.mask.Keeps(at.batch, step)) {
        Blank(coord);
        continue;
      }
      Acc terms[kTerms] = {adt_grad};
      adt_grad -= ThroughState(coord, terms);
      terms[kGamma] = WithinToken(coord);
      FinishKeys(coord);
      FinishValues(coord);
      for (int term = 0; term < kTerms && team.lane == 0; ++term)
        w.TermAt(0, term, coord) = terms[term];
    }
    const Acc d_grad = team.Sum(d_grad_);
    if (team.lane == 0 && w.d_width == 1) *Part(kD) = d_grad;
  }

 private:
  SEQFUSE_HOST_DEVICE Acc* Part(Parameter parameter) const {
    return w.PartOf(parameter, at.slot, 0, at.head);
  }

  SEQFUSE_HOST_DEVICE Acc* QGrad(const Coord& coord, int rank) const {
    return w.q_parts.Rank(rank).template At<Acc>(coord);
  }

  SEQFUSE_HOST_DEVICE Acc* KGrad(const Coord& coord, int rank) const {
    return w.k_parts.Rank(rank).template At<Acc>(coord);
  }

  // Sets the gradients of the first token's steps of theta, and returns that of its adt.
  SEQFUSE_HOST_DEVICE Acc SumAtStart() const {
    Acc along = 0;
    for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
      Acc dot = 0, cross = 0;
      for (int64_t row = chunk_ * w.value_dim; row < (chunk_ + 1) * w.value_dim; ++row) {
        const Pair<Acc> state = PairIn(w, w.states + row * w.key_dim, pair);
        const Pair<Acc> grad = PairIn(w, w.state_grads + row * w.key_dim, pair);
        dot += state.Dot(grad);
        cross += state.Cross(grad);
      }
      along += dot;
      if (pair >= w.angles) continue;
      w.step_grads[chunk_ * w.angles + pair] =
          w.final_theta_grads.template Load<Acc>(at.sequence, at.head, 0, pair) - cross;
    }
    return team.Sum(along);
  }

  SEQFUSE_HOST_DEVICE void Blank(const Coord& coord) const {
    const Acc blank = w.spans.NanIfInvalid();
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) w.grads.v.Store(coord, i, blank);
    for (int64_t i = team.lane; i < w.angles; i += Team::kSize)
      w.angle_parts.Store(coord, i, blank);
    for (int rank = 0; rank < w.ranks; ++rank) {
      for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
        QGrad(coord, rank)[i] = KGrad(coord, rank)[i] = blank;
    }
  }

  // Weights the gradients through W, and finds those of factor and of the angles. Returns the fall
  // of adt's gradient to the next token.
  SEQFUSE_HOST_DEVICE Acc ThroughState(const Coord& coord, Acc (&terms)[kTerms]) const {
    const Acc decay = w.decay_value[w.Index(coord)], factor = w.factor[w.Index(coord)];
    for (int rank = 0; rank < w.ranks; ++rank) {
      Acc* v_grad = w.Values(w.v_grad, coord, rank);
      terms[kFactor] += Dot(w.Values(w.v, coord, rank), v_grad, w.value_dim, team);
      for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) v_grad[i] *= factor;
    }
    Acc ending = 0, angle_dt = 0;
    for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
      const auto scaled = [&](Acc* row, Acc scale) {
        const Pair<Acc> raw = PairIn(w, row, pair), grad{scale * raw.a, scale * raw.b};
        StorePair(w, row, pair, grad);
        return grad;
      };
      Acc across = 0;
      for (int rank = 0; rank < w.ranks; ++rank) {
        const Pair<Acc> q = PairIn(w, w.Keys(w.q, coord, rank), pair);
        const Pair<Acc> k = PairIn(w, w.Keys(w.k, coord, rank), pair);
        const Pair<Acc> q_grad = scaled(QGrad(coord, rank), decay);
        ending += q.Dot(q_grad);
        across += q.Cross(q_grad) + k.Cross(scaled(KGrad(coord, rank), factor));
      }
      if (pair >= w.angles) continue;
      Acc& step_grad = w.step_grads[chunk_ * w.angles + pair];
      const double rate = AngleTanh(w.in.angles.template Load<Acc>(coord, pair));
      const Acc dt = w.in.dt.template Load<Acc>(coord, 0);
      w.angle_parts.Store(coord, pair, Acc(step_grad * M_PI * dt * (1 - rate * rate)));
      angle_dt += step_grad * Acc(M_PI * rate);
      step_grad -= across;
    }
    terms[kAngleDt] = team.Sum(angle_dt);
    return team.Sum(ending) - factor * terms[kFactor];
  }

  // Adds the gradients of the terms with gamma, which no angle changes, and returns gamma's own.
  SEQFUSE_HOST_DEVICE Acc WithinToken(const Coord& coord) const {
    const Acc gamma = w.template TrapezoidAt<Acc>(coord).Gamma();
    Acc gamma_grad = 0;
    for (int reader = 0; reader < w.ranks; ++reader) {
      const Acc *q = w.Keys(w.q, coord, reader), *out = w.Values(w.out, coord, reader);
      for (int writer = 0; writer < w.ranks; ++writer) {
        const Acc *k = w.Keys(w.k, coord, writer), *v = w.Values(w.v, coord, writer);
        const Acc score = Dot(q, k, w.key_dim, team), score_grad = Dot(out, v, w.value_dim, team);
        gamma_grad += score * score_grad;
        Acc *q_grad = QGrad(coord, reader), *k_grad = KGrad(coord, writer);
        for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
          AddPair(w, q_grad, pair, gamma * score_grad, PairIn(w, k, pair));
          AddPair(w, k_grad, pair, gamma * score_grad, PairIn(w, q, pair));
        }
        Acc* v_grad = w.Values(w.v_grad, coord, writer);
        for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize)
          v_grad[i] += gamma * score * out[i];
      }
    }
    return gamma_grad;
  }

  // Rotates the gradients of q and k back, and adds them to those of the biases.
  SEQFUSE_HOST_DEVICE void FinishKeys(const Coord& coord) const {
    if (w.form == Form::kMamba2) return;
    Acc *q_bias = Part(kQBias), *k_bias = Part(kKBias);
    for (int64_t pair = team.lane; 2 * pair < w.key_dim; pair += Team::kSize) {
      const Rotation<Acc> back = w.RotationAt(at, coord.step, pair, true);
      const auto finish = [&](Acc* row, Acc* bias) {
        Pair<Acc> grad = PairIn(w, row, pair);
        back.Apply(grad.a, grad.b);
        StorePair(w, row, pair, grad);
        AddPair(w, bias, pair, Acc(1), grad);
      };
      for (int rank = 0; rank < w.ranks; ++rank) {
        finish(QGrad(coord, rank), q_bias + rank * w.key_dim);
        finish(KGrad(coord, rank), k_bias + rank * w.key_dim);
      }
    }
  }

  // Adds the term with d, and sums over the ranks.
  SEQFUSE_HOST_DEVICE void FinishValues(const Coord& coord) {
    Acc *d_part = Part(kD), *mimo_part = Part(kMimoV);
    Acc token_d_grad = 0;  // one running sum over the whole chunk would lose digits
    for (int64_t i = team.lane; i < w.value_dim; i += Team::kSize) {
      const Acc d = w.in.d.template Load<Acc>(coord, i);
      Acc sum = 0, d_grad = 0;
      for (int rank = 0; rank < w.ranks; ++rank) {
        const Acc out = w.Values(w.out, coord, rank)[i];
        const Acc grad = w.Values(w.v_grad, coord, rank)[i] + d * out;
        d_grad += out * w.Values(w.v, coord, rank)[i];
        sum += grad * w.template ValueWeight<Acc>(at.head, rank, i);
        if (w.form == Form::kMimo)
          mimo_part[rank * w.value_dim + i] += grad * w.in.v.template Load<Acc>(coord, i);
      }
      w.grads.v.Store(coord, i, sum);
      if (w.d_width > 1) d_part[i] += d_grad;
      token_d_grad += d_grad;
    }
    d_grad_ += token_d_grad;
  }

  const General<Acc>& w;
  const SpanTask& at;
  const Team& team;
  const int64_t chunk_;
  Acc d_grad_ = 0;  // the lane's part
};

struct FinishTokens {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    ChunkGrads<Acc, Team>(w, at, team).Run();
  }
};

}  // namespace seqfuse::ssd
