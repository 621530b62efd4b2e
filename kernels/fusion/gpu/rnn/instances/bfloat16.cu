#include "kernels/fusion/gpu/rnn/persistent.cuh"

SEQFUSE_INSTANTIATE_PERSISTENT(BFloat16, BFloat16, kBFloat16)
