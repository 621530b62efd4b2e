#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, Float16, Float16, kFloat16, const Buffers&, bool)
