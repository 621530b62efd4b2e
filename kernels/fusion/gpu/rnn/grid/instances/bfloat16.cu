#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, BFloat16, BFloat16, kBFloat16, const Buffers&, bool)
