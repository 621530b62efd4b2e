// The checks and outputs that an op's serving variants add.
#pragma once

#include "infermeta/check.h"
#include "kernels/funcs/sequence/serving.h"

namespace seqfuse {

// Whether a step takes one token, whose tensors may then lack the axis of seq_len.
bool TakesOneToken(const ServingArgs& serving);

// Returns the number of rows in the states: with `state_indices` they are pools.
Dim ExpectStateRows(const ServingArgs& serving, Dim& sequences, Dim& batch_size, Dim& seq_len);

// With `snapshot_every`, gives each final state a tensor of snapshots. They keep the dtype that it
// has so far, which for a pool is replaced afterwards.
void SetSnapshots(const ServingArgs& serving, Tensor* snapshots,
                  std::initializer_list<const Tensor*> states, const Dim& batch_size,
                  const Dim& seq_len);

}  // namespace seqfuse
