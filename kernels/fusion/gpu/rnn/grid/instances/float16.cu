#include "kernels/fusion/gpu/rnn/grid/launch.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, Float16, Float16, kFloat16)
