#include "kernels/fusion/gpu/rnn/bulk/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(bulk, const Buffers&)
