#include "kernels/fusion/gpu/rnn/persistent.cuh"

SEQFUSE_INSTANTIATE_PERSISTENT(Float16, Float16, kFloat16)
