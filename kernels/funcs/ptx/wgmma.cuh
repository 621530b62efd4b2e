// Hopper's asynchronous tensor-core products, which a warpgroup of four warps makes together.
//
// An operand is a panel in shared memory: 64 rows of 64 16-bit values, laid out as four `Tile<64>`
// and aligned to 1,024 bytes. Each warp gets 16 rows of the result, in mma.cuh's order.
#pragma once

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "kernels/funcs/core/half.h"
#include "kernels/funcs/ptx/ld_st.cuh"

namespace seqfuse::gpu {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

// Each thread that wrote an operand calls this before the barrier.
__device__ __forceinline__ void FenceProxyAsync() {
  if constexpr (kHasWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// It comes between other uses of an accumulator and its next product.
__device__ __forceinline__ void WarpgroupArrive() {
  if constexpr (kHasWgmma) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void WarpgroupCommitBatch() {
  if constexpr (kHasWgmma) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all batches but the last kLeft.
template <int kLeft = 0>
__device__ __forceinline__ void WarpgroupWait() {
  if constexpr (kHasWgmma)
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
}

// Keeps the compiler from moving the uses of an accumulator across the calls above.
__device__ __forceinline__ void WarpgroupFenceOperand(float& value) {
  if constexpr (kHasWgmma) asm volatile("" : "+f"(value)::"memory");
}

__device__ __forceinline__ void WarpgroupFenceOperand(uint32_t& word) {
  if constexpr (kHasWgmma) asm volatile("" : "+r"(word)::"memory");
}

// A warpgroup gives up registers, or takes those that others gave up.
template <int kCount, bool kGrows>
__device__ __forceinline__ void SetMaxRegisters() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if constexpr (kGrows) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
#endif
}

// The part of a panel that starts at a row, which is a multiple of 8, and a column.
struct SmemDescriptor {
  static constexpr uint32_t kLeadingOffset = 1024 / 16 << 16;  // a field of the descriptor

  uint32_t sixteenths;  // of its address

  // The shuffle shows the compiler that all lanes agree, so the sums after it are made only once.
  __device__ static SmemDescriptor Of(const void* panel, int row = 0, int column = 0) {
    return {__shfl_sync(
        ~0u, SmemDescriptor{SharedAddress(panel) / 16 + kLeadingOffset}.At(row, column).sixteenths,
        0)};
  }

  __device__ SmemDescriptor At(int row, int column) const {
    return {sixteenths + 8 * row + column / 8};
  }

  // Groups of eight rows lie 1,024 bytes apart, and the top bits name the 128-byte swizzle.
  __device__ uint64_t Bits() const { return uint64_t{0x40000000 | 1024 / 16} << 32 | sixteenths; }
};

// CuTe's atom for a product of 64 rows, kColumns columns and an inner dimension of 16.
template <typename T, int kColumns, bool kTransposeA, bool kTransposeB>
struct WgmmaAtoms;

#define SEQFUSE_WGMMA_ATOMS(T, kColumns, name)                                          \
  template <bool kTransposeA, bool kTransposeB>                                         \
  struct WgmmaAtoms<T, kColumns, kTransposeA, kTransposeB> {                            \
    using Major = cute::SM90::GMMA::Major;                                              \
    using Shared = cute::SM90::GMMA::name##_SS<Major(kTransposeA), Major(kTransposeB)>; \
    using Registers = cute::SM90::GMMA::name##_RS<Major::K, Major(kTransposeB)>;        \
  };
SEQFUSE_WGMMA_ATOMS(BFloat16, 32, MMA_64x32x16_F32BF16BF16)
SEQFUSE_WGMMA_ATOMS(BFloat16, 64, MMA_64x64x16_F32BF16BF16)
SEQFUSE_WGMMA_ATOMS(Float16, 32, MMA_64x32x16_F32F16F16)
SEQFUSE_WGMMA_ATOMS(Float16, 64, MMA_64x64x16_F32F16F16)
#undef SEQFUSE_WGMMA_ATOMS

template <typename Atom, typename Accumulator, size_t... kIndices, typename... Operands>
__device__ __forceinline__ void CallAtom(Accumulator& c, std::index_sequence<kIndices...>,
                                         bool adds, const Operands&... operands) {
  if constexpr (kHasWgmma) Atom::fma(operands..., c[kIndices]..., cute::SM90::GMMA::ScaleOut(adds));
}

// Starts c = a b^T, or c += a b^T. Either operand may be stored transposed. `c[i]` is the lane's
// value number i.
template <typename T, bool kTransposeA, bool kTransposeB, int kColumns = 32, typename Accumulator>
__device__ __forceinline__ void Wgmma(Accumulator& c, SmemDescriptor a, SmemDescriptor b,
                                      bool adds) {
  CallAtom<typename WgmmaAtoms<T, kColumns, kTransposeA, kTransposeB>::Shared>(
      c, std::make_index_sequence<kColumns / 2>{}, adds, a.Bits(), b.Bits());
}

// The same with each warp's 16 rows of a in registers, as in mma.cuh.
template <typename T, bool kTransposeB = false, int kColumns = 32, typename Accumulator>
__device__ __forceinline__ void Wgmma(Accumulator& c, const uint4& a, SmemDescriptor b, bool adds) {
  CallAtom<typename WgmmaAtoms<T, kColumns, false, kTransposeB>::Registers>(
      c, std::make_index_sequence<kColumns / 2>{}, adds, a.x, a.y, a.z, a.w, b.Bits());
}

}  // namespace seqfuse::gpu
