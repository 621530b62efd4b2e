// The recurrence of a layer whose weights fit one block's registers, so that no blocks exchange.
#include "kernels/fusion/gpu/rnn/common/launch.cuh"
#include "kernels/fusion/gpu/rnn/narrow/backward.cuh"
#include "kernels/fusion/gpu/rnn/narrow/forward.cuh"

namespace seqfuse::gpu::persistent::narrow {

// The grid has a block for every kRows of the batch.
template <typename Mainloop, int kTiles, typename Recurrence>
__global__ void __launch_bounds__(32 * kTiles, kMostWarps / kTiles)
    Kernel(const __grid_constant__ Recurrence r, FloatPointer weight) {
  Mainloop mainloop(r, weight,
                    *reinterpret_cast<typename Mainloop::SharedStorage*>(DynamicShared()));
  r.cell == rnn::Cell::kLstm ? mainloop.template Run<rnn::Cell::kLstm>()
                             : mainloop.template Run<rnn::Cell::kGru>();
}

template <typename Mainloop, int kTiles, typename Pass>
void LaunchMainloop(const Pass& pass, const Plan& plan) {
  constexpr size_t kBytes = sizeof(typename Mainloop::SharedStorage);
  static_assert(kBytes <= 99 << 10, "it fits every GPU");
  Launch(pass.context, Kernel<Mainloop, kTiles, std::decay_t<decltype(pass.r)>>,
         {GridOf(CeilDiv(pass.r.batch_size, kRows)), dim3(32 * plan.warps), kBytes}, pass.r,
         pass.weight.values);
}

template <int kTiles, typename T, typename O, Precision kPrecision>
void LaunchPadded(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  constexpr bool kMayBeExact = sizeof(T) == 2;
  if (pass.backward) return LaunchMainloop<Backward<T, O, kPrecision, kTiles>, kTiles>(pass, plan);
  pass.r.input_sums
      ? LaunchMainloop<Forward<T, O, kPrecision, kTiles, kMayBeExact>, kTiles>(pass, plan)
      : LaunchMainloop<Forward<T, O, kPrecision, kTiles, false>, kTiles>(pass, plan);
}

template <typename T, typename O, Precision kPrecision>
void LaunchKernel(const Pass<T, O, kPrecision>& pass, const Plan& plan) {
  plan.warps <= kMostWarps / 2 ? LaunchPadded<kMostWarps / 2>(pass, plan)
                               : LaunchPadded<kMostWarps>(pass, plan);
}

}  // namespace seqfuse::gpu::persistent::narrow

SEQFUSE_INSTANTIATE_RNN_BUT_FLOAT32(narrow)
