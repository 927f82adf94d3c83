// The kernels behind search_column_cuda that need no CUB. Every pointer is to device memory.
#pragma once

#include "columns/columns.h"

namespace probestore {

constexpr int kDigitBits = 11, kDigitCount = 1 << kDigitBits;

// Zero before the first selection.
struct SelectionState {
  uint64_t prefix;
  int64_t rows_above;
  unsigned digit_counts[kDigitCount];
};

// Radix selection: sets result->key to the key at `rank` (from 1) from the top, and *has_nan to 1 if a score is NaN.
template <class Key>
void select_key_cuda(const Key* scores, int64_t row_count, int64_t rank, SelectionState* state, KeyCounts* result,
                     int64_t* has_nan, uintptr_t stream);

template <class Key>
struct SortedColumn {
  const Key* scores;            // their bits, in descending order, with any NaN at either end
  const int32_t* error_counts;  // inclusive prefix sums of the wrong rows, or null
  int64_t row_count;
};

// On entry each result holds its query: a rank in `row_count`, a threshold in `key`, or 0 rows for each of `rules`.
template <class Key>
void answer_queries_cuda(const SortedColumn<Key>& column, QueryKind kind, const ConsistencyRule* rules,
                         KeyCounts* results, int64_t query_count, int64_t* has_nan, uintptr_t stream);

}  // namespace probestore
