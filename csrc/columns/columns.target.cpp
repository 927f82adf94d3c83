// The vectorized passes of a column search.
#include "columns/columns.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

template <class T>
struct Vector {
  typedef T Type __attribute__((vector_size(sizeof(Floats))));
  static constexpr int kWidth = sizeof(Floats) / sizeof(T);
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each mask of 8 lanes, the indices of its set lanes, one in each byte.
struct CompressTable {
  uint64_t indices[256] = {};

  constexpr CompressTable() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int lane = 8; lane--;) indices[mask] = mask >> lane & 1 ? indices[mask] << 8 | lane : indices[mask];
    }
  }
};
constexpr CompressTable kCompressTable;
#endif

// Stores the lanes where `mask` is set, contiguously, and returns their number. It may write a whole vector.
template <class T, class Values, class Mask>
PS_INLINE int compress_store(T* output, Values values, Mask mask) {
#if defined(__AVX512F__)
  const unsigned bits = _mm512_movepi32_mask((__m512i)mask);
  store(output, _mm512_mask_compress_epi32((__m512i)values, bits, (__m512i)values));
  return __builtin_popcount(bits) / (sizeof(T) / 4);
#elif defined(__AVX2__)
  const unsigned bits = _mm256_movemask_ps((__m256)mask);
  const __m256i indices = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kCompressTable.indices[bits]));
  store(output, _mm256_permutevar8x32_epi32((__m256i)values, indices));
  return __builtin_popcount(bits) / (sizeof(T) / 4);
#else
  int count = 0;
  PS_UNROLL for (int lane = 0; lane < Vector<T>::kWidth; ++lane) output[count] = values[lane], count -= mask[lane];
  return count;
#endif
}

}  // namespace

template <class Key>
bool compute_cells(const Key* __restrict scores, const uint8_t* __restrict correct, int64_t row_count,
                   const BinMap<Key>& bin_map, int32_t* __restrict cells) {
  using Keys = typename Vector<Key>::Type;
  using Scores = typename Vector<Score<Key>>::Type;
  constexpr int kWidth = Vector<Key>::kWidth;
  typedef int32_t Cells __attribute__((vector_size(4 * kWidth)));
  const BinMap<Key> map = bin_map;
  Key max_magnitude = 0;
  for (int64_t row = 0; row < row_count; ++row) max_magnitude = max<Key>(max_magnitude, scores[row] & kMaxKey<Key>);
  if (max_magnitude > kInfinityKey<Key>) return false;

  if (map.scale == 0) {
    for (int64_t row = 0; row < row_count; ++row) {
      const Key key = min(max(encode_key<Key>(scores[row]), map.min_key), map.max_key);
      cells[row] = 2 * ((UnsignedKey<Key>(map.max_key) - UnsignedKey<Key>(key)) >> map.shift);
    }
  } else {
    const Scores last_bin = Scores{} + Score<Key>(map.bin_count - 1);
    const auto get_cells = [&](Keys bits) {
      const Scores position = (map.max_score - (Scores)bits) * map.scale;
      return 2 * __builtin_convertvector(min(max(position, Scores{}), last_bin), Cells);
    };
    int64_t row = 0;
    for (; row + kWidth <= row_count; row += kWidth) store(cells + row, get_cells(read<Keys>(scores + row)));
    for (; row < row_count; ++row) cells[row] = get_cells(Keys{} + scores[row])[0];
  }
  if (correct) {
    for (int64_t row = 0; row < row_count; ++row) cells[row] += !correct[row];
  }
  return true;
}

template <class Key>
void count_leaf(const Key* scores, const uint8_t* correct, int row_count, Leaf<Key>& leaf) {
  using Keys = typename Vector<Key>::Type;
  constexpr int kWidth = Vector<Key>::kWidth, kVectors = kLeafRows / kWidth;
  Keys keys[kVectors], counts[kVectors] = {}, lanes;
  PS_UNROLL for (int lane = 0; lane < kWidth; ++lane) lanes[lane] = lane;
  PS_UNROLL for (int v = 0; v < kVectors; ++v) {
    keys[v] = lanes + v * kWidth < row_count ? encode_key<Key>(read<Keys>(scores + v * kWidth)) : Keys{} + kMaxKey<Key>;
    store(leaf.keys + v * kWidth, keys[v]);
  }
  for (int row = 0; row < row_count; ++row) {
    const Key increment = 256 + (correct && !correct[row]);
    PS_UNROLL for (int v = 0; v < kVectors; ++v) counts[v] += ~(keys[v] > leaf.keys[row]) & increment;
  }
  PS_UNROLL for (int v = 0; v < kVectors; ++v) store(leaf.packed_counts + v * kWidth, counts[v]);
}

template <class Key>
int find_leaf_rank(const Leaf<Key>& leaf, int rank) {
  uint32_t best = UINT32_MAX;  // A count below the rank wraps around.
#pragma GCC unroll 1
  for (int row = 0; row < kLeafRows; ++row)
    best = min<uint32_t>(best, (leaf.packed_counts[row] - 256 * rank) * kLeafRows + row);
  return best % kLeafRows;
}

template <class Key>
KeyRange<Key> find_key_range(const Key* scores, int64_t row_count) {
  Key low = kMaxKey<Key>, high = -kMaxKey<Key>;
  for (int64_t row = 0; row < row_count; ++row) {
    const Key sign = scores[row] >> (8 * sizeof(Key) - 1), key = ((scores[row] & kMaxKey<Key>)^sign) - sign;
    low = min(low, key), high = max(high, key);
  }
  constexpr Key kNanKey = kInfinityKey<Key> + 1;
  return low < -kInfinityKey<Key> || high >= kNanKey ? KeyRange<Key>{kNanKey, kNanKey} : KeyRange<Key>{low, high};
}

int filter_cells(const int32_t* cells, int count, int32_t low, int32_t high, int32_t* indices) {
  Ints lane_indices;
  for (int lane = 0; lane < kLanes; ++lane) lane_indices[lane] = lane;
  int index = 0, match_count = 0;
  for (; index + kLanes <= count; index += kLanes, lane_indices += kLanes) {
    const Ints values = read<Ints>(cells + index);
    match_count += compress_store(indices + match_count, lane_indices, (values > low - 1) & (values < high + 1));
  }
  for (; index < count; ++index) {
    indices[match_count] = index, match_count += low <= cells[index] && cells[index] <= high;
  }
  return match_count;
}

template <class Key>
FilterCounts filter_scores(const Key* scores, int64_t row_count, Key low, Key high, Key* inside) {
  using Keys = typename Vector<Key>::Type;
  constexpr int kWidth = Vector<Key>::kWidth;
  Keys above_counts = {}, max_magnitudes = {};
  int64_t row = 0, inside_count = 0;
  const int64_t offset_mask = low == high ? 0 : -1;
  for (; row + kWidth <= row_count; row += kWidth) {
    __builtin_prefetch(scores + row + 1024);
    const Keys bits = read<Keys>(scores + row), magnitudes = bits & kMaxKey<Key>;
    const Keys keys = bits < 0 ? -magnitudes : magnitudes, is_above = keys > high;
    above_counts -= is_above, max_magnitudes = max(max_magnitudes, magnitudes);
    inside_count += compress_store(inside + (inside_count & offset_mask), bits, (keys > low - 1) & ~is_above);
  }
  FilterCounts counts{0, inside_count, false};
  for (int lane = 0; lane < kWidth; ++lane) {
    counts.above_count += above_counts[lane], counts.has_nan |= max_magnitudes[lane] > kInfinityKey<Key>;
  }
  for (; row < row_count; ++row) {
    const Key key = encode_key<Key>(scores[row]);
    counts.above_count += key > high, counts.has_nan |= key > kInfinityKey<Key>;
    inside[counts.inside_count & offset_mask] = scores[row], counts.inside_count += low <= key && key <= high;
  }
  return counts;
}

#define PS_INSTANTIATE(Key)                                                                       \
  template bool compute_cells(const Key*, const uint8_t*, int64_t, const BinMap<Key>&, int32_t*); \
  template void count_leaf(const Key*, const uint8_t*, int, Leaf<Key>&);                          \
  template int find_leaf_rank(const Leaf<Key>&, int);                                             \
  template KeyRange<Key> find_key_range(const Key*, int64_t);                                     \
  template FilterCounts filter_scores(const Key*, int64_t, Key, Key, Key*);
PS_INSTANTIATE(int32_t)
PS_INSTANTIATE(int64_t)

}  // namespace probestore::PS_TARGET
