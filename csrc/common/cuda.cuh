// What the CUDA kernels share. They run on the current device, which the caller has set.
#pragma once

#include <cuda_runtime.h>
#include <stdint.h>

#include "common/errors.h"

namespace probestore {

constexpr int kWarp = 32, kBlockThreads = 128;
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw CudaFailure(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

// Enough blocks to give each task a thread, or to fill the device: kernels loop over what is left.
inline unsigned get_block_count(int64_t tasks) {
  int device, processors, threads;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, device));
  const int64_t required_blocks = (tasks + kBlockThreads - 1) / kBlockThreads,
                resident_blocks = processors * threads / kBlockThreads;
  return static_cast<unsigned>(required_blocks < resident_blocks ? required_blocks : resident_blocks);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t tasks, uintptr_t stream, const Arguments&... arguments) {
  if (tasks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(get_block_count(tasks)), config.blockDim = dim3(kBlockThreads);
  config.stream = reinterpret_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ inline int lane() { return threadIdx.x % kWarp; }
__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * kBlockThreads; }
__device__ inline int64_t warp_index() { return thread_index() / kWarp; }
__device__ inline int64_t warp_count() { return int64_t{gridDim.x} * (kBlockThreads / kWarp); }

}  // namespace probestore
