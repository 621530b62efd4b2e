#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, float, BFloat16, kBFloat16, const Buffers&, bool)
