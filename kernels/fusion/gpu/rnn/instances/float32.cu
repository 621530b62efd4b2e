#include "kernels/fusion/gpu/rnn/persistent.cuh"

SEQFUSE_INSTANTIATE_PERSISTENT(float, float, kFloat32)
