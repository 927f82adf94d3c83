// As much of CUDA as our kernels use, on CPU threads: one for each thread of a block, and one block at a time.
// Lanes meet only in the *_sync functions, so a kernel that leaves a lane out of one hangs, and the test times out.
#pragma once

#include <algorithm>
#include <atomic>
#include <barrier>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(threads)

using std::max, std::min;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
inline thread_local dim3 threadIdx, blockIdx, gridDim;

namespace shim {

struct Warp {
  std::barrier<> barrier{32};
  uint64_t slots[2][32];  // They alternate, so a fast lane cannot overwrite what a slow one has yet to read.
};
inline thread_local std::barrier<>* block;
inline thread_local Warp* warp;
inline thread_local int buffer_index;

// Every lane's value, once all have given theirs.
template <class T>
const uint64_t* exchange(T value) {
  uint64_t* slots = warp->slots[buffer_index ^= 1];
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  slots[threadIdx.x % 32] = bits;
  warp->barrier.arrive_and_wait();
  return slots;
}

inline unsigned find_matching_lanes(const uint64_t* slots, uint64_t value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned{slots[lane] == value} << lane;
  return lanes;
}

}  // namespace shim

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  std::memcpy(&value, shim::exchange(value) + lane % 32, sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}
inline unsigned __ballot_sync(unsigned, bool vote) { return shim::find_matching_lanes(shim::exchange(vote), 1); }
inline unsigned __match_any_sync(unsigned, unsigned value) {
  return shim::find_matching_lanes(shim::exchange(value), value);
}
inline void __syncthreads() { shim::block->arrive_and_wait(); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
template <class T>
T atomicAdd(T* to, T value) {
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

inline void atomicMax(long long* target, long long value) {
  std::atomic_ref<long long> current(*target);
  for (long long expected = current; expected < value && !current.compare_exchange_weak(expected, value);) continue;
}

enum cudaError_t { cudaSuccess };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerMultiProcessor };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

// A device so small that a few dozen rows make the kernels loop.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrMultiProcessorCount ? 2 : 128, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  std::barrier<> block(config->blockDim.x);
  std::vector<shim::Warp> warps(config->blockDim.x / 32);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < config->blockDim.x; ++thread) {
    threads.emplace_back([&, thread] {
      threadIdx = dim3(thread), gridDim = config->gridDim;
      shim::block = &block, shim::warp = &warps[thread / 32];
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        kernel(arguments...);
        block.arrive_and_wait();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return cudaSuccess;
}
