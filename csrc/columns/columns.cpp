// Divides the columns among threads, which copy strided ones a cache line's width at a time.
#include "columns/columns.h"

#include <numeric>
#include <vector>

#include "columns/searcher.h"
#include "common/parallel.h"

namespace probestore {
namespace {

constexpr int64_t kMaxGroupColumns = 16, kMaxGroupScores = 1 << 22, kMinThreadedScores = 1 << 15;
constexpr int64_t kMaxFilteredQueries = 3;  // For more ranks than this, one histogram beats a filter for each.

// Columns [first, first + count), each contiguous. They are copied into `buffer` only if they are strided.
template <class T>
StridedMatrix<T> make_contiguous(StridedMatrix<T> matrix, int64_t row_count, int64_t first, int64_t count,
                                 Buffer<T>& buffer) {
  constexpr int kTileRows = 8, kPrefetchRows = 32;
  if (!matrix.data) return matrix;
  const auto [_, row_stride, column_stride] = matrix;
  const T* source = matrix.data + first * column_stride;
  if (row_stride == 1) return {source, 1, column_stride};
  if (column_stride == 0) count = 1;
  const int64_t stride = row_count / 128 * 128 + 144;  // No two columns start in the same cache set.
  T* __restrict copy = buffer.reserve(count * stride);
  int64_t row = 0;
  for (; row + kTileRows <= row_count; row += kTileRows) {
    for (int offset = 0; offset < kTileRows && row + kPrefetchRows + kTileRows <= row_count; ++offset) {
      const T* upcoming = source + (row + kPrefetchRows + offset) * row_stride;
      __builtin_prefetch(upcoming), __builtin_prefetch(upcoming + (count - 1) * column_stride);
    }
    for (int64_t column = 0; column < count; ++column) {
      const T* tile = source + row * row_stride + column * column_stride;
      for (int offset = 0; offset < kTileRows; ++offset)
        copy[column * stride + row + offset] = tile[offset * row_stride];
    }
  }
  for (; row < row_count; ++row) {
    for (int64_t column = 0; column < count; ++column) {
      copy[column * stride + row] = source[row * row_stride + column * column_stride];
    }
  }
  return {copy, 1, column_stride ? stride : 0};
}

template <class Key>
class Worker {
 public:
  bool has_nan() const { return searcher_.has_nan(); }

  void search_group(const SearchJob<Key>& job, int64_t first, int64_t count) {
    const auto scores = make_contiguous(job.scores, job.row_count, first, count, scores_);
    const auto correct = make_contiguous(job.correct, job.row_count, first, count, correct_);
    const int64_t plane_size = job.query_count * job.column_count;
    for (int64_t offset = 0; offset < count && !has_nan(); ++offset) {
      const uint8_t* flags = correct.data ? correct.data + offset * correct.column_stride : nullptr;
      search_column(job, first + offset, {scores.data + offset * scores.column_stride, flags, job.row_count, 0, 0});
      for (int64_t index = 0; index < job.query_count; ++index) {
        int64_t* result = job.results + order_[index] * job.column_count + first + offset;
        result[0] = widen_key<Key>(counts_[index].key);
        result[plane_size] = counts_[index].row_count, result[2 * plane_size] = counts_[index].error_count;
      }
    }
  }

 private:
  // Fills counts_[index] with the answer to query order_[index].
  void search_column(const SearchJob<Key>& job, int64_t column, const RowRange<Key>& range) {
    const bool by_rank = job.kind != QueryKind::threshold;
    const auto get_query = [&](int64_t index) {
      return job.queries.data[index * job.queries.row_stride + column * job.queries.column_stride];
    };
    if (order_.empty() || job.queries.column_stride) {
      order_.resize(job.query_count);
      std::iota(order_.begin(), order_.end(), 0);
      const auto precedes = [&](int64_t a, int64_t b) {
        return by_rank ? get_query(a) < get_query(b) : get_query(a) > get_query(b);
      };
      if (job.kind != QueryKind::rule && !std::is_sorted(order_.begin(), order_.end(), precedes)) {
        std::sort(order_.begin(), order_.end(), precedes);
      }
    }
    counts_.assign(job.query_count, {kInfinityKey<Key>, 0, 0});
    if (job.kind == QueryKind::rule) {
      const auto* rules = reinterpret_cast<const ConsistencyRule*>(job.queries.data);
      return searcher_.find_lowest(range, rules, counts_.data(), job.query_count);
    }
    int64_t first = 0;  // Rank 0 keeps the key of infinity.
    while (by_rank && first < job.query_count && get_query(order_[first]) == 0) ++first;
    const int64_t count = job.query_count - first;
    const bool is_filtered = job.kind == QueryKind::select && 0 < count && count <= kMaxFilteredQueries;
    for (int64_t index = first; index < job.query_count && !has_nan(); ++index) {
      const int64_t query = get_query(order_[index]);
      if (is_filtered) counts_[index].key = searcher_.select(range.scores, range.row_count, query);
      else (by_rank ? counts_[index].row_count : counts_[index].key) = query;
    }
    if (!is_filtered) searcher_.count_at(range, by_rank, counts_.data() + first, count);
  }

  ColumnSearcher<Key> searcher_;
  Buffer<Key> scores_;
  Buffer<uint8_t> correct_;
  std::vector<int64_t> order_;
  std::vector<KeyCounts> counts_;
};

}  // namespace

template <class Key>
bool search_columns_cpu(const SearchJob<Key>& job, int threads) {
  if (job.column_count == 1 || job.row_count * job.column_count < kMinThreadedScores) threads = 1;
  const int64_t max_group_size = std::clamp<int64_t>(kMaxGroupScores / (job.row_count + 1), 1, kMaxGroupColumns);
  const int64_t group_size = std::min(ceil_div(job.column_count, threads), max_group_size);
  std::vector<Worker<Key>> workers(threads);
  parallel_for_allocating(ceil_div(job.column_count, group_size), threads, [&](int64_t group, int thread) {
    const int64_t first = group * group_size;
    workers[thread].search_group(job, first, std::min(group_size, job.column_count - first));
  });
  return std::none_of(workers.begin(), workers.end(), [](const Worker<Key>& worker) { return worker.has_nan(); });
}

template bool search_columns_cpu(const SearchJob<int32_t>&, int);
template bool search_columns_cpu(const SearchJob<int64_t>&, int);

}  // namespace probestore
