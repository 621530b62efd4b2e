// Tells the user which kernel a scan takes on the GPU.
#pragma once

#include "kernels/funcs/core/macros.h"

namespace seqfuse {

void NoteStepPath();
void NoteChunkedPath();

// Comes before the recurrent kernel. It raises if a test forces the chunked one, and warns at the
// first large call. `updates` counts the state's elements at all tokens.
void NoteRecurrentPath(const char* scan, double updates);

// "step", "chunked" or "recurrent" for the process's latest scan on a GPU, or else null.
SEQFUSE_API const char* LastScanPath();

}  // namespace seqfuse
