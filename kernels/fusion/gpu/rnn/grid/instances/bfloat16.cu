#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(persistent, BFloat16, BFloat16, kBFloat16, const Buffers&, bool)
