// The gradient of Mamba-2's adt in general.h, as a sum of its own terms.
//
// token_grads.h finds it from token to token by differences, whose rounding errors are those of the
// chunk's largest terms. A's gradient would multiply them by the large steps, at which the true
// gradient vanishes. Here each pair of a writer and a later reader adds its term to the tokens
// whose decays lie between them. The chunk's first state is one more writer, and the gradient of
// its last state one more reader.
#pragma once

#include "kernels/fusion/common/ssd/token_stages.h"

namespace seqfuse::ssd {

template <typename Acc, typename Team>
class DecayGrads {
 public:
  SEQFUSE_HOST_DEVICE DecayGrads(const General<Acc>& w, const SpanTask& at, const Team& team)
      : w(w),
        at(at),
        team(team),
        length_(at.end - at.begin),
        first_(w.states + (at.slot * w.heads + at.head) * w.StateSize()),
        last_grad_(at.end < at.last
                       ? w.state_grads + ((at.slot + 1) * w.heads + at.head) * w.StateSize()
                       : nullptr) {}

  SEQFUSE_HOST_DEVICE void Run() const {
    // terms[t] is that of the writer before token t.
    Acc grads[kChunk] = {}, terms[kChunk];
    const int readers = length_ + (last_grad_ || w.last_grad.s);
    for (int reader = 0; reader < readers && length_ > 0; ++reader) {
      const int last = reader < length_ ? reader : length_ - 1;
      Acc decay = 1, sum = 0;
      for (int t = last; t >= 0; --t) {
        decay *= w.decay_value[w.Index(Token(t))];
        terms[t] = decay == 0 ? 0 : decay * PairTerm(reader, t - 1);
      }
      for (int t = 0; t <= last; ++t) {
        sum += terms[t];
        grads[t] += sum;
      }
    }
    for (int t = team.lane; t < length_; t += Team::kSize) w.TermAt(0, kAdt, Token(t)) = grads[t];
  }

 private:
  SEQFUSE_HOST_DEVICE Coord Token(int t) const { return at.At(at.begin + t); }

  // The sum over the state of `left(row) * right(row, column) * other(row, column)`.
  template <typename Left, typename Right, typename Other>
  SEQFUSE_HOST_DEVICE Acc OverState(const Left& left, const Right& right,
                                    const Other& other) const {
    Acc total = 0;
    for (int64_t row = 0; row < w.value_dim; ++row) {
      Acc sum = 0;
      SEQFUSE_SIMD_SUM(sum)
      for (int64_t i = team.lane; i < w.key_dim; i += Team::kSize)
        sum += right(row, i) * other(row, i);
      total += left(row) * sum;
    }
    return team.Sum(total);
  }

  // What a writer leaves in the state, times `reader(row, column)` and `weight(row)`.
  template <typename Weight, typename Reader>
  SEQFUSE_HOST_DEVICE Acc Against(int writer, const Weight& weight, const Reader& reader) const {
    if (writer < 0) {
      const auto first = [&](int64_t row, int64_t i) { return first_[row * w.key_dim + i]; };
      return OverState(weight, first, reader);
    }
    const Acc *k = w.Keys(w.k, Token(writer), 0), *v = w.Values(w.v, Token(writer), 0);
    return w.factor[w.Index(Token(writer))] *
           OverState([&](int64_t row) { return v[row] * weight(row); },
                     [&](int64_t, int64_t i) { return k[i]; }, reader);
  }

  // Without its decay. Writer -1 is the first state, and reader `length_` the last one's gradient.
  SEQFUSE_HOST_DEVICE Acc PairTerm(int reader, int writer) const {
    if (reader == length_) {
      const auto one = [](int64_t) { return Acc(1); };
      if (last_grad_) {
        return Against(writer, one,
                       [&](int64_t row, int64_t i) { return last_grad_[row * w.key_dim + i]; });
      }
      return Against(writer, one, [&](int64_t row, int64_t i) {
        return w.last_grad.s.template At<Acc>(at.sequence, at.head, row, i);
      });
    }
    const Acc *q = w.Keys(w.q, Token(reader), 0), *out = w.Values(w.out, Token(reader), 0);
    if (writer < 0) {
      return Against(
          writer, [&](int64_t row) { return out[row]; }, [&](int64_t, int64_t i) { return q[i]; });
    }
    const Coord from = Token(writer);
    return w.factor[w.Index(from)] * Dot(q, w.Keys(w.k, from, 0), w.key_dim, team) *
           Dot(out, w.Values(w.v, from, 0), w.value_dim, team);
  }

  const General<Acc>& w;
  const SpanTask& at;
  const Team& team;
  const int length_;
  const Acc *first_, *last_grad_;  // the latter is null in a sequence's last chunk
};

struct SumDecayGrads {
  template <typename Acc, typename Team>
  SEQFUSE_HOST_DEVICE static void Run(const General<Acc>& w, const SpanTask& at, const Team& team) {
    DecayGrads<Acc, Team>(w, at, team).Run();
  }
};

}  // namespace seqfuse::ssd
