#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(persistent, float, float, kTf32, const Buffers&, bool)
