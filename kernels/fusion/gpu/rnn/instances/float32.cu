#include "kernels/fusion/gpu/rnn/persistent.cuh"

SEQFUSE_INSTANTIATE_RNN(persistent, float, float, kFloat32, const Buffers&, bool)
