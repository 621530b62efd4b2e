#include "kernels/fusion/gpu/rnn/grid/launch.cuh"

SEQFUSE_INSTANTIATE_RNN(grid, float, float, kTf32)
