// The column searches and the radix counter, against a sort.
#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <vector>

#include "checks.h"
#include "columns/device_queries.h"
#include "quantiles/radix_counter.h"

using namespace probestore;

namespace {

template <class Key>
std::vector<Key> draw_scores(int count) {
  const Score<Key> special[] = {0, -Score<Key>{0}, INFINITY, -INFINITY, 1};
  std::vector<Key> scores(count);
  for (Key& bits : scores) {
    const Score<Key> normal = std::normal_distribution<Score<Key>>()(generator);
    bits = std::bit_cast<Key>(generator() % 8 ? normal : special[generator() % 5]);
  }
  return scores;
}

// The sort that CUB does on a GPU is done here on the host.
template <class Key>
void check_case(Device device, int row_count, QueryKind kind) {
  constexpr int kQueryCount = 2;
  const std::vector<Key> scores = draw_scores<Key>(row_count);
  std::vector<uint8_t> correct(row_count);
  std::vector<std::pair<Key, bool>> rows;
  for (int row = 0; row < row_count; ++row) {
    correct[row] = generator() % 10 < (scores[row] > 0 ? 9u : 5u);
    rows.emplace_back(encode_key<Key>(scores[row]), !correct[row]);
  }
  std::sort(rows.rbegin(), rows.rend());
  std::vector<Key> sorted_scores;
  std::vector<int32_t> error_counts;
  std::map<Key, KeyCounts> counts_by_key;
  for (auto [key, is_wrong] : rows) {
    sorted_scores.push_back(decode_key(key));
    error_counts.push_back((error_counts.empty() ? 0 : error_counts.back()) + is_wrong);
    counts_by_key[key] = {key, std::ssize(error_counts), error_counts.back()};
  }

  const ConsistencyRule rules[kQueryCount] = {{1, 5, 0}, {0, 1, 1}};
  int64_t queries[kQueryCount], has_nan = 0;
  KeyCounts expected[kQueryCount], actual[kQueryCount] = {};
  for (int index = 0; index < kQueryCount; ++index) {
    const int64_t rank = 1 + generator() % row_count;
    expected[index] =
        kind == QueryKind::rule ? KeyCounts{kInfinityKey<Key>, 0, 0} : counts_by_key[rows[rank - 1].first];
    queries[index] = kind == QueryKind::threshold ? expected[index].key : rank;
    if (kind != QueryKind::rule) actual[index] = {expected[index].key * (kind == QueryKind::threshold), rank, 0};
    for (auto [key, counts] : counts_by_key) {
      const auto [gain, loss, strict] = rules[index];
      if (kind != QueryKind::rule || counts.row_count * gain - counts.error_count * loss < strict) continue;
      expected[index] = counts;
      break;
    }
  }

  int64_t results[3][kQueryCount];
  if (device == Device::cpu) {
    const int64_t* query_data = kind == QueryKind::rule ? &rules[0].gain : queries;
    has_nan = !search_columns_cpu<Key>({{scores.data(), 1, 0},
                                        {correct.data(), 1, 0},
                                        row_count,
                                        1,
                                        kind,
                                        {query_data, kind == QueryKind::rule ? 3 : 1, 0},
                                        kQueryCount,
                                        results[0]},
                                       1);
  } else if (kind == QueryKind::select) {
    SelectionState state{};
    for (int index = 0; index < kQueryCount; ++index) {
      select_key_cuda(scores.data(), row_count, queries[index], &state, actual + index, &has_nan, 0);
    }
  } else {
    answer_queries_cuda<Key>({sorted_scores.data(), error_counts.data(), row_count}, kind, rules, actual, kQueryCount,
                             &has_nan, 0);
  }
  for (int index = 0; index < kQueryCount; ++index) {
    const KeyCounts result = device == Device::cpu ? KeyCounts{results[0][index], results[1][index], results[2][index]}
                                                   : KeyCounts{widen_key<Key>(actual[index].key),
                                                               actual[index].row_count, actual[index].error_count};
    const bool has_equal_counts =
        result.row_count == expected[index].row_count && result.error_count == expected[index].error_count;
    expect(!has_nan && result.key == widen_key<Key>(expected[index].key) &&
               (kind == QueryKind::select || has_equal_counts),
           "query kind " + std::to_string(static_cast<int>(kind)) + " on " + std::to_string(row_count) + " rows");
  }
}

void check_radix_counter() {
  constexpr int kRowCount = 1100, kColumnCount = 19;
  constexpr int64_t kFirstBin = 0xbf80, kEndBin = 0x11000;
  const std::vector<int32_t> scores = draw_scores<int32_t>(kRowCount * kColumnCount);
  std::map<int64_t, int64_t> expected_counts, actual_counts;
  std::vector<int64_t> expected_cells, cells, bins, counts;
  for (int64_t index = 0; index < std::ssize(scores); ++index) {
    const int64_t cell = (index % kColumnCount << 32) + encode_key<int32_t>(scores[index]) + (int64_t{1} << 31);
    ++expected_counts[cell >> 16];
    if (kFirstBin <= cell >> 16 && cell >> 16 < kEndBin) expected_cells.push_back(cell);
  }
  RadixCounter counter(kColumnCount, {kFirstBin, kEndBin});
  counter.add(scores.data(), kRowCount, kColumnCount, cells);
  counter.export_counts(bins, counts);
  for (size_t index = 0; index < bins.size(); ++index) actual_counts[bins[index]] = counts[index];
  std::sort(cells.begin(), cells.end()), std::sort(expected_cells.begin(), expected_cells.end());
  expect(actual_counts == expected_counts && cells == expected_cells, "radix counter");
}

}  // namespace

void check_columns(Device device) {
  for (int row_count : {1, 37, device == Device::cpu ? 30'001 : 4'500}) {
    for (QueryKind kind : {QueryKind::select, QueryKind::rank, QueryKind::threshold, QueryKind::rule}) {
      check_case<int32_t>(device, row_count, kind);
      check_case<int64_t>(device, row_count, kind);
    }
  }
  if (device == Device::cpu) check_radix_counter();
}
