#include "kernels/fusion/gpu/rnn/slim/kernel.cuh"

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(slim, const Buffers&)
