// One column on a GPU: radix selection for a few order statistics, and otherwise CUB's sort with a one-byte payload.
#include <thrust/iterator/transform_iterator.h>

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <vector>

#include "columns/device_queries.h"
#include "common/cuda.cuh"

namespace probestore {
namespace {

constexpr int64_t kMaxSelectedQueries = 3, kMinSelectedRows = 4096;

struct IsWrong {
  __host__ __device__ int32_t operator()(uint8_t correct) const { return !correct; }
};

// The layout of the device memory for one job. With a null base, only `byte_count` is meaningful.
template <class Key>
struct Workspace {
  Workspace(const SearchJob<Key>& job, void* base) : job(job), base(reinterpret_cast<uintptr_t>(base)) {
    is_selection = job.kind == QueryKind::select && job.query_count <= kMaxSelectedQueries &&
                   job.row_count >= kMinSelectedRows * job.query_count;
    results = allocate<KeyCounts>(2 * job.query_count + 1);
    if (is_selection) {
      state = allocate<SelectionState>(1);
      return;
    }
    scores = allocate<Score<Key>>(job.row_count);
    if (job.correct.data) correct = allocate<uint8_t>(job.row_count), error_counts = allocate<int32_t>(job.row_count);
    cub_bytes = sort(nullptr);
    cub_storage = allocate<char>(cub_bytes);
  }

  template <class T>
  T* allocate(int64_t count) {
    T* start = reinterpret_cast<T*>(base + byte_count);
    byte_count += (count * sizeof(T) + 255) / 256 * 256;
    return start;
  }

  // Returns the bytes of `cub_storage` that it needs, and does nothing else while that is null.
  size_t sort(cudaStream_t stream) const {
    using Sort = cub::DeviceRadixSort;
    const auto* input = reinterpret_cast<const Score<Key>*>(job.scores.data);
    const int count = job.row_count, bits = 8 * sizeof(Key);
    size_t sort_bytes = cub_bytes, scan_bytes = cub_bytes;
    if (!job.correct.data) {
      check(Sort::SortKeysDescending(cub_storage, sort_bytes, input, scores, count, 0, bits, stream));
      return sort_bytes;
    }
    check(Sort::SortPairsDescending(cub_storage, sort_bytes, input, scores, job.correct.data, correct, count, 0, bits,
                                    stream));
    const auto is_wrong = thrust::make_transform_iterator(correct, IsWrong{});
    check(cub::DeviceScan::InclusiveSum(cub_storage, scan_bytes, is_wrong, error_counts, count, stream));
    return std::max(sort_bytes, scan_bytes);
  }

  const SearchJob<Key>& job;
  uintptr_t base;
  size_t byte_count = 0, cub_bytes = 0;
  bool is_selection;
  KeyCounts* results;  // the results, then one whose key is the NaN flag, then the rules
  SelectionState* state = nullptr;
  Score<Key>* scores = nullptr;
  uint8_t* correct = nullptr;
  int32_t* error_counts = nullptr;
  void* cub_storage = nullptr;
};

}  // namespace

template <class Key>
size_t get_workspace_bytes(const SearchJob<Key>& job) {
  return Workspace<Key>(job, nullptr).byte_count;
}

template <class Key>
bool search_column_cuda(const SearchJob<Key>& job, void* memory, uintptr_t stream_handle) {
  const auto stream = reinterpret_cast<cudaStream_t>(stream_handle);
  const Workspace<Key> workspace(job, memory);
  const int64_t count = job.query_count;
  int64_t* has_nan = &workspace.results[count].key;
  std::vector<KeyCounts> host(job.kind == QueryKind::rule ? 2 * count + 1 : count + 1);
  if (workspace.is_selection) {
    check(cudaMemsetAsync(memory, 0, workspace.byte_count, stream));
    for (int64_t index = 0; index < count; ++index) {  // Rank 0 still looks for NaN.
      select_key_cuda(job.scores.data, job.row_count, std::max<int64_t>(job.queries.data[index], 1), workspace.state,
                      workspace.results + index, has_nan, stream_handle);
    }
  } else {
    for (int64_t index = 0; index < count; ++index) {
      const int64_t* query = job.queries.data + index * job.queries.row_stride;
      if (job.kind == QueryKind::rule) host[count + 1 + index] = {query[0], query[1], query[2]};
      else (job.kind == QueryKind::threshold ? host[index].key : host[index].row_count) = *query;
    }
    check(cudaMemcpyAsync(workspace.results, host.data(), host.size() * sizeof(KeyCounts), cudaMemcpyHostToDevice,
                          stream));
    workspace.sort(stream);
    const SortedColumn<Key> column{reinterpret_cast<Key*>(workspace.scores), workspace.error_counts, job.row_count};
    const auto* rules = reinterpret_cast<const ConsistencyRule*>(workspace.results + count + 1);
    answer_queries_cuda(column, job.kind, rules, workspace.results, count, has_nan, stream_handle);
  }
  check(
      cudaMemcpyAsync(host.data(), workspace.results, (count + 1) * sizeof(KeyCounts), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  for (int64_t index = 0; index < count; ++index) {
    const bool is_rank_zero = workspace.is_selection && job.queries.data[index] == 0;
    job.results[index] = widen_key<Key>(is_rank_zero ? kInfinityKey<Key> : host[index].key);
    job.results[count + index] = host[index].row_count, job.results[2 * count + index] = host[index].error_count;
  }
  return !host[count].key;
}

template size_t get_workspace_bytes(const SearchJob<int32_t>&);
template size_t get_workspace_bytes(const SearchJob<int64_t>&);
template bool search_column_cuda(const SearchJob<int32_t>&, void*, uintptr_t);
template bool search_column_cuda(const SearchJob<int64_t>&, void*, uintptr_t);

}  // namespace probestore
