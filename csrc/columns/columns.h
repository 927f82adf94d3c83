// Exact searches over columns of scores that are in one process's memory, each planned and answered in one call.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/dispatch.h"
#include "search/keys.h"

namespace probestore {

// Mirrors probestore.kernels.queries.QueryKind, which documents each kind.
enum class QueryKind { select, rank, threshold, rule };

template <class T>
struct StridedMatrix {
  const T* data;
  int64_t row_stride, column_stride;  // in elements
};

template <class Key>
struct SearchJob {
  StridedMatrix<Key> scores;       // their bits
  StridedMatrix<uint8_t> correct;  // null data counts every row as correct
  int64_t row_count, column_count;
  QueryKind kind;
  StridedMatrix<int64_t> queries;  // A row is a rank, a key for each column, or (gain, loss, strict).
  int64_t query_count;
  int64_t* results;  // [3, query_count, column_count]: the float64 threshold's bits, the rows and the errors
};

// A threshold's key, the rows at or above it, and the wrong rows among them.
struct KeyCounts {
  int64_t key, row_count, error_count;
};

// Met where row_count * gain - error_count * loss >= strict.
struct ConsistencyRule {
  int64_t gain, loss, strict;
};

constexpr int64_t kMaxSearchRows = INT32_MAX;

// Each returns false if a score is NaN. Queries and results are in host memory.
template <class Key>
bool search_columns_cpu(const SearchJob<Key>& job, int threads);
// One contiguous column with at least one row and one query. It synchronizes the stream.
template <class Key>
bool search_column_cuda(const SearchJob<Key>& job, void* workspace, uintptr_t stream);
template <class Key>
size_t get_workspace_bytes(const SearchJob<Key>& job);

// Assigns scores to bins in descending order. Any monotonic map gives exact answers: an uneven one only costs time.
template <class Key>
struct BinMap {
  int32_t bin_count;
  Score<Key> max_score, scale;  // The bin is (max_score - score) * scale,
  Key min_key, max_key;         // or, where scale is 0, (max_key - key) >> shift.
  int shift;
};

struct FilterCounts {
  int64_t above_count, inside_count;
  bool has_nan;
};

template <class Key>
struct KeyRange {
  Key low, high;
};

constexpr int kLeafRows = 16;

// For each of a few rows, in their own order: its key, and 256 * the rows + the errors at or above that key.
template <class Key>
struct Leaf {
  Key keys[kLeafRows], packed_counts[kLeafRows];
};

constexpr int kFilterPadding = 16;  // elements that a filter may write past its last result

// Writes twice each row's bin, plus 1 for a wrong row. Returns false if a score is NaN.
PS_DECLARE(template <class Key> bool compute_cells(const Key* scores, const uint8_t* correct, int64_t row_count,
                                                   const BinMap<Key>& map, int32_t* cells))
// Reads kLeafRows scores, whatever `row_count` is. The counts past `row_count` are 0.
PS_DECLARE(template <class Key>
           void count_leaf(const Key* scores, const uint8_t* correct, int row_count, Leaf<Key>& leaf))
// The index of the row with the fewest rows at or above it, of those that have at least `rank`.
PS_DECLARE(template <class Key> int find_leaf_rank(const Leaf<Key>& leaf, int rank))
// Both ends are the key of NaN if there is one.
PS_DECLARE(template <class Key> KeyRange<Key> find_key_range(const Key* scores, int64_t row_count))
// Writes the indices of the cells in [low, high], and returns their number.
PS_DECLARE(int filter_cells(const int32_t* cells, int count, int32_t low, int32_t high, int32_t* indices))
// Copies the scores whose keys are in [low, high]. If low equals high it only counts them, since ties may be most rows.
PS_DECLARE(template <class Key>
           FilterCounts filter_scores(const Key* scores, int64_t row_count, Key low, Key high, Key* inside))

}  // namespace probestore
