#pragma once

// Marks what libseqfuse.so exports to the hosts; everything else is hidden.
#define SEQFUSE_API __attribute__((visibility("default")))

#ifdef __CUDACC__
#define SEQFUSE_HOST_DEVICE __host__ __device__ __forceinline__
#else
// Not `always_inline`, at which the `flatten` of SEQFUSE_VECTORISED would stop.
#define SEQFUSE_HOST_DEVICE inline
#endif

// Lets the CPU add a loop's terms to `sum` in vectors.
#ifdef __CUDACC__
#define SEQFUSE_SIMD_SUM(sum)
#else
#define SEQFUSE_PRAGMA(text) _Pragma(#text)
#define SEQFUSE_SIMD_SUM(sum) SEQFUSE_PRAGMA(omp simd reduction(+ : sum))
#endif

#ifdef __CUDA_ARCH__
#define SEQFUSE_UNROLL _Pragma("unroll")
#define SEQFUSE_ROLLED _Pragma("unroll 1")
#else
#define SEQFUSE_ROLLED
#define SEQFUSE_UNROLL
#endif

// Defines an op's kernel as `Run(context, Describe(context, args, outs))`, for families whose ops
// reduce to one problem.
#define SEQFUSE_DEFINE_KERNEL(Op, Run, Describe)                                  \
  void Op##Kernel(Context& context, const Op##Args& args, const Op##Outs& outs) { \
    Run(context, Describe(context, args, outs));                                  \
  }

// The same for an op and its backward op.
#define SEQFUSE_DEFINE_KERNELS(Op, Run, Describe) \
  SEQFUSE_DEFINE_KERNEL(Op, Run, Describe)        \
  SEQFUSE_DEFINE_KERNEL(Op##Grad, Run, Describe)
