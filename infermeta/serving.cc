#include "infermeta/serving.h"

namespace seqfuse {

bool TakesOneToken(const ServingArgs& serving) {
  return !serving.save_indices || serving.save_indices.dim(1) == 1;
}

Dim ExpectStateRows(const ServingArgs& serving, Dim& sequences, Dim& batch_size, Dim& seq_len) {
  ExpectIndices(serving.state_indices);
  ExpectShape(serving.state_indices, {sequences});
  ExpectMaskDType(serving.has_initial_state);
  ExpectShape(serving.has_initial_state, {sequences});
  ExpectIndices(serving.save_indices);
  ExpectShape(serving.save_indices, {batch_size, seq_len});
  if (serving.save_indices && seq_len.size > kMostStepTokens) {
    throw ValueError("save_indices takes at most ", kMostStepTokens, " tokens, but has ",
                     seq_len.size);
  }
  return serving.state_indices ? Dim{"pool_size"} : sequences;
}

void SetSnapshots(const ServingArgs& serving, Tensor* snapshots,
                  std::initializer_list<const Tensor*> states, const Dim& batch_size,
                  const Dim& seq_len) {
  const int64_t every = serving.snapshot_every;
  if (every == 0) return;
  if (every < 0 || every % kSnapshotMultiple != 0) {
    throw ValueError("snapshot_every must be a positive multiple of ", kSnapshotMultiple,
                     ", but is ", every);
  }
  for (const Tensor* state : states) {
    if (!*state) throw ValueError("snapshot_every needs the final state, but that is turned off");
    Tensor like = *state;
    like.dims[0] =
        batch_size.known() && seq_len.known() ? batch_size.size * (seq_len.size / every) : kUnknown;
    SetLike(*snapshots++, like);
  }
}

}  // namespace seqfuse
