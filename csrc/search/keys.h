// Searches work on integer keys. Keys order as the scores do, -0 and +0 share one, and every NaN has the key after
// that of infinity. Key is int32_t for float32 and int64_t for float64.
//
// The functions take one key or a vector of them. They are static so that each CPU target has its own copy.
#pragma once

#include <stdint.h>

#include "common/portable.h"

namespace probestore {

template <class Key>
constexpr Key kInfinityKey = static_cast<Key>(sizeof(Key) == 4 ? 0x7f800000 : 0x7ff0000000000000);
template <class Key>
constexpr Key kMaxKey = static_cast<Key>(sizeof(Key) == 4 ? INT32_MAX : INT64_MAX);

template <class Key, class Keys>
static PS_ANYWHERE inline Keys encode_key(Keys bits) {
  const Keys magnitude = bits & kMaxKey<Key>;
  return magnitude > kInfinityKey<Key> ? Keys{} + (kInfinityKey<Key> + 1) : bits < 0 ? -magnitude : magnitude;
}

template <class Key>
struct KeyTraits {
  using Score = float;
  using Unsigned = uint32_t;
};
template <>
struct KeyTraits<int64_t> {
  using Score = double;
  using Unsigned = uint64_t;
};
template <class Key>
using Score = typename KeyTraits<Key>::Score;
template <class Key>
using UnsignedKey = typename KeyTraits<Key>::Unsigned;

// The bits of the score that has this key.
template <class Key>
static inline Key decode_key(Key key) {
  return key < 0 ? -key | ~kMaxKey<Key> : key;
}

template <class Key>
static inline Score<Key> to_score(Key bits) {
  Score<Key> score;
  __builtin_memcpy(&score, &bits, sizeof score);
  return score;
}

// The bits of the float64 value of the score that has this key.
template <class Key>
static inline int64_t widen_key(Key key) {
  const double score = to_score(decode_key(key));
  int64_t bits;
  __builtin_memcpy(&bits, &score, sizeof bits);
  return bits;
}

constexpr int kMaxEdges = 32;
constexpr int32_t kBinMask = (1 << 24) - 1;

// A radix histogram whose resolution follows the data. The keys from one edge to the next form a segment, which is
// cut into bins at the multiples of 2^shift. The first edge is the key of -inf, and the last is that of NaN.
template <class Key>
struct BinEdges {
  Key edges[kMaxEdges];
  int32_t rules[kMaxEdges];  // a segment's shift in the low 6 bits, and above them what to add to a shifted key
  int n_edges;
  int32_t n_bins;
};

template <class Keys>
static PS_ANYWHERE inline Keys get_bin(Keys key, Keys rule) {
  return ((key >> (rule & 63) & kBinMask) + (rule >> 6)) & kBinMask;
}

}  // namespace probestore
