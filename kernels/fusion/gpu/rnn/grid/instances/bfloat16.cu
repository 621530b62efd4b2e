#include "kernels/fusion/gpu/rnn/grid/launch.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, BFloat16, BFloat16, kBFloat16)
