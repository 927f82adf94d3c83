// Covers a block of rows with tiles, in an order that suits the caches.
#include "score/score.h"

#include "score/tile.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kSegment = 1024;                      // a tile's rows and weights of this width stay in the L1 cache
constexpr int kSums = kRegisters * 3 / 4;           // registers for sums; the others hold what is being multiplied
constexpr int kDirectWeights = kRegisters / 8 + 4;  // up to this many weight rows are scored in one tile
constexpr int kStreamRows = 24;                     // rows that use a segment of those while it is in the cache
constexpr int kL1Weights = 6 * kSegment;            // weights that fit in the L1 cache beside passing rows
// Weights come from the L2 cache and rows from the L1, so a tile has more rows than weight rows.
constexpr int kTileWeights = kRegisters == 16 ? 3 : 4, kTileRows = kSums / kTileWeights;
constexpr int kCachedWeights =
    (64 + kTileWeights - 1) / kTileWeights * kTileWeights;  // a segment of this many weight rows stays in the L2 cache

// Starts the address translation of pages a little past these elements, so that prefetching them will not stall.
template <class T>
PS_INLINE void touch_pages(const T* start, int count) {
  constexpr int kPage = 4096 / sizeof(T);
  for (int offset = 0; offset < count; offset += kPage) __builtin_prefetch(start + offset + 4 * kPage, 0, 2);
}

template <class T>
struct Block {
  const ScoreJob& job;
  int64_t first, count;
  float* out;
  int64_t tiled_rows = count - count % kRowMultiple;  // the rows that fill tiles

  // Rows past the end of the job repeat the last one: they are only prefetched.
  template <int R>
  PS_INLINE void locate_rows(const T* (&pointers)[R], int64_t row, int64_t column) const {
    for (int r = 0; r < R; ++r) {
      const int64_t index = min(first + row + r, job.n_rows - 1);
      pointers[r] = static_cast<const T*>(job.acts) + (job.rows ? job.rows[index] : index) * job.row_stride + column;
    }
  }

  // The rows that are read after those at (row, column), when rows [start, end) advance a segment at a time.
  template <int R>
  PS_INLINE RowsAhead<T, R> get_next_rows(int64_t row, int64_t column, int64_t start, int64_t end) const {
    RowsAhead<T, R> ahead;
    if (row + R < end) locate_rows(ahead.rows, row + R, column);
    else if (column + kSegment < job.width) locate_rows(ahead.rows, start, column + kSegment);
    else locate_rows(ahead.rows, end, 0);
    return ahead;
  }

  PS_INLINE Panel panel(int64_t row, int64_t weight, int64_t column) const {
    return {job.weights + weight * job.weight_stride + column, job.weight_stride,
            static_cast<int>(min<int64_t>(kSegment, job.width - column)), out + row * job.n_weights + weight,
            job.n_weights};
  }

  // Few weight rows: memory is the limit, so rows go straight from it into registers.
  template <int W>
  void stream(int64_t weight, int64_t weights) const {
    if constexpr (W > 1) {
      if (weights < W) return stream<W - 1>(weight, weights);
    }
    constexpr int kFitting = (kRegisters - 1) / (W + 1), R = kFitting < 4 ? kFitting : 4;
    static_assert(kRowMultiple % R == 0);
    // Weights that overflow the L1 cache are used a segment at a time on a group of rows.
    const int64_t group = W * job.width <= kL1Weights ? R : kStreamRows;
    const bool dense = !job.rows && job.row_stride == job.width;
    const int64_t prefetch_distance =
        max<int64_t>(group * job.width, 4 * kSegment);  // elements; any nearer would arrive late
    const T* next = static_cast<const T*>(job.acts) + first * job.width + prefetch_distance;
    for (int64_t start = 0; start < tiled_rows; start += group) {
      const int64_t end = min(start + group, tiled_rows);
      for (int64_t column = 0; column < job.width; column += kSegment) {
        for (int64_t row = start; row < end; row += R) {
          const T* rows[R];
          locate_rows(rows, row, column);
          const Panel segment = panel(row, weight, column);
          if (dense) touch_pages(next, R * segment.length);
          if (dense && group == R) tile<R, W>(rows, segment, MemoryAhead<T, R>{next});
          else tile<R, W>(rows, segment, get_next_rows<R>(row, column, start, end));
          next += R * segment.length;
        }
      }
    }
  }

  // Many weight rows: arithmetic is the limit, so a tile's rows are widened once and used for many.
  void multiply() const {
    alignas(64) float widened[kTileRows][kSegment + kLanes];
    for (int64_t from = 0; from < job.n_weights; from += kCachedWeights) {
      const int64_t to = min(from + kCachedWeights, job.n_weights);
      for (int64_t column = 0; column < job.width; column += kSegment) {
        const int length = panel(0, 0, column).length;
        for (int64_t row = 0; row < tiled_rows; row += kTileRows) {
          const T* rows[kTileRows];
          locate_rows(rows, row, column);
          const auto ahead = get_next_rows<kTileRows>(row, column, 0, tiled_rows);
          for (int r = 0; r < kTileRows; ++r) {
            int offset = 0;
            for (; offset + kLanes <= length; offset += kLanes) store(widened[r] + offset, load(rows[r] + offset));
            if (offset < length) store(widened[r] + offset, load_first(rows[r] + offset, length - offset));
          }
          for (int64_t weight = from, step_index = 0; weight < to; weight += kTileWeights, ++step_index) {
            const RowsAhead<T, 1> prefetch_row{{ahead.rows[min<int64_t>(step_index, kTileRows - 1)]}};
            tile_of<kTileRows, kTileWeights>(to - weight, widened, panel(row, weight, column), prefetch_row);
          }
        }
      }
    }
  }

  // The last few rows, which do not fill a tile.
  void score_remainder() const {
    for (int64_t weight = 0; weight < job.n_weights; weight += kDirectWeights) {
      for (int64_t column = 0; column < job.width; column += kSegment) {
        for (int64_t row = tiled_rows; row < count; ++row) {
          const T* rows[1];
          locate_rows(rows, row, column);
          tile_of<1, kDirectWeights>(job.n_weights - weight, rows, panel(row, weight, column), NothingAhead{});
        }
      }
    }
  }

  void fill_with_bias() const {
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t weight = 0; weight < job.n_weights; ++weight) out[row * job.n_weights + weight] = job.bias[weight];
    }
  }

  // The vector loop and its remainder round alike, so a score does not depend on its probe's index.
  void scale_and_add_bias() const {
    for (int64_t row = 0; row < count; ++row) {
      const Floats scale = broadcast(job.row_scales[first + row]);
      float* logits = out + row * job.n_weights;
      int64_t weight = 0;
      for (; weight + kLanes <= job.n_weights; weight += kLanes) {
        store(logits + weight, multiply_add(load(logits + weight), scale, load(job.bias + weight)));
      }
      for (; weight < job.n_weights; ++weight) {
        logits[weight] = multiply_add(broadcast(logits[weight]), scale, broadcast(job.bias[weight]))[0];
      }
    }
  }

  void run() const {
    constexpr bool kIsQuantized = sizeof(T) == 1;
    if constexpr (kIsQuantized) __builtin_memset(out, 0, count * job.n_weights * sizeof(float));
    else fill_with_bias();
    if (job.n_weights > kRegisters / 2) {
      multiply();
    } else if (job.n_weights > kDirectWeights) {
      stream<kDirectWeights>(0, job.n_weights / 2);
      stream<kDirectWeights>(job.n_weights / 2, job.n_weights - job.n_weights / 2);
    } else {
      stream<kDirectWeights>(0, job.n_weights);
    }
    score_remainder();
    if constexpr (kIsQuantized) scale_and_add_bias();
  }
};

}  // namespace

void score_block(const ScoreJob& job, int64_t first, int64_t count, float* out) {
  if (job.dtype == DType::bfloat16) Block<BFloat16>{job, first, count, out}.run();
  else if (job.dtype == DType::float16) Block<Float16>{job, first, count, out}.run();
  else if (job.dtype == DType::int8) Block<int8_t>{job, first, count, out}.run();
  else Block<float>{job, first, count, out}.run();
}

}  // namespace probestore::PS_TARGET
