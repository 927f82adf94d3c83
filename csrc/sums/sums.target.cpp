#include "sums/sums.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kRows = 16, kVectors = 2, kStep = kVectors * kLanes;
constexpr int kTileSums = (kRegisters - 2 * kVectors - 1) / kVectors;

// A few rows, which pass through the cache together. Those past the end have no weight.
template <class T>
struct Group {
  const T *rows[kRows], *next[kRows];
  int64_t first, count;
};

template <int S, class T>
void add_group(const SumJob& job, const Group<T>& group, int64_t sum, int64_t sums, int64_t column, int64_t end,
               float* out) {
  if constexpr (S > 1) {
    if (sums < S) return add_group<S - 1>(job, group, sum, sums, column, end, out);
  }
  float weights[kRows][S] = {};
  for (int s = 0; s < S; ++s) {
    for (int r = 0; r < group.count; ++r) weights[r][s] = job.weights[(sum + s) * job.n_rows + group.first + r];
  }
  const int64_t width = job.width;
  out += sum * width;
  const int64_t first_column = column, steps = (end - column) / kStep;
  for (int64_t done = 0; column + kStep <= end; column += kStep, done += kRows) {
    // The next group is fetched in order, which memory serves fastest.
    const T* ahead = group.next[done / steps] + first_column + done % steps * kStep;
    Floats totals[S][kVectors], center[kVectors];
    PS_UNROLL for (int v = 0; v < kVectors; ++v) {
      center[v] = load(job.center + column + v * kLanes);
      PS_UNROLL for (int s = 0; s < S; ++s) totals[s][v] = load(out + s * width + column + v * kLanes);
    }
    _Pragma("GCC unroll 2") for (int r = 0; r < kRows; ++r) {
      __builtin_prefetch(ahead + r * kStep, 0, 2);
      Floats acts[kVectors];
      PS_UNROLL for (int v = 0; v < kVectors; ++v) acts[v] = load(group.rows[r] + column + v * kLanes) - center[v];
      PS_UNROLL for (int s = 0; s < S; ++s) {
        const Floats weight = broadcast(weights[r][s]);
        PS_UNROLL for (int v = 0; v < kVectors; ++v) totals[s][v] = multiply_add(weight, acts[v], totals[s][v]);
      }
    }
    PS_UNROLL for (int s = 0; s < S; ++s) PS_UNROLL for (int v = 0; v < kVectors; ++v)
        store(out + s * width + column + v * kLanes, totals[s][v]);
  }
  for (; column < end; column += kLanes) {
    const int count = min<int64_t>(kLanes, end - column);
    Floats totals[S] = {};
    for (int r = 0; r < group.count; ++r) {
      const Floats acts = load_first(group.rows[r] + column, count) - load_first(job.center + column, count);
      for (int s = 0; s < S; ++s) totals[s] += weights[r][s] * acts;
    }
    for (int s = 0; s < S; ++s) {
      for (int lane = 0; lane < count; ++lane) out[s * width + column + lane] += totals[s][lane];
    }
  }
}

template <class T>
void add_rows(const SumJob& job, int64_t row, int64_t end_row, int64_t column, int64_t end, float* out) {
  const auto locate_rows = [&](int64_t index) {
    index = min(index, end_row - 1);
    return static_cast<const T*>(job.acts) + (job.rows ? job.rows[index] : index) * job.row_stride;
  };
  for (; row < end_row; row += kRows) {
    Group<T> group;
    group.first = row, group.count = min<int64_t>(kRows, end_row - row);
    for (int r = 0; r < kRows; ++r) group.rows[r] = locate_rows(row + r), group.next[r] = locate_rows(row + kRows + r);
    for (int64_t sum = 0; sum < job.n_sums; sum += kTileSums) {
      add_group<kTileSums>(job, group, sum, job.n_sums - sum, column, end, out);
    }
  }
}

}  // namespace

void sum_block(const SumJob& job, int64_t row, int64_t end_row, int64_t column, int64_t end, float* out) {
  if (job.dtype == DType::bfloat16) add_rows<BFloat16>(job, row, end_row, column, end, out);
  else if (job.dtype == DType::float16) add_rows<Float16>(job, row, end_row, column, end, out);
  else add_rows<float>(job, row, end_row, column, end, out);
}

}  // namespace probestore::PS_TARGET
