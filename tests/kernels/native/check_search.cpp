#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "checks.h"
#include "search/search.h"

using namespace probestore;

namespace {

template <class Score, class Key>
Key plain_key(Score score) {
  if (std::isnan(score)) return kInfinityKey<Key> + 1;
  return (score < 0 ? -1 : 1) * std::bit_cast<Key>(std::abs(score));
}

// `bits` is how many bits of a score between 0.5 and 2 choose its bin, or 0 for bins from edge to edge.
template <class Score, class Key>
void check_case(Device device, int rows, int bits, bool has_labels) {
  const std::string name = std::to_string(rows) + " rows of " + std::to_string(sizeof(Key)) + " bytes";
  const Score special[] = {0, -Score{0}, INFINITY, -INFINITY, NAN, -NAN, 1, std::numeric_limits<Score>::denorm_min()};
  const auto key = plain_key<Score, Key>;
  const std::vector<Key> edges = {key(-INFINITY), key(-2), key(-0.5), 0, key(0.5), key(2), key(NAN)};
  std::vector<int64_t> shifts(edges.size(), 8 * sizeof(Key) - 1);
  if (bits) shifts[1] = shifts[4] = std::numeric_limits<Score>::digits - bits;
  std::vector<Key> bin_edges = edges;
  for (int e : {1, 4}) {
    for (Key edge = edges[e]; bits && (edge += Key{1} << shifts[e]) < edges[e + 1];) bin_edges.push_back(edge);
  }
  std::sort(bin_edges.begin(), bin_edges.end());

  std::vector<Key> scores(rows), expected[2];
  std::vector<uint8_t> correct(rows), is_selected(bin_edges.size());
  std::vector<int64_t> counts(2 * bin_edges.size()), expected_counts = counts;
  for (size_t bin = 0; bin < is_selected.size(); ++bin) is_selected[bin] = bin % 3 != 1;
  for (int row = 0; row < rows; ++row) {
    const Score score = generator() % 4 ? std::normal_distribution<Score>()(generator) : special[generator() % 8];
    scores[row] = std::bit_cast<Key>(score), correct[row] = !has_labels || generator() % 3;
    const auto bin = std::upper_bound(bin_edges.begin(), bin_edges.end(), key(score)) - bin_edges.begin() - 1;
    ++expected_counts[2 * bin + !correct[row]];
    if (is_selected[bin]) expected[0].push_back(key(score));
    if (is_selected[bin] && !correct[row]) expected[1].push_back(key(score));
  }

  const BinEdges<Key> bin_layout = make_bin_edges(edges.data(), shifts.data(), edges.size());
  expect(bin_layout.n_bins == std::ssize(bin_edges), "bins, " + name);
  const Pass<Key> pass{scores.data(), has_labels ? correct.data() : nullptr, rows, bin_layout};
  device == Device::cpu ? compute_histogram_cpu(pass, counts.data(), 3)
                        : compute_histogram_cuda(pass, counts.data(), 0);
  expect(counts == expected_counts, "counts, " + name);

  for (int divisor : {1, 2}) {  // With half the capacity, the numbers must still be right and nothing may overflow.
    std::vector<Key> keys(expected[0].size() / divisor), wrong(expected[1].size() / divisor);
    const GatheredKeys<Key> capacity{keys.data(), wrong.data(), std::ssize(keys), std::ssize(wrong)};
    int64_t gathered[2] = {};
    if (device == Device::cpu) gather_bins_cpu(pass, is_selected.data(), capacity, gathered, 3);
    else gather_bins_cuda(pass, is_selected.data(), capacity, gathered, 0);
    expect(gathered[0] == std::ssize(expected[0]) && gathered[1] == std::ssize(expected[1]), "gathered, " + name);
    for (auto* list : {&keys, &wrong, &expected[0], &expected[1]}) std::sort(list->begin(), list->end());
    expect(divisor == 2 || (keys == expected[0] && wrong == expected[1]), "collected keys, " + name);
  }
}

}  // namespace

void check_search(Device device) {
  for (int rows : {0, 33, device == Device::cpu ? 70'001 : 2'500}) {
    for (int bits : {0, 3, 11}) {
      check_case<float, int32_t>(device, rows, bits, bits != 3);
      check_case<double, int64_t>(device, rows, bits, bits != 0);
    }
  }
}
