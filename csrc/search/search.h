// The two passes over scores from which every exact search is made; probestore/kernels/histogram.py plans them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/dispatch.h"
#include "search/keys.h"

namespace probestore {

template <class Key>
struct Pass {
  const Key* scores;       // their bits
  const uint8_t* correct;  // null counts every row as correct
  int64_t n_rows;
  BinEdges<Key> bin_layout;
};

// The keys of some rows, and again those of the wrong ones among them.
template <class Key>
struct GatheredKeys {
  Key *keys, *wrong;
  int64_t n_keys, n_wrong;
};

// The grid with these edges and shifts. It has no bins if they do not make one.
template <class Key>
BinEdges<Key> make_bin_edges(const Key* edges, const int64_t* shifts, int64_t n_edges);

// Adds each bin's correct and wrong rows to counts[n_bins][2].
template <class Key>
void compute_histogram_cpu(const Pass<Key>& pass, int64_t* counts, int threads);
template <class Key>
void compute_histogram_cuda(const Pass<Key>& pass, int64_t* counts, uintptr_t stream);

// Collects the bins marked in is_selected[n_bins], in any order, and counts the keys and wrong keys in gathered[2],
// which starts at zero. What exceeds the sizes in `capacity` is counted but not written.
template <class Key>
void gather_bins_cpu(const Pass<Key>& pass, const uint8_t* is_selected, const GatheredKeys<Key>& capacity,
                     int64_t* gathered, int threads);
template <class Key>
void gather_bins_cuda(const Pass<Key>& pass, const uint8_t* is_selected, const GatheredKeys<Key>& capacity,
                      int64_t* gathered, uintptr_t stream);

// Walks up sorted keys to the first that starts a run of ties and has slack >= 0, and returns how many keys and
// wrong keys lie below it, or n_keys. Passing a row takes `gain` from the slack, and a wrong one gives back `loss`.
template <class Key>
GatheredKeys<Key> find_first_feasible(const GatheredKeys<Key>& sorted, int64_t slack, int64_t gain, int64_t loss);

PS_DECLARE(template <class Key> void count_block(const Pass<Key>& pass, uint32_t* counts))
// `gathered` needs capacity for every row and kSpareKeys more.
constexpr int kPaddingKeys = 64;
PS_DECLARE(template <class Key>
           void gather_block(const Pass<Key>& pass, const uint8_t* is_selected, GatheredKeys<Key>& gathered))

}  // namespace probestore
