#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, float, float, kFloat32, const Buffers&, bool)
