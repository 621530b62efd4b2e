// How the blocks of a group hand each other values through L2, with no barrier and no fence.
//
// The data is its own flag. A value of round n goes to slot n % 2, and one low bit of each word
// that is written as one (8 bytes of half values, or a float) holds a tag that changes each time
// the slot is reused. A reader loads until all tags are the round's. A slot is free again by round
// n + 2, because every block has read round n before it publishes round n + 1. NaN is data like
// any other. The buffers start as zeros.
#pragma once

#include "kernels/funcs/ptx/mbarrier.cuh"
#include "kernels/funcs/ptx/mma.cuh"
#include "kernels/fusion/gpu/rnn/common/accesses.cuh"
#include "kernels/fusion/gpu/rnn/common/scales.cuh"

namespace seqfuse::gpu::persistent {

__device__ __forceinline__ uint32_t TagOf(int round) { return ~round >> 1 & 1; }

__device__ __forceinline__ void StoreWordIf(bool wanted, void* to, uint32_t word) {
  StoreIf<4, true>(wanted, to, &word);
}

__device__ __forceinline__ void StoreWordIf(bool wanted, void* to, uint64_t word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.relaxed.gpu.global.b64 [%0], %1; }" ::"l"(to),
      "l"(word), "r"(int{wanted}));
}

// PTX keeps only each element of a vector load whole, so half values load as the 8-byte words that
// were stored. ptxas turns the branch into a predicate. With `@p ld` it would keep the moves.
template <bool kHalf>
__device__ __forceinline__ void LoadTileIf(bool wanted, const uint4* from, uint4& words) {
  if constexpr (!kHalf) return LoadIf<16, true>(wanted, from, &words.x);
  asm volatile(
      "{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %5, 0; @!p bra SKIP;"
      "ld.relaxed.gpu.global.v2.b64 {a, b}, [%4]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; SKIP: }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(int{wanted}));
}

// (a ^ tag) | (b ^ tag) as one instruction. The compiler would make a chain of comparisons of it.
__device__ __forceinline__ uint32_t EitherDiffers(uint32_t a, uint32_t b, uint32_t tag) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x7e;" : "=r"(result) : "r"(a), "r"(b), "r"(tag));
  return result;
}

// A whole warp calls `load()`, which fills `words`, until all of them have the tag.
template <int kCount, typename Load>
__device__ __forceinline__ void PollWords(uint32_t (&words)[kCount], uint32_t tag,
                                          const Load& load) {
  for (int retries = 0;; CountRetry(retries)) {
    load();
    uint32_t stale = 0;
    for (const uint32_t word : words) stale |= word ^ tag;
    if (!__any_sync(~0u, stale & 1)) break;
  }
}

// The same for tiles that have been requested already. The lowest bit of `mismatch(i)` marks a
// stale one, and `load_if(stale, i)` requests it again.
template <int kTiles, typename Mismatch, typename LoadIf>
__device__ __forceinline__ void PollTiles(const Mismatch& mismatch, const LoadIf& load_if) {
  for (int retries = 0;; CountRetry(retries)) {
    uint32_t stale = 0;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) stale |= mismatch(i);
    asm volatile("" : "+r"(stale));
    if (!__any_sync(~0u, stale & 1)) break;
#pragma unroll
    for (int i = 0; i < kTiles; ++i) load_if(mismatch(i) & 1, i);
  }
}

// Gives other warps' stores time to reach L2. A load that comes too early costs a second trip.
__device__ __forceinline__ void SpinFor(unsigned cycles) {
  for (const unsigned start = clock(); unsigned(clock()) - start < cycles;) continue;
}

__device__ __forceinline__ float4 Add(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Counts `inner` up to `count`, and carries into `outer`.
__device__ __forceinline__ void Increment(int& outer, int& inner, int count) {
  if (++inner != count) return;
  inner = 0;
  ++outer;
}

// Rounds away the mantissa's bits up to number kBit. NaN and infinity stay what they are.
template <int kBit>
__device__ __forceinline__ float DropBits(float value) {
  const float leading = __uint_as_float(__float_as_uint(value) & 0xff800000);
  const float nudged = fmaf(leading, 1.0f / (1 << (23 - kBit)), value);
  return __uint_as_float(__float_as_uint(nudged) & ~((2u << kBit) - 1));
}

// The NaN that arithmetic gives has all its mantissa bits set, and so survives this.
__device__ __forceinline__ uint32_t Tagged(float value, uint32_t tag) {
  return (__float_as_uint(value) & ~1u) | tag;
}

}  // namespace seqfuse::gpu::persistent
