#include "kernels/fusion/gpu/rnn/grid/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN(persistent, Float16, Float16, kFloat16, const Buffers&, bool)
