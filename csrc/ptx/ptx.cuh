// Everything that only a GPU can do. No other folder holds asm or a CUDA built-in, so that a host
// implementation of this one header runs the kernels unchanged.
#pragma once

#include <types.cuh>

#define DG_DEVICE __device__ __forceinline__
#define DG_KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define DG_PARAMETER const __grid_constant__
#define DG_UNROLL _Pragma("unroll")
#define DG_NO_UNROLL _Pragma("unroll 1")

#include <ptx/thread.cuh>
#include <ptx/number.cuh>
#include <ptx/memory.cuh>
#include <ptx/mbarrier.cuh>
#include <ptx/tma.cuh>
#include <ptx/wgmma.cuh>
