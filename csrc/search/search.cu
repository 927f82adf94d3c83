// A warp takes a run of rows at a time, so that its lanes can pool their atomic operations.
#include "common/cuda.cuh"
#include "search/search.h"

namespace probestore {
namespace {

using Count = unsigned long long;

constexpr int kItems = 8, kRun = kWarp * kItems;  // rows in flight for each lane, and for each warp
constexpr int kSharedCells = 2048;

template <class Key>
struct Run {
  Key keys[kItems];
  int cells[kItems];  // twice the bin, plus 1 for a wrong row; -1 past the end

  __device__ Run(const Pass<Key>& pass, int64_t start) {
    int32_t rules[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int64_t row = min(start + i * kWarp + lane(), pass.n_rows - 1);
      keys[i] = encode_key<Key>(pass.scores[row]);
      cells[i] = pass.correct && !pass.correct[row];
      rules[i] = pass.bin_layout.rules[0];
    }
    for (int e = 1; e < pass.bin_layout.n_edges; ++e) {
#pragma unroll
      for (int i = 0; i < kItems; ++i)
        rules[i] = keys[i] >= pass.bin_layout.edges[e] ? pass.bin_layout.rules[e] : rules[i];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      cells[i] = start + i * kWarp + lane() < pass.n_rows ? cells[i] + 2 * get_bin<Key>(keys[i], rules[i]) : -1;
    }
  }
};

// Few bins would make every block queue at the same counters, so those are counted in shared memory first.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    histogram_kernel(const __grid_constant__ Pass<Key> pass, Count* counts) {
  __shared__ unsigned local[kSharedCells];
  const int local_cells = 2 * pass.bin_layout.n_bins <= kSharedCells ? 2 * pass.bin_layout.n_bins : 0;
  for (int cell = threadIdx.x; cell < local_cells; cell += kBlockThreads) local[cell] = 0;
  __syncthreads();
  for (int64_t start = warp_index() * kRun; start < pass.n_rows; start += warp_count() * kRun) {
    const Run<Key> run(pass, start);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int cell = run.cells[i];
      const unsigned matching_lanes = __match_any_sync(kWholeWarp, cell);
      if (cell < 0 || lane() != __ffs(matching_lanes) - 1) continue;
      if (local_cells) atomicAdd(&local[cell], static_cast<unsigned>(__popc(matching_lanes)));
      else atomicAdd(&counts[cell], static_cast<Count>(__popc(matching_lanes)));
    }
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < local_cells; cell += kBlockThreads) {
    if (local[cell]) atomicAdd(&counts[cell], Count{local[cell]});
  }
}

// Appends the warp's chosen keys, with one reservation for all of them.
template <class Key>
__device__ inline void append(const Run<Key>& run, const bool (&is_chosen)[kItems], Key* to, int64_t capacity,
                              Count* used) {
  unsigned votes[kItems];
  Count total = 0, offset = 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) total += __popc(votes[i] = __ballot_sync(kWholeWarp, is_chosen[i]));
  if (total == 0) return;
  if (lane() == 0) offset = atomicAdd(used, total);
  offset = __shfl_sync(kWholeWarp, offset, 0);
  if (offset + total > static_cast<Count>(capacity)) return;
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (is_chosen[i]) to[offset + __popc(votes[i] & ((1u << lane()) - 1))] = run.keys[i];
    offset += __popc(votes[i]);
  }
}

template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    gather_kernel(const __grid_constant__ Pass<Key> pass, const uint8_t* is_selected, GatheredKeys<Key> capacity,
                  Count* gathered) {
  for (int64_t start = warp_index() * kRun; start < pass.n_rows; start += warp_count() * kRun) {
    const Run<Key> run(pass, start);
    bool is_chosen[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) is_chosen[i] = run.cells[i] >= 0 && is_selected[run.cells[i] / 2];
    append(run, is_chosen, capacity.keys, capacity.n_keys, &gathered[0]);
    if (!pass.correct) continue;
#pragma unroll
    for (int i = 0; i < kItems; ++i) is_chosen[i] = is_chosen[i] && run.cells[i] % 2;
    append(run, is_chosen, capacity.wrong, capacity.n_wrong, &gathered[1]);
  }
}

}  // namespace

template <class Key>
void compute_histogram_cuda(const Pass<Key>& pass, int64_t* counts, uintptr_t stream) {
  launch(histogram_kernel<Key>, (pass.n_rows + kItems - 1) / kItems, stream, pass, reinterpret_cast<Count*>(counts));
}

template <class Key>
void gather_bins_cuda(const Pass<Key>& pass, const uint8_t* is_selected, const GatheredKeys<Key>& capacity,
                      int64_t* gathered, uintptr_t stream) {
  const int64_t tasks = (pass.n_rows + kItems - 1) / kItems;
  launch(gather_kernel<Key>, tasks, stream, pass, is_selected, capacity, reinterpret_cast<Count*>(gathered));
}

template void compute_histogram_cuda(const Pass<int32_t>&, int64_t*, uintptr_t);
template void compute_histogram_cuda(const Pass<int64_t>&, int64_t*, uintptr_t);
template void gather_bins_cuda(const Pass<int32_t>&, const uint8_t*, const GatheredKeys<int32_t>&, int64_t*, uintptr_t);
template void gather_bins_cuda(const Pass<int64_t>&, const uint8_t*, const GatheredKeys<int64_t>&, int64_t*, uintptr_t);

}  // namespace probestore
