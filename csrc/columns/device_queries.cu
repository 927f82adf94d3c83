#include "columns/device_queries.h"
#include "common/cuda.cuh"

namespace probestore {
namespace {

constexpr int kRowsInFlight = 8, kRowsPerThread = 32;

// Counts the digit at `shift` of the rows whose higher bits equal the state's prefix. Digits ascend as keys descend.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    count_digits_kernel(const Key* scores, int64_t row_count, int shift, SelectionState* state, int64_t* has_nan) {
  __shared__ unsigned block_counts[kDigitCount];
  for (int digit = threadIdx.x; digit < kDigitCount; digit += kBlockThreads) block_counts[digit] = 0;
  __syncthreads();
  const UnsignedKey<Key> prefix = state->prefix;
  for (int64_t start = warp_index() * kWarp * kRowsInFlight + lane(); start < row_count;
       start += thread_count() * kRowsInFlight) {
    Key bits[kRowsInFlight];
#pragma unroll
    for (int item = 0; item < kRowsInFlight; ++item) bits[item] = scores[min(start + item * kWarp, row_count - 1)];
#pragma unroll
    for (int item = 0; item < kRowsInFlight; ++item) {
      const Key key = encode_key<Key>(bits[item]);
      if (key > kInfinityKey<Key>) *has_nan = 1;
      const UnsignedKey<Key> digits = (UnsignedKey<Key>(kMaxKey<Key>) - UnsignedKey<Key>(key)) >> shift;
      if (start + item * kWarp < row_count && digits >> kDigitBits == prefix) {
        atomicAdd(&block_counts[digits % kDigitCount], 1u);
      }
    }
  }
  __syncthreads();
  for (int digit = threadIdx.x; digit < kDigitCount; digit += kBlockThreads) {
    if (block_counts[digit]) atomicAdd(&state->digit_counts[digit], block_counts[digit]);
  }
}

// One block. Appends the digit that holds `rank` to the prefix and clears the counts; the last digit resets the state.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    choose_digit_kernel(int64_t rank, bool is_last, SelectionState* state, KeyCounts* result) {
  constexpr int kThreadDigits = kDigitCount / kBlockThreads;
  __shared__ unsigned thread_totals[kBlockThreads];
  const uint64_t prefix = state->prefix;
  int64_t rows_above = state->rows_above;
  unsigned counts[kThreadDigits], total = 0;
#pragma unroll
  for (int item = 0; item < kThreadDigits; ++item) {
    total += counts[item] = state->digit_counts[threadIdx.x * kThreadDigits + item];
    state->digit_counts[threadIdx.x * kThreadDigits + item] = 0;
  }
  thread_totals[threadIdx.x] = total;
  __syncthreads();
  for (unsigned thread = 0; thread < threadIdx.x; ++thread) rows_above += thread_totals[thread];
#pragma unroll
  for (int item = 0; item < kThreadDigits; rows_above += counts[item++]) {
    if (rank <= rows_above || rank > rows_above + counts[item]) continue;
    const uint64_t digits = prefix << kDigitBits | (threadIdx.x * kThreadDigits + item);
    state->prefix = is_last ? 0 : digits, state->rows_above = is_last ? 0 : rows_above;
    if (is_last) result->key = Key(UnsignedKey<Key>(kMaxKey<Key>) - digits);
  }
}

// Raises each result's row_count to the most rows that meet its rule without dividing a tie.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    find_feasible_kernel(const SortedColumn<Key> column, const ConsistencyRule* rules, KeyCounts* results,
                         int64_t rule_count) {
  for (int64_t index = 0; index < rule_count; ++index) {
    const ConsistencyRule rule = rules[index];
    unsigned best_count = 0;
#pragma unroll 4
    for (int64_t row = thread_index(); row < column.row_count; row += thread_count()) {
      const int64_t next = min(row + 1, column.row_count - 1);
      const bool ends_tie =
          (next == row) | (encode_key<Key>(column.scores[row]) != encode_key<Key>(column.scores[next]));
      if (ends_tie & ((row + 1) * rule.gain - column.error_counts[row] * rule.loss >= rule.strict))
        best_count = row + 1;
    }
    for (int distance = kWarp / 2; distance; distance /= 2) {
      best_count = max(best_count, __shfl_xor_sync(kWholeWarp, best_count, distance));
    }
    if (lane() == 0 && best_count) {
      atomicMax(reinterpret_cast<long long*>(&results[index].row_count), static_cast<long long>(best_count));
    }
  }
}

template <class Key>
__global__ void __launch_bounds__(kBlockThreads)
    count_at_kernel(const SortedColumn<Key> column, bool by_rank, KeyCounts* results, int64_t query_count,
                    int64_t* has_nan) {
  const auto get_key = [&](int64_t row) { return encode_key<Key>(column.scores[row]); };
  if (thread_index() == 0) *has_nan = max(get_key(0), get_key(column.row_count - 1)) > kInfinityKey<Key>;
  for (int64_t index = thread_index(); index < query_count; index += thread_count()) {
    int64_t count = by_rank ? results[index].row_count : 0, end = column.row_count;
    const Key key = !by_rank ? Key(results[index].key) : count ? get_key(count - 1) : kInfinityKey<Key>;
    if (by_rank && (count == 0 || count == end || get_key(count) != key)) end = count;
    while (count < end) {
      const int64_t middle = (count + end) / 2;
      if (get_key(middle) >= key) count = middle + 1;
      else end = middle;
    }
    results[index] = {key, count, column.error_counts && count ? column.error_counts[count - 1] : 0};
  }
}

}  // namespace

template <class Key>
void select_key_cuda(const Key* scores, int64_t row_count, int64_t rank, SelectionState* state, KeyCounts* result,
                     int64_t* has_nan, uintptr_t stream) {
  for (int shift = (8 * sizeof(Key) - 1) / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
    launch(count_digits_kernel<Key>, row_count / kRowsPerThread + 1, stream, scores, row_count, shift, state, has_nan);
    launch(choose_digit_kernel<Key>, 1, stream, rank, shift == 0, state, result);
  }
}

template <class Key>
void answer_queries_cuda(const SortedColumn<Key>& column, QueryKind kind, const ConsistencyRule* rules,
                         KeyCounts* results, int64_t query_count, int64_t* has_nan, uintptr_t stream) {
  if (kind == QueryKind::rule) {
    launch(find_feasible_kernel<Key>, column.row_count / 4 + 1, stream, column, rules, results, query_count);
  }
  launch(count_at_kernel<Key>, query_count, stream, column, kind != QueryKind::threshold, results, query_count,
         has_nan);
}

#define PS_INSTANTIATE(Key)                                                                                           \
  template void select_key_cuda(const Key*, int64_t, int64_t, SelectionState*, KeyCounts*, int64_t*, uintptr_t);      \
  template void answer_queries_cuda(const SortedColumn<Key>&, QueryKind, const ConsistencyRule*, KeyCounts*, int64_t, \
                                    int64_t*, uintptr_t);
PS_INSTANTIATE(int32_t)
PS_INSTANTIATE(int64_t)

}  // namespace probestore
