#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, float, float, kTf32, const Buffers&, bool)
