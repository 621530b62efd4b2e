#include "kernels/fusion/gpu/rnn/slim.cuh"

SEQFUSE_INSTANTIATE_SLIM(BFloat16, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_SLIM(Float16, Float16, kFloat16)
SEQFUSE_INSTANTIATE_SLIM(float, BFloat16, kBFloat16)
SEQFUSE_INSTANTIATE_SLIM(float, float, kTf32)
