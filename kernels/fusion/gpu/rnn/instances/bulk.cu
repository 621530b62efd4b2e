#include "kernels/fusion/gpu/rnn/bulk.cuh"

SEQFUSE_INSTANTIATE_BULK(BFloat16, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_BULK(Float16, Float16, kFloat16)
SEQFUSE_INSTANTIATE_BULK(float, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_BULK(float, float, kTf32)
