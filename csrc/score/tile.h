// The inner loop, for score.target.cpp.
//
// Every logit is worked out the same way, whatever tile it falls in: each lane sums its share of a segment of the
// row, the lanes are added in a fixed order, and the segments' sums are added to the bias in turn. So a score does
// not depend on the other rows, the other probes, the threads, or the dtype that holds the same values.
#pragma once

#include "common/simd.h"

namespace probestore::PS_TARGET {

// A segment of consecutive weight rows, and where the first activation row's sums with them go.
struct Panel {
  const float* weights;
  int64_t weight_stride;
  int length;
  float* out;
  int64_t out_stride;
};

template <int R, int W, class Load>
PS_INLINE void accumulate(Floats (&sums)[R * W], const Panel& panel, int offset, const Floats (&acts)[R],
                          Load load_one) {
  PS_UNROLL for (int w = 0; w < W; ++w) {
    const Floats weights = in_register(load_one(panel.weights + w * panel.weight_stride + offset));
    PS_UNROLL for (int r = 0; r < R; ++r) sums[r * W + w] = multiply_add(acts[r], weights, sums[r * W + w]);
  }
}

template <int Count>
PS_INLINE void store_totals(const Floats* sums, float* totals) {
  store(totals, sum_each<(Count < kLanes ? Count : kLanes)>(sums));
  if constexpr (Count > kLanes) store_totals<Count - kLanes>(sums + kLanes, totals + kLanes);
}

// What a tile prefetches as it passes each column: the same column of N other rows.
template <class T, int N>
struct RowsAhead {
  const T* rows[N];
  PS_INLINE void operator()(int offset) const {
    PS_UNROLL for (int r = 0; r < N; ++r) __builtin_prefetch(rows[r] + offset);
  }
};

// Or as much memory as its R rows use up, in order, which memory serves fastest.
template <class T, int R>
struct MemoryAhead {
  const T* start;
  PS_INLINE void operator()(int offset) const {
    PS_UNROLL for (int i = 0; i < R * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(start + int64_t{offset} * R + i);
  }
};

struct NothingAhead {
  PS_INLINE void operator()(int) const {}
};

// Adds R rows times W weight rows to the output.
template <int R, int W, class Rows, class Ahead>
void tile(const Rows& rows, const Panel panel, const Ahead prefetch) {
  Floats sums[R * W] = {}, acts[R];
  int offset = 0;
#pragma GCC unroll 2
  for (; offset + kLanes <= panel.length; offset += kLanes) {
    prefetch(offset);
    if constexpr (R * W + R >= kRegisters) {  // The rows do not fit beside the sums, so the weights stay in registers.
      Floats weights[W];
      PS_UNROLL for (int w = 0; w < W; ++w) weights[w] =
          in_register(load(panel.weights + w * panel.weight_stride + offset));
      PS_UNROLL for (int r = 0; r < R; ++r) {
        const Floats row = in_register(load(rows[r] + offset));
        PS_UNROLL for (int w = 0; w < W; ++w) sums[r * W + w] = multiply_add(row, weights[w], sums[r * W + w]);
      }
    } else {
      PS_UNROLL for (int r = 0; r < R; ++r) acts[r] = load(rows[r] + offset);
      accumulate<R, W>(sums, panel, offset, acts, [](const float* from) { return load(from); });
    }
  }
  if (const int remainder = panel.length - offset) {
    PS_UNROLL for (int r = 0; r < R; ++r) acts[r] = load_first(rows[r] + offset, remainder);
    accumulate<R, W>(sums, panel, offset, acts, [=](const float* from) { return load_first(from, remainder); });
  }
  float totals[R * W + kLanes];
  store_totals<R * W>(sums, totals);
  PS_UNROLL for (int r = 0; r < R; ++r) {
    float* __restrict out = panel.out + r * panel.out_stride;
    PS_UNROLL for (int w = 0; w < W; ++w) out[w] += totals[r * W + w];
  }
}

// tile() for a number of weight rows, at most W, that is known only now.
template <int R, int W, class Rows, class Ahead>
PS_INLINE void tile_of(int64_t weights, const Rows& rows, const Panel& panel, const Ahead& prefetch) {
  if constexpr (W > 1) {
    if (weights < W) return tile_of<R, W - 1>(weights, rows, panel, prefetch);
  }
  tile<R, W>(rows, panel, prefetch);
}

}  // namespace probestore::PS_TARGET
