#include "kernels/fusion/gpu/rnn/grid/launch.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, float, BFloat16, kBFloat16)
