// Mamba's scans for any dtype, layout and size, on both devices. They write each head's rotated q
// and k to memory, and leave the recurrences to the backend's `Scan`. problem.h has the maths.
#pragma once

#include "kernels/fusion/common/ssd/decay_grads.h"
#include "kernels/fusion/common/ssd/prologue_epilogue.h"
#include "kernels/fusion/common/ssd/snapshots.h"
#include "kernels/fusion/common/ssd/token_grads.h"

namespace seqfuse::ssd {

// For each token in turn, `out = X probe` for each rank, and then `X = decay X + gain left
// right^T`, summed over the ranks. The tensors are dense, as in `General`.
template <typename Acc>
struct LinearScan {
  Spans spans;
  int64_t heads, rows, columns;
  int ranks;
  bool reverse;
  const Acc *left, *right, *probe, *gain;
  const Decay<Acc>* decay;
  Acc* out;
  StateView from, to;  // either may be null
  Acc* checkpoints;    // null, or [slots, heads, rows, columns]: X where each chunk starts

  StateRows state_rows{};
  StateView snapshots{};
  const Acc* snapshot_gain = nullptr;  // with which the last token enters a snapshot

  SEQFUSE_HOST_DEVICE int64_t Token(const Span& span, int64_t step) const {
    return span.batch * spans.seq_len + step;
  }

  // A rank past the last belongs to a later token.
  SEQFUSE_HOST_DEVICE int64_t Index(int64_t token, int rank, int64_t head) const {
    return (token * ranks + rank) * heads + head;
  }

  // For the chunk that starts at this step, or else null.
  SEQFUSE_HOST_DEVICE Acc* CheckpointAt(const Span& span, int64_t step, int64_t head) const {
    if (!checkpoints || (step - span.first) % kChunk != 0) return nullptr;
    const int64_t slot = spans.FirstSlot(span.sequence, kChunk) + (step - span.first) / kChunk;
    return checkpoints + (slot * heads + head) * rows * columns;
  }

  // Stores an element of the snapshot after a token, from that of X before it.
  SEQFUSE_HOST_DEVICE void StoreSnapshot(int64_t snapshot, int64_t token, int64_t head, int64_t row,
                                         int64_t column, Acc x) const {
    Acc sum = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const int64_t index = Index(token, rank, head);
      sum += left[index * rows + row] * right[index * columns + column];
    }
    const int64_t at = token * heads + head;
    snapshots.Store(snapshot, head, row, column, decay[at].MultiplyAdd(x, snapshot_gain[at] * sum));
  }

  // The scan of X^T, which stores nothing but its results.
  LinearScan Transposed(const Acc* new_probe, const TokenView& results) const {
    LinearScan scan = *this;
    std::swap(scan.rows, scan.columns);
    std::swap(scan.left, scan.right);
    scan.probe = new_probe;
    scan.out = static_cast<Acc*>(results.values.data);
    scan.from = from.Transposed();
    scan.to = {};
    scan.checkpoints = nullptr;
    return scan;
  }
};

template <typename Acc>
General<Acc> WithWorkspaces(Context& context, const Work<Acc>& work) {
  General<Acc> w{};
  static_cast<Work<Acc>&>(w) = work;
  const int64_t chunks = w.spans.Slots(kChunk) * w.heads;
  const int64_t tokens = w.batch_size * w.seq_len * w.heads, rows = tokens * w.ranks;
  w.q = context.Workspace<Acc>(rows * w.key_dim);
  w.k = context.Workspace<Acc>(rows * w.key_dim);
  w.v = context.Workspace<Acc>(rows * w.value_dim);
  w.out = context.Workspace<Acc>(rows * w.value_dim);
  w.theta = context.Workspace<Acc>(tokens * w.angles);
  w.factor = context.Workspace<Acc>(tokens);
  w.gamma = context.Workspace<Acc>(tokens);
  w.decay_value = context.Workspace<Acc>(tokens);
  w.decay = context.Workspace<Decay<Acc>>(tokens);
  w.chunk_theta = context.Workspace<double>(chunks * w.angles);
  if (!w.backward) return w;
  w.v_grad = context.Workspace<Acc>(rows * w.value_dim);
  w.step_grads = context.Workspace<Acc>(chunks * w.angles);
  w.states = context.Workspace<Acc>(chunks * w.StateSize());
  w.state_grads = context.Workspace<Acc>(chunks * w.StateSize());
  return w;
}

template <typename Acc, typename Backend>
void RunGeneral(Backend& backend, const Problem& p, const Spans& spans) {
  constexpr int kFewTokens = 8;  // a team's, in the stages where tokens are independent
  p.ClearSaved(backend.context);
  PrologueEpilogue<Acc, Acc, Backend> ends(backend, p, spans, 1, kChunk);
  const General<Acc> w = WithWorkspaces(backend.context, ends.work);

  if (p.angles > 0) {
    ForSpans<AddAngles>(backend, w, kChunk);
    ForSequences<ChainAngles>(backend, w);
  }
  ForSpans<PrepareTokens>(backend, w, kFewTokens);
  const StateView last = p.backward ? StateView{} : p.last.s;
  const LinearScan<Acc> ahead{spans,
                              p.heads,
                              p.value_dim,
                              p.key_dim,
                              p.ranks,
                              false,
                              w.v,
                              w.k,
                              w.q,
                              w.factor,
                              w.decay,
                              w.out,
                              w.folded_initial,
                              last,
                              w.states,
                              p.rows,
                              p.snapshots.s,
                              p.rows.saves ? w.gamma : w.factor};
  backend.Scan(ahead);
  // The gradients of the multi-input form's weights have a part for each chunk.
  ForSpans<GateTokens>(backend, w, p.backward && p.form == Form::kMimo ? kChunk : kFewTokens);
  if (p.backward) {
    const LinearScan<Acc> back{
        spans,        p.heads, p.value_dim,   p.key_dim, p.ranks,  true,          w.out,
        w.q,          w.k,     w.decay_value, w.decay,   w.v_grad, p.last_grad.s, p.initial_grad.s,
        w.state_grads};
    backend.Scan(back);
    if (p.summarises) return;
    backend.Scan(ahead.Transposed(w.out, w.q_parts));
    backend.Scan(back.Transposed(w.v, w.k_parts));
    ForSpans<FinishTokens>(backend, w, kChunk);
    if (p.form == Form::kMamba2) ForSpans<SumDecayGrads>(backend, w, kChunk);
  }
  if (p.transition) ForSequences<StoreTransition<true>>(backend, w);
  CompleteSnapshots(backend, w);
  ends.Finish();
}

}  // namespace seqfuse::ssd
