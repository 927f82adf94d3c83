// Searches one contiguous column on one thread: count a histogram, gather the bins that can hold an answer, and
// recurse into each. Below the first level, bins divide the exact range of keys, so every level makes progress.
#pragma once

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>

#include "columns/columns.h"

namespace probestore {

// Uninitialized storage that only grows. Growing discards the contents.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t size) {
    if (size > capacity_) data_.reset(new T[size]), capacity_ = size;
    return data_.get();
  }
  T* data() const { return data_.get(); }

 private:
  std::unique_ptr<T[]> data_;
  int64_t capacity_ = 0;
};

// Rows with consecutive ranks, and the rows and errors that score above all of them.
template <class Key>
struct RowRange {
  const Key* scores;
  const uint8_t* correct;
  int64_t row_count, rows_above, errors_above;
};

template <class Key>
class ColumnSearcher {
 public:
  bool has_nan() const { return has_nan_; }

  // On entry each result holds its query: `row_count` an ascending rank, or `key` a descending threshold.
  void count_at(const RowRange<Key>& range, bool by_rank, KeyCounts* results, int64_t query_count, size_t depth = 0) {
    Level* level = partition(range, query_count, depth);
    if (!level) return count_in_leaf(range, by_rank, results, query_count);
    int32_t* query_bins = level->query_bins.reserve(query_count);
    const int32_t* totals = level->totals.data();
    if (by_rank) {
      for (int64_t query = 0, bin = 0; query < query_count; query_bins[query++] = bin) {
        while (range.rows_above + totals[2 * bin + 2] < results[query].row_count) ++bin;
      }
    } else {
      Key* thresholds = thresholds_.reserve(query_count);
      for (int64_t query = 0; query < query_count; ++query) thresholds[query] = decode_key<Key>(results[query].key);
      PS_DISPATCH(compute_cells<Key>)(thresholds, nullptr, query_count, level->map, query_bins);
      for (int64_t query = 0; query < query_count; ++query) query_bins[query] /= 2;
    }
    for (int64_t query = 0; query < query_count; ++query) level->select_bin(query_bins[query]);
    gather(range, *level);
    for (int64_t start = 0, end = 0; start < query_count; start = end) {
      while (end < query_count && query_bins[end] == query_bins[start]) ++end;
      count_at(level->get_range(range, query_bins[start]), by_rank, results + start, end - start, depth + 1);
    }
  }

  // Sets each result to the lowest key in the range that meets its rule, and leaves it unchanged if there is none.
  void find_lowest(const RowRange<Key>& range, const ConsistencyRule* rules, KeyCounts* results, int64_t rule_count,
                   size_t depth = 0) {
    Level* level = partition(range, kCandidateBinsPerRule * rule_count, depth);
    if (!level) return find_lowest_in_leaf(range, rules, results, rule_count);
    for (int64_t index = 0; index < rule_count; ++index) {
      visit_candidates(range, *level, rules[index], [&](int32_t bin) { return level->select_bin(bin), false; });
    }
    gather(range, *level);
    for (int64_t index = 0; index < rule_count; ++index) {
      const int64_t previous_count = results[index].row_count;
      visit_candidates(range, *level, rules[index], [&](int32_t bin) {
        find_lowest(level->get_range(range, bin), rules + index, results + index, 1, depth + 1);
        return results[index].row_count != previous_count;
      });
    }
  }

  // The key at a rank from the top, by Floyd and Rivest's method: keep only the scores between two sample quantiles.
  Key select(const Key* scores, int64_t row_count, int64_t rank) {
    for (int round = 0; row_count >= kMinFilteredRows; ++round) {
      const int64_t sample_size = std::pow(row_count, 2.0 / 3) / 2, step = row_count / sample_size;
      Key* sample = sample_.reserve(sample_size);
      for (int64_t index = 0; index < sample_size; ++index) {
        sample[index] = scores[index * row_count / sample_size + draw_index(step)];
      }
      const double fraction = double(rank) / row_count, center = fraction * sample_size;
      const double margin = 2.7 * std::sqrt(center * (1 - fraction)) + 2;
      const int64_t first = center - margin, last = center + margin + 1;
      KeyCounts pivots[] = {{0, std::max<int64_t>(first, 1), 0}, {0, std::min(last, sample_size), 0}};
      count_at({sample, nullptr, sample_size, 0, 0}, true, pivots, 2);
      if (has_nan_) return 0;
      const Key high = first < 1 ? kInfinityKey<Key> : pivots[0].key;
      const Key low = last > sample_size ? -kInfinityKey<Key> : pivots[1].key;
      Key* inside = filtered_[round % 2].reserve(row_count + kFilterPadding);
      const FilterCounts counts = PS_DISPATCH(filter_scores<Key>)(scores, row_count, low, high, inside);
      if ((has_nan_ = counts.has_nan)) return 0;
      if (rank <= counts.above_count || rank > counts.above_count + counts.inside_count) break;
      if (low == high) return low;
      if (counts.inside_count > row_count / 2) break;
      scores = inside, row_count = counts.inside_count, rank -= counts.above_count;
    }
    KeyCounts result{0, rank, 0};
    count_at({scores, nullptr, row_count, 0, 0}, true, &result, 1);
    return result.key;
  }

 private:
  static constexpr int kMinFilteredRows = 768, kCandidateBinsPerRule = 4, kBlockRows = 2048;
  static constexpr int kRangeSampleSize = 64, kMaxBins = 1 << 16;

  struct Level {
    BinMap<Key> map;
    Buffer<int32_t> cells, query_bins;
    Buffer<int32_t> totals;   // [bin_count + 1, 2]: the rows and the errors in all earlier bins
    Buffer<int32_t> cursors;  // [bin_count]: where a selected bin's next row goes, and after gathering its end; or -1
    Buffer<Key> scores;
    Buffer<uint8_t> correct;
    int32_t selected_row_count, first_selected_bin, last_selected_bin;

    int32_t get_size(int32_t bin) const { return totals.data()[2 * bin + 2] - totals.data()[2 * bin]; }

    void select_bin(int32_t bin) {
      if (cursors.data()[bin] >= 0) return;
      cursors.data()[bin] = selected_row_count, selected_row_count += get_size(bin);
      first_selected_bin = std::min(first_selected_bin, bin), last_selected_bin = std::max(last_selected_bin, bin);
    }

    RowRange<Key> get_range(const RowRange<Key>& parent, int32_t bin) const {
      const int32_t size = get_size(bin), start = cursors.data()[bin] - size;
      return {scores.data() + start, correct.data() + start, size, parent.rows_above + totals.data()[2 * bin],
              parent.errors_above + totals.data()[2 * bin + 1]};
    }
  };

  int64_t draw_index(int64_t count) {
    random_state_ = random_state_ * 6364136223846793005 + 1442695040888963407;
    return (random_state_ >> 32) * count >> 32;
  }

  // Counts the range's histogram. Returns null, having filled the leaf, for few rows, one distinct key or a NaN.
  Level* partition(const RowRange<Key>& range, int64_t query_count, size_t depth) {
    if (range.row_count <= kLeafRows) return fill_leaf(range, depth > 0), nullptr;
    if (depth == levels_.size()) levels_.emplace_back();
    Level& level = levels_[depth];
    BinMap<Key>& map = level.map = {};
    // This balances the cost of the bins against that of searching the selected ones.
    const double balanced_count = std::sqrt(8.0 * range.row_count * query_count);
    map.bin_count = std::clamp<double>(balanced_count, 8, std::min<int64_t>(range.row_count / 2, kMaxBins));
    if (depth == 0) fit_score_range(range, map);
    if (map.scale == 0 && !fit_key_range(range, map)) return fill_tied_leaf(range, map.max_key), nullptr;

    int32_t* cells = level.cells.reserve(range.row_count);
    int32_t* totals = level.totals.reserve(2 * map.bin_count + 2);
    std::fill_n(totals, 2 * map.bin_count + 2, 0);
    for (int64_t start = 0; start < range.row_count; start += kBlockRows) {
      const int64_t end = std::min(start + kBlockRows, range.row_count);
      const uint8_t* correct = range.correct ? range.correct + start : nullptr;
      if (!PS_DISPATCH(compute_cells<Key>)(range.scores + start, correct, end - start, map, cells + start)) {
        return has_nan_ = true, nullptr;
      }
#pragma GCC unroll 8
      for (int64_t row = start; row < end; ++row) ++(totals + 2)[cells[row]];
    }
    for (int32_t bin = 1, row_count = 0, error_count = 0; bin <= map.bin_count; ++bin) {
      totals[2 * bin] = row_count += totals[2 * bin] + totals[2 * bin + 1];
      totals[2 * bin + 1] = error_count += totals[2 * bin + 1];
    }
    std::fill_n(level.cursors.reserve(map.bin_count), map.bin_count, -1);
    level.selected_row_count = 0, level.first_selected_bin = map.bin_count, level.last_selected_bin = -1;
    return &level;
  }

  // Bins of equal width over a sample's range, widened by a tenth each side. Leaves the scale 0 if that is degenerate.
  void fit_score_range(const RowRange<Key>& range, BinMap<Key>& map) {
    Score<Key> low = INFINITY, high = -INFINITY;
    const int64_t step = std::max<int64_t>(range.row_count / kRangeSampleSize, 3);
    for (int64_t row = 0; row + step <= range.row_count; row += step) {
      const Key bits = range.scores[row + draw_index(step)];
      if ((bits & kMaxKey<Key>) >= kInfinityKey<Key>) continue;
      low = std::min(low, to_score(bits)), high = std::max(high, to_score(bits));
    }
    if (!(low < high)) return;
    const Score<Key> margin = (high - low) / 10, scale = map.bin_count / (12 * margin);
    if (std::isnormal(scale) && std::isfinite(high + margin)) map.max_score = high + margin, map.scale = scale;
  }

  // Returns false if all keys are equal.
  static bool fit_key_range(const RowRange<Key>& range, BinMap<Key>& map) {
    const auto [low, high] = PS_DISPATCH(find_key_range<Key>)(range.scores, range.row_count);
    map.min_key = low, map.max_key = high;
    const UnsignedKey<Key> span = UnsignedKey<Key>(high) - UnsignedKey<Key>(low), ratio = span / map.bin_count;
    map.shift = ratio ? 64 - __builtin_clzll(ratio) : 0, map.bin_count = (span >> map.shift) + 1;
    return span > 0;
  }

  static void gather(const RowRange<Key>& range, Level& level) {
    Key* __restrict scores = level.scores.reserve(level.selected_row_count + kLeafRows);
    uint8_t* __restrict correct = level.correct.reserve(level.selected_row_count);
    int32_t* __restrict cursors = level.cursors.data();
    int32_t indices[kBlockRows + kFilterPadding];
    for (int64_t start = 0; start < range.row_count && level.selected_row_count; start += kBlockRows) {
      const int32_t* cells = level.cells.data() + start;
      const int match_count =
          PS_DISPATCH(filter_cells)(cells, std::min<int64_t>(kBlockRows, range.row_count - start),
                                    2 * level.first_selected_bin, 2 * level.last_selected_bin + 1, indices);
      int selected_count = 0;
#pragma GCC unroll 4
      for (int match = 0; match < match_count; ++match) {
        const int32_t row = indices[selected_count] = indices[match];
        selected_count += cursors[cells[row] >> 1] >= 0;
      }
      for (int match = 0; match < selected_count; ++match) {
        const int32_t row = indices[match], position = cursors[cells[row] >> 1]++;
        scores[position] = range.scores[start + row], correct[position] = !(cells[row] & 1);
      }
    }
  }

  // Calls visit(bin), lowest scores first, on the bins that may meet the rule, until one must or `visit` returns true.
  template <class Visit>
  static void visit_candidates(const RowRange<Key>& range, const Level& level, const ConsistencyRule rule,
                               const Visit& visit) {
    const int64_t base_slack = range.rows_above * rule.gain - range.errors_above * rule.loss - rule.strict;
    for (int32_t bin = level.map.bin_count; bin--;) {
      const int32_t* totals = level.totals.data() + 2 * bin;
      const int64_t slack = base_slack + totals[2] * rule.gain - totals[3] * rule.loss;
      // At best, all of the bin's wrong rows score below all of its correct ones.
      if (slack + (totals[3] - totals[1]) * (rule.loss - rule.gain) < 0 || totals[2] == totals[0]) continue;
      if (visit(bin) || slack >= 0) return;
    }
  }

  // A leaf is a range that needs no bins: at most kLeafRows rows, or one distinct key.
  void fill_leaf(const RowRange<Key>& range, bool is_padded) {
    Key padded[kLeafRows];
    if (!is_padded) std::fill(std::copy_n(range.scores, range.row_count, padded), padded + kLeafRows, 0);
    PS_DISPATCH(count_leaf<Key>)(is_padded ? range.scores : padded, range.correct, range.row_count, leaf_);
    leaf_size_ = range.row_count, is_leaf_tied_ = false;
    for (int row = 0; !is_padded && row < leaf_size_; ++row) has_nan_ |= leaf_.keys[row] > kInfinityKey<Key>;
  }

  void fill_tied_leaf(const RowRange<Key>& range, Key key) {
    int32_t error_count = 0;
    for (int64_t row = 0; range.correct && row < range.row_count; ++row) error_count += !range.correct[row];
    tied_counts_ = {key, range.rows_above + range.row_count, range.errors_above + error_count};
    leaf_size_ = 1, is_leaf_tied_ = true, has_nan_ |= key > kInfinityKey<Key>;
  }

  KeyCounts get_leaf_counts(const RowRange<Key>& range, int row) const {
    if (is_leaf_tied_) return tied_counts_;
    const Key packed = leaf_.packed_counts[row];
    return {leaf_.keys[row], range.rows_above + (packed >> 8), range.errors_above + (packed & 255)};
  }

  void count_in_leaf(const RowRange<Key>& range, bool by_rank, KeyCounts* results, int64_t query_count) const {
    for (KeyCounts* result = results; result < results + query_count && !has_nan_; ++result) {
      if (by_rank) {
        const int rank = result->row_count - range.rows_above;
        *result = get_leaf_counts(range, is_leaf_tied_ ? 0 : PS_DISPATCH(find_leaf_rank<Key>)(leaf_, rank));
        continue;
      }
      int64_t row_count = range.rows_above, error_count = range.errors_above;
      for (int row = 0; row < leaf_size_; ++row) {
        const KeyCounts counts = get_leaf_counts(range, row);
        const bool is_counted = counts.key >= result->key;
        row_count = std::max(row_count, is_counted * counts.row_count);
        error_count = std::max(error_count, is_counted * counts.error_count);
      }
      result->row_count = row_count, result->error_count = error_count;
    }
  }

  void find_lowest_in_leaf(const RowRange<Key>& range, const ConsistencyRule* rules, KeyCounts* results,
                           int64_t rule_count) const {
    for (int64_t index = 0; index < rule_count && !has_nan_; ++index) {
      const auto [gain, loss, strict] = rules[index];
      for (int row = 0; row < leaf_size_; ++row) {
        const KeyCounts counts = get_leaf_counts(range, row);
        const bool is_feasible = counts.row_count * gain - counts.error_count * loss >= strict;
        if (is_feasible && counts.row_count > results[index].row_count) results[index] = counts;
      }
    }
  }

  std::deque<Level> levels_;
  Buffer<Key> sample_, thresholds_, filtered_[2];
  Leaf<Key> leaf_;
  KeyCounts tied_counts_;
  bool is_leaf_tied_ = false;
  int leaf_size_ = 0;
  uint64_t random_state_ = 0;
  bool has_nan_ = false;
};

}  // namespace probestore
