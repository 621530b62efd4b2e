#include "kernels/fusion/gpu/rnn/persistent.cuh"

SEQFUSE_INSTANTIATE_RNN(persistent, float, float, kTf32, const Buffers&, bool)
