#include "search/search.h"

#include <cstring>
#include <memory>
#include <vector>

#include "common/parallel.h"

namespace probestore {
namespace {

constexpr int64_t kBlockRows = 1 << 15;
constexpr int64_t kSlabRows = int64_t{1} << 31;  // Threads count in 32 bits, so that more bins stay in cache.

template <class Key>
Pass<Key> slice(Pass<Key> pass, int64_t index, int64_t rows) {
  pass.scores += index * rows;
  if (pass.correct) pass.correct += index * rows;
  pass.n_rows = std::min(rows, pass.n_rows - index * rows);
  return pass;
}

template <class Key>
void count_slab(const Pass<Key>& pass, int64_t* counts, int threads) {
  const int64_t cells = 2 * pass.bin_layout.n_bins;
  std::vector<std::vector<uint32_t>> partial(std::clamp<int64_t>(pass.n_rows / cells, 1, threads));
  for (auto& local : partial) local.resize(cells + 32);  // Threads share no cache line.
  parallel_for(ceil_div(pass.n_rows, kBlockRows), partial.size(), [&](int64_t block, int thread) {
    PS_DISPATCH(count_block<Key>)(slice(pass, block, kBlockRows), partial[thread].data());
  });
  for (const auto& local : partial) {
    for (int64_t cell = 0; cell < cells; ++cell) counts[cell] += local[cell];
  }
}

template <class Key>
void append(const Key* keys, int64_t count, Key* to, int64_t capacity, std::atomic<int64_t>& used) {
  const int64_t offset = used.fetch_add(count, std::memory_order_relaxed);
  if (count && offset + count <= capacity) std::memcpy(to + offset, keys, count * sizeof(Key));
}

}  // namespace

template <class Key>
BinEdges<Key> make_bin_edges(const Key* edges, const int64_t* shifts, int64_t n_edges) {
  constexpr Key kNaN = kInfinityKey<Key> + 1;
  if (n_edges < 2 || n_edges > kMaxEdges || edges[0] != -kInfinityKey<Key> || edges[n_edges - 1] != kNaN) return {};
  BinEdges<Key> bin_layout{};
  for (int e = 0; e < n_edges; ++e) {
    const Key end = e + 1 < n_edges ? edges[e + 1] : kNaN + 1;
    if (edges[e] >= end || shifts[e] < 0 || shifts[e] >= int64_t{8 * sizeof(Key)}) return {};
    const uint64_t first = edges[e] >> shifts[e], bins = ((end - 1) >> shifts[e]) - first + 1;
    if (bins > static_cast<uint64_t>(kBinMask - bin_layout.n_bins)) return {};
    bin_layout.edges[bin_layout.n_edges++] = edges[e];
    bin_layout.rules[e] = ((bin_layout.n_bins - first) & kBinMask) << 6 | shifts[e];
    bin_layout.n_bins += bins;
  }
  return bin_layout;
}

template <class Key>
void compute_histogram_cpu(const Pass<Key>& pass, int64_t* counts, int threads) {
  for (int64_t slab = 0; slab < ceil_div(pass.n_rows, kSlabRows); ++slab) {
    count_slab(slice(pass, slab, kSlabRows), counts, threads);
  }
}

template <class Key>
void gather_bins_cpu(const Pass<Key>& pass, const uint8_t* is_selected, const GatheredKeys<Key>& capacity,
                     int64_t* gathered, int threads) {
  const int64_t block_capacity = std::min(kBlockRows, pass.n_rows) + kPaddingKeys;
  const std::unique_ptr<Key[]> scratch(new Key[threads * 2 * block_capacity]);
  std::atomic<int64_t> n_keys{0}, n_wrong{0};
  parallel_for(ceil_div(pass.n_rows, kBlockRows), threads, [&](int64_t block, int thread) {
    Key* keys = &scratch[thread * 2 * block_capacity];
    GatheredKeys<Key> local{keys, keys + block_capacity, 0, 0};
    PS_DISPATCH(gather_block<Key>)(slice(pass, block, kBlockRows), is_selected, local);
    append(local.keys, local.n_keys, capacity.keys, capacity.n_keys, n_keys);
    append(local.wrong, local.n_wrong, capacity.wrong, capacity.n_wrong, n_wrong);
  });
  gathered[0] = n_keys, gathered[1] = n_wrong;
}

template <class Key>
GatheredKeys<Key> find_first_feasible(const GatheredKeys<Key>& sorted, int64_t slack, int64_t gain, int64_t loss) {
  // Only passing a wrong row can raise the slack, so the walk goes from one wrong key to the next.
  int64_t keys = 0, wrong = 0;
  while (slack - keys * gain + wrong * loss < 0) {
    if (wrong == sorted.n_wrong) return {sorted.keys, sorted.wrong, sorted.n_keys, wrong};
    const Key passed = sorted.wrong[wrong];
    while (wrong < sorted.n_wrong && sorted.wrong[wrong] == passed) ++wrong;
    while (keys < sorted.n_keys && sorted.keys[keys] <= passed) ++keys;
  }
  return {sorted.keys, sorted.wrong, keys, wrong};
}

#define PS_INSTANTIATE(Key)                                                                                 \
  template BinEdges<Key> make_bin_edges(const Key*, const int64_t*, int64_t);                               \
  template void compute_histogram_cpu(const Pass<Key>&, int64_t*, int);                                     \
  template void gather_bins_cpu(const Pass<Key>&, const uint8_t*, const GatheredKeys<Key>&, int64_t*, int); \
  template GatheredKeys<Key> find_first_feasible(const GatheredKeys<Key>&, int64_t, int64_t, int64_t);
PS_INSTANTIATE(int32_t)
PS_INSTANTIATE(int64_t)

}  // namespace probestore
