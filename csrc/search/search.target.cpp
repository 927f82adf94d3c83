// Rows are taken a chunk at a time: vector code makes their keys and bins, and scalar code does what is scattered.
#include "search/search.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kChunk = 512;
constexpr int kUnroll = kRegisters / 4;  // vectors that share each edge's broadcast

// Bit i says whether byte i, of 64, is 1 and not 0.
[[maybe_unused]] PS_INLINE uint64_t pack_flags(const uint8_t* flags) {
  uint64_t bits = 0;
  for (int i = 0; i < 64; i += 8) bits |= read<uint64_t>(flags + i) * 0x0102040810204080 >> 56 << i;
  return bits;
}

template <class Key>
struct Chunk {
  typedef Key Keys __attribute__((vector_size(sizeof(Floats))));
  static constexpr int kWidth = sizeof(Keys) / sizeof(Key), kStep = kWidth * kUnroll;

  const Pass<Key>& pass;
  int size = 0;
  const uint8_t* correct = nullptr;
  alignas(64) Key keys[kChunk] = {};  // those past `size` are left over from earlier rows
  alignas(64) Key values[kChunk] = {};

  PS_INLINE void fill(int64_t first) {
    const int n = size = static_cast<int>(min<int64_t>(kChunk, pass.n_rows - first));
    const Key* scores = pass.scores + first;
    correct = pass.correct ? pass.correct + first : nullptr;
    int i = 0;
    for (; i + kWidth <= n; i += kWidth) {
      __builtin_prefetch(scores + i + 2 * kChunk);
      store(keys + i, encode_key<Key>(read<Keys>(scores + i)));
    }
    for (; i < n; ++i) keys[i] = encode_key<Key>(scores[i]);
  }

  // Sets `values` to finish(key, by_segment[the key's segment]).
  template <class Finish>
  PS_INLINE void look_up(const int32_t* by_segment, Finish finish) {
    const int n_edges = pass.bin_layout.n_edges;
    for (int i = 0; i < size; i += kStep) {
      Keys key[kUnroll], gathered[kUnroll];
      PS_UNROLL for (int v = 0; v < kUnroll; ++v) key[v] = read<Keys>(keys + i + v * kWidth);
      PS_UNROLL for (int v = 0; v < kUnroll; ++v) gathered[v] = Keys{} + Key{by_segment[0]};
      for (int e = 1; e < n_edges; ++e) {
        const Keys edge = Keys{} + pass.bin_layout.edges[e], value = Keys{} + Key{by_segment[e]};
        PS_UNROLL for (int v = 0; v < kUnroll; ++v) gathered[v] = key[v] >= edge ? value : gathered[v];
      }
      PS_UNROLL for (int v = 0; v < kUnroll; ++v) store(values + i + v * kWidth, finish(key[v], gathered[v]));
    }
  }

  // Sets `values` to 1 for each row, plus `extra` for a wrong one, and to 0 past the end.
  PS_INLINE void fill_weights(Key extra) {
    const int n = size;
    const uint8_t* __restrict flags = correct;
    for (int i = 0; i < n; ++i) values[i] = flags && !flags[i] ? 1 + extra : 1;
    for (int i = n; i < kChunk; ++i) values[i] = 0;
  }

  // For a grid whose segments are single bins: the rows at or above an edge move up from the bin below it.
  PS_INLINE void count_by_edge(uint32_t* counts) {
    fill_weights(1 << 16);  // so that one sum holds both the rows and the wrong rows
    for (int bin = 0; bin < pass.bin_layout.n_edges; ++bin) {
      const Keys edge = Keys{} + pass.bin_layout.edges[bin];
      Keys sums[kUnroll] = {};
      for (int i = 0; i < kChunk; i += kStep) {
        PS_UNROLL for (int v = 0; v < kUnroll; ++v) {
          const int offset = i + v * kWidth;
          sums[v] = read<Keys>(keys + offset) >= edge ? sums[v] + read<Keys>(values + offset) : sums[v];
        }
      }
      PS_UNROLL for (int v = 1; v < kUnroll; ++v) sums[0] += sums[v];
      Key lanes[kWidth], sum = 0;
      store(lanes, sums[0]);
#pragma GCC unroll 1
      for (int lane = 0; lane < kWidth; ++lane) sum += lanes[lane];
      const uint32_t wrong = sum >> 16, correct_count = (sum & 0xffff) - wrong;
      counts[2 * bin] += correct_count, counts[2 * bin + 1] += wrong;
      if (bin) counts[2 * bin - 2] -= correct_count, counts[2 * bin - 1] -= wrong;
    }
  }

  PS_INLINE void count_by_bin(uint32_t* __restrict counts) {
    look_up(pass.bin_layout.rules, [](Keys key, Keys rule) { return get_bin(key, rule) * 2; });
    const int n = size;
    if (const uint8_t* __restrict flags = correct) {
      for (int i = 0; i < n; ++i) values[i] += !flags[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < n; ++i) ++counts[values[i]];
  }

#if defined(__AVX512F__)
  PS_INLINE int64_t compress(int start, uint64_t bits, Key* to) const {
    int64_t count = 0;
    PS_UNROLL for (int i = 0; i < 64; i += kWidth) {
      const __m512i from = read<__m512i>(keys + start + i);
      const unsigned mask = bits >> i & ((1 << kWidth) - 1);
      store(to + count,
            kWidth == 16 ? _mm512_mask_compress_epi32(from, mask, from) : _mm512_mask_compress_epi64(from, mask, from));
      count += __builtin_popcount(mask);
    }
    return count;
  }
#endif

  PS_INLINE void append(const uint8_t* is_chosen, GatheredKeys<Key>& gathered) const {
    GatheredKeys<Key> to = gathered;
    for (int start = 0; start < size; start += 64) {
      const uint64_t present = ~uint64_t{0} >> max(0, start + 64 - size);
#if defined(__AVX512F__)
      const uint64_t bits = _mm512_mask_cmpneq_epi8_mask(present, read<__m512i>(is_chosen + start), __m512i{});
      to.n_keys += compress(start, bits, to.keys + to.n_keys);
      if (!correct) continue;
      const __m512i flags = _mm512_maskz_loadu_epi8(present, correct + start);
      to.n_wrong += compress(start, _mm512_mask_cmpeq_epi8_mask(bits, flags, __m512i{}), to.wrong + to.n_wrong);
#else
      for (uint64_t bits = pack_flags(is_chosen + start) & present; bits; bits &= bits - 1) {
        const int row = start + __builtin_ctzll(bits);
        to.keys[to.n_keys++] = to.wrong[to.n_wrong] = keys[row];
        to.n_wrong += correct && !correct[row];
      }
#endif
    }
    gathered = to;
  }
};

}  // namespace

template <class Key>
void count_block(const Pass<Key>& pass, uint32_t* counts) {
  Chunk<Key> chunk{pass};
  for (int64_t first = 0; first < pass.n_rows; first += kChunk) {
    chunk.fill(first);
    if (pass.bin_layout.n_bins == pass.bin_layout.n_edges) chunk.count_by_edge(counts);
    else chunk.count_by_bin(counts);
  }
}

template <class Key>
void gather_block(const Pass<Key>& pass, const uint8_t* is_selected, GatheredKeys<Key>& gathered) {
  using Keys = typename Chunk<Key>::Keys;
  Chunk<Key> chunk{pass};
  alignas(64) uint8_t is_chosen[kChunk];
  int32_t selected_segments[kMaxEdges] = {};
  for (int e = 0; e < pass.bin_layout.n_edges; ++e) selected_segments[e] = is_selected[e];
  for (int64_t first = 0; first < pass.n_rows; first += kChunk) {
    chunk.fill(first);
    if (pass.bin_layout.n_bins == pass.bin_layout.n_edges) {
      chunk.look_up(selected_segments, [](Keys, Keys flag) { return flag; });
      for (int i = 0; i < kChunk; ++i) is_chosen[i] = chunk.values[i];
    } else {
      chunk.look_up(pass.bin_layout.rules, [](Keys key, Keys rule) { return get_bin(key, rule); });
#pragma GCC unroll 8
      for (int i = 0; i < kChunk; ++i) {
        is_chosen[i] = is_selected[chunk.values[i]];
        asm("");  // Plain loads beat the gathers that the compiler would build.
      }
    }
    chunk.append(is_chosen, gathered);
  }
}

template void count_block(const Pass<int32_t>&, uint32_t*);
template void count_block(const Pass<int64_t>&, uint32_t*);
template void gather_block(const Pass<int32_t>&, const uint8_t*, GatheredKeys<int32_t>&);
template void gather_block(const Pass<int64_t>&, const uint8_t*, GatheredKeys<int64_t>&);

}  // namespace probestore::PS_TARGET
