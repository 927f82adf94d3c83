// A warp scores a few rows against a few weight rows at a time. Each lane sums every 32nd group of four columns, and
// the lanes are added in a fixed order, so here too a score depends on its own row and probe alone.
#include <cuda_fp16.h>

#include "common/cuda.cuh"
#include "score/decision.h"
#include "score/score.h"

namespace probestore {
namespace {

constexpr int kRows = 4, kColumns = 4;
constexpr int64_t kMinUnslicedRows = 4096, kSliceWeights = 8;

template <class T>
struct alignas(kColumns * sizeof(T)) Columns {
  T values[kColumns];
};

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(BFloat16 value) { return __uint_as_float(unsigned{value.bits} << 16); }
__device__ inline float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

// Four columns, in one load if every row is aligned and whole, and otherwise one by one with zeros past the end.
template <bool Aligned, class T>
__device__ inline Columns<T> load(const T* row, int64_t column, int64_t width) {
  if constexpr (Aligned) {
    return *reinterpret_cast<const Columns<T>*>(row + column);
  } else {
    Columns<T> loaded{};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      if (column + c < width) loaded.values[c] = row[column + c];
    }
    return loaded;
  }
}

// Adds up each of Count sums over the warp, and returns number lane / (32 / Count). At each step a lane gives away
// half of its sums, which takes about one shuffle for each sum instead of five.
template <int Count, int Distance = kWarp / 2>
__device__ inline float add_lanes(float* sums) {
  if constexpr (Distance == 0) {
    return sums[0];
  } else {
    const bool upper = lane() & Distance;
#pragma unroll
    for (int i = 0; i < (Count + 1) / 2; ++i) {
      const float low = sums[i], high = sums[i + Count / 2];
      sums[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, Distance);
    }
    return add_lanes<(Count + 1) / 2, Distance / 2>(sums);
  }
}

// Returns the product of row r and weight row `first + w`, in the lanes where lane / (32 / (kRows * W)) is r * W + w.
template <int W, bool Aligned, class T>
__device__ inline float tile(const ScoreJob& job, const T* const (&rows)[kRows], int64_t first) {
  const float* weights[W];
#pragma unroll
  for (int w = 0; w < W; ++w) weights[w] = job.weights + min(first + w, job.n_weights - 1) * job.weight_stride;
  float sums[kRows * W] = {};
#pragma unroll(Aligned&& W <= 2 ? 4 : Aligned ? 2 : 1)
  for (int64_t column = lane() * kColumns; column < job.width; column += kWarp * kColumns) {
    Columns<T> acts[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) acts[r] = load<Aligned>(rows[r], column, job.width);
#pragma unroll
    for (int w = 0; w < W; ++w) {
      const Columns<float> weight = load<Aligned>(weights[w], column, job.width);
#pragma unroll
      for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i % kRows, c = i / kRows;
        sums[r * W + w] = fmaf(widen(acts[r].values[c]), weight.values[c], sums[r * W + w]);
      }
    }
  }
  return add_lanes<kRows * W>(sums);
}

template <class T, int W, bool Aligned>
__global__ void __launch_bounds__(kBlockThreads) score_kernel(const ScoreJob job, int64_t task_weights) {
  constexpr int kRowLanes = kWarp / kRows, kSumLanes = kRowLanes / W;
  const int64_t row_tiles = (job.n_rows + kRows - 1) / kRows;
  for (int64_t task = warp_index();; task += warp_count()) {
    const int64_t slice = task < row_tiles ? 0 : task / row_tiles, start = (task - slice * row_tiles) * kRows;
    const int64_t first_weight = slice * task_weights, end_weight = min(first_weight + task_weights, job.n_weights);
    if (first_weight >= job.n_weights) break;
    const T* rows[kRows];  // Those past the end repeat the last, and are not written.
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int64_t index = min(start + r, job.n_rows - 1);
      rows[r] = static_cast<const T*>(job.acts) + (job.rows ? job.rows[index] : index) * job.row_stride;
    }
    const int64_t row = start + lane() / kRowLanes;
    const int lane_in_row = lane() % kRowLanes;
    Decision decision(job.group);
    int64_t probe_index = 0, remaining_logits = job.group;  // probes, and logits of the current one
    for (int64_t first = first_weight; first < end_weight; first += W) {
      const int64_t weight = first + lane_in_row / kSumLanes;
      const float logit = tile<W, Aligned>(job, rows, first) + job.bias[min(weight, job.n_weights - 1)];
      if (job.logits) {
        if (row < job.n_rows && weight < job.n_weights && lane_in_row % kSumLanes == 0) {
          job.logits[row * job.n_weights + weight] = logit;
        }
        continue;
      }
      for (int w = 0; w < W && first + w < job.n_weights; ++w) {
        decision.add(__shfl_sync(kWholeWarp, logit, lane() - lane_in_row + w * kSumLanes));
        if (--remaining_logits) continue;
        if (row < job.n_rows && lane_in_row == 0) {
          const int64_t cell = row * (job.n_weights / job.group) + probe_index;
          job.classes[cell] = decision.best_class(), job.margins[cell] = decision.margin();
        }
        decision = Decision(job.group), remaining_logits = job.group, ++probe_index;
      }
    }
  }
}

template <class T>
bool aligned(const T* rows, int64_t stride) {
  return reinterpret_cast<uintptr_t>(rows) % sizeof(Columns<T>) == 0 && stride % kColumns == 0;
}

template <class T>
void launch_for(const ScoreJob& job, uintptr_t stream) {
  const bool is_aligned = job.width % kColumns == 0 && aligned(static_cast<const T*>(job.acts), job.row_stride) &&
                          aligned(job.weights, job.weight_stride);
  const auto kernel = !is_aligned         ? score_kernel<T, 4, false>
                      : job.n_weights < 2 ? score_kernel<T, 1, true>
                      : job.n_weights < 5 ? score_kernel<T, 4, true>
                                          : score_kernel<T, 8, true>;
  if (job.n_rows == 0 || job.n_weights == 0) return;
  // Few rows would leave most of the device idle, so their logits are divided among warps by weight row too.
  const int64_t task_weights = job.logits && job.n_rows < kMinUnslicedRows ? kSliceWeights : job.n_weights;
  const int64_t slices = (job.n_weights + task_weights - 1) / task_weights;
  launch(kernel, (job.n_rows + kRows - 1) / kRows * slices * kWarp, stream, job, task_weights);
}

}  // namespace

void score_cuda(const ScoreJob& job, uintptr_t stream) {
  if (job.dtype == DType::bfloat16) launch_for<BFloat16>(job, stream);
  else if (job.dtype == DType::float16) launch_for<Float16>(job, stream);
  else launch_for<float>(job, stream);
}

}  // namespace probestore
