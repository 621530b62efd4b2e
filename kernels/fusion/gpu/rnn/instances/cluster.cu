#include "kernels/fusion/gpu/rnn/cluster.cuh"

SEQFUSE_INSTANTIATE_CLUSTER(BFloat16, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_CLUSTER(Float16, Float16, kFloat16)
SEQFUSE_INSTANTIATE_CLUSTER(float, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_CLUSTER(float, float, kTf32)
