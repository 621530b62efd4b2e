// Picks the instance of the chunked kernels. Each is compiled apart.
#include "kernels/fusion/gpu/gated_delta/launch.h"

namespace seqfuse::gpu::gated_delta {

template <typename T, int kKeys>
bool RunPadded(Context& context, const Problem& problem, const Spans& spans);

bool RunChunked(Context& context, const Problem& p, const Spans& spans) {
  const int dim = ChunkedDim(p.key_dim, p.value_dim);
  if (!dim || p.seq_len == 0) return false;
  // A few tokens have only a few scalar gradients, in which rounded operands would stand out.
  if (p.backward && p.seq_len < 16) return false;
  const auto run = [&](auto type) {
    using T = decltype(type);
    return (dim == 64    ? RunPadded<T, 64>
            : dim == 128 ? RunPadded<T, 128>
                         : RunPadded<T, 256>)(context, p, spans);
  };
  return p.dtype == DType::kBFloat16  ? run(BFloat16{})
         : p.dtype == DType::kFloat16 ? run(Float16{})
                                      : run(float{});
}

}  // namespace seqfuse::gpu::gated_delta
