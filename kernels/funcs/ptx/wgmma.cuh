// Hopper's asynchronous tensor-core products, which a warpgroup of four warps makes together.
//
// An operand is a panel in shared memory: 64 rows of 64 16-bit values, laid out as four `Tile<64>`
// and aligned to 1,024 bytes. Each warp gets 16 rows of the result, in mma.cuh's order.
#pragma once

#include <type_traits>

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

__device__ __forceinline__ void WarpgroupWait() {
  if constexpr (kHasWgmma) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// Keeps the compiler from moving the uses of an accumulator across the calls above.
__device__ __forceinline__ void WarpgroupFenceOperand(float& value) {
  if constexpr (kHasWgmma) asm volatile("" : "+f"(value)::"memory");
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

#define SEQFUSE_WGMMA(types, operands, ...)                                                     \
  asm volatile(                                                                                 \
      "{ .reg .pred adds; setp.ne.b32 adds, %16, 0;"                                            \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32" types                                        \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}," operands "; }" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),     \
        "+f"(c[7]), "+f"(c[8]), "+f"(c[9]), "+f"(c[10]), "+f"(c[11]), "+f"(c[12]), "+f"(c[13]), \
        "+f"(c[14]), "+f"(c[15])                                                                \
      : "r"(int{adds}), "l"(b.Bits()), __VA_ARGS__)

#define SEQFUSE_WGMMA_OF_T(...)                             \
  if constexpr (kHasWgmma && std::is_same_v<T, BFloat16>) { \
    SEQFUSE_WGMMA(".bf16.bf16", __VA_ARGS__);               \
  } else if constexpr (kHasWgmma) {                         \
    SEQFUSE_WGMMA(".f16.f16", __VA_ARGS__);                 \
  }

// Starts c = a b^T, or c += a b^T, with 64 rows, 32 columns and an inner dimension of 16. Either
// operand may be stored transposed. `c[i]` is the lane's value number i.
template <typename T, bool kTransposeA, bool kTransposeB, typename Accumulator>
__device__ __forceinline__ void Wgmma(Accumulator& c, SmemDescriptor a, SmemDescriptor b,
                                      bool adds) {
  SEQFUSE_WGMMA_OF_T("%18, %17, adds, 1, 1, %19, %20", "l"(a.Bits()), "n"(int{kTransposeA}),
                     "n"(int{kTransposeB}))
}

// The same with each warp's 16 rows of a in registers, as in mma.cuh.
template <typename T, bool kTransposeB = false, typename Accumulator>
__device__ __forceinline__ void Wgmma(Accumulator& c, const uint4& a, SmemDescriptor b, bool adds) {
  SEQFUSE_WGMMA_OF_T("{%18, %19, %20, %21}, %17, adds, 1, 1, %22", "r"(a.x), "r"(a.y), "r"(a.z),
                     "r"(a.w), "n"(int{kTransposeB}))
}

#undef SEQFUSE_WGMMA_OF_T
#undef SEQFUSE_WGMMA

}  // namespace seqfuse::gpu
