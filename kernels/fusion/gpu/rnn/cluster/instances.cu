#include "kernels/fusion/gpu/rnn/cluster/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(cluster, const uint4*, const uint32_t*, bool)
