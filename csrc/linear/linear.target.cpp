#include "linear/linear.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kPanel = Linear::kPanel, kVectors = kPanel / kLanes, kPrefetchParts = 4;
constexpr int kOneRowPanels = kVectors >= 4 ? 2 : 4;  // enough independent sums to hide the multiply-add's latency

// The weights of input `half` within the word.
template <int kInputsPerWord>
PS_INLINE Floats load_weights(const float* words, int half) {
  if constexpr (kInputsPerWord == 1) return load(words);
  else return (Floats)(half ? read<Words>(words) & 0xffff0000u : read<Words>(words) << 16);
}

// R rows times the P panels at `weights`. It prefetches kPrefetchStep floats for each word of the depth, from `ahead`.
template <int kInputsPerWord, int R, int P, int kPrefetchStep>
void multiply_tile(const Linear& job, int64_t row, int64_t row_count, int64_t panel, const float* weights,
                   const float* ahead) {
  if constexpr (R > 1) {
    if (row_count < R) {
      return multiply_tile<kInputsPerWord, R - 1, P, kPrefetchStep>(job, row, row_count, panel, weights, ahead);
    }
  }
  const int64_t inputs = job.inputs, depth = inputs / kInputsPerWord, panel_size = depth * kPanel;
  const float* rows = job.rows + row * inputs;
  Floats sums[R][P * kVectors];
  PS_UNROLL for (int r = 0; r < R; ++r) PS_UNROLL for (int v = 0; v < P * kVectors; ++v) sums[r][v] =
      load(job.bias + panel * kPanel + v * kLanes);
  for (int64_t k = 0; k < depth; ++k) {
    PS_UNROLL for (int p = 0; p < P; ++p)
        __builtin_prefetch(ahead + p * panel_size + k * kPrefetchStep, 0, P > 1 ? 0 : 2);
    PS_UNROLL for (int half = 0; half < kInputsPerWord; ++half) PS_UNROLL for (int p = 0; p < P; ++p) {
      Floats column[kVectors];
      PS_UNROLL for (int v = 0; v < kVectors; ++v) column[v] =
          in_register(load_weights<kInputsPerWord>(weights + p * panel_size + k * kPanel + v * kLanes, half));
      PS_UNROLL for (int r = 0; r < R; ++r) {
        const Floats input = broadcast(rows[r * inputs + k * kInputsPerWord + half]);
        PS_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][p * kVectors + v] =
            multiply_add(input, column[v], sums[r][p * kVectors + v]);
      }
    }
  }
  float* out = job.out + (row * job.panels + panel) * kPanel;
  PS_UNROLL for (int r = 0; r < R; ++r) PS_UNROLL for (int v = 0; v < P * kVectors; ++v)
      store(out + r * job.panels * kPanel + v * kLanes, sums[r][v]);
}

template <int kInputsPerWord>
void multiply_block(const Linear& job, int64_t first_row, int64_t end_row, int64_t panel, int64_t end_panel) {
  const int64_t panel_size = job.inputs / kInputsPerWord * kPanel;
  for (; end_row - first_row == 1 && panel + kOneRowPanels <= end_panel; panel += kOneRowPanels) {
    const float* next = job.weights + min(panel + kOneRowPanels, job.panels - kOneRowPanels) * panel_size;
    multiply_tile<kInputsPerWord, 1, kOneRowPanels, kPanel>(job, first_row, 1, panel, job.weights + panel * panel_size,
                                                            next);
  }
  constexpr int kStep = kPanel / kPrefetchParts;
  for (; panel < end_panel; ++panel) {
    // Between them, the first tiles bring the next panel in from memory.
    const float* next = job.weights + min(panel + 1, job.panels - 1) * panel_size;
    for (int64_t row = first_row, tile = 0; row < end_row; row += Linear::kTileRows, ++tile) {
      const float* ahead = next + tile % kPrefetchParts * (panel_size / kPrefetchParts);
      multiply_tile<kInputsPerWord, Linear::kTileRows, 1, kStep>(job, row, end_row - row, panel,
                                                                 job.weights + panel * panel_size, ahead);
    }
  }
}

// Widening bfloat16 inside a tile costs up to 30% with AVX2, so several tiles share one widened panel in `scratch`.
void multiply_widened_block(const Linear& job, int64_t first_row, int64_t end_row, int64_t panel, int64_t end_panel,
                            float* scratch) {
  const int64_t panel_size = job.inputs / 2 * kPanel;
  for (; panel < end_panel; ++panel) {
    const float *words = job.weights + panel * panel_size, *next = words + (panel + 1 < job.panels) * panel_size;
    for (int64_t offset = 0; offset < panel_size; offset += kPanel) {
      PS_UNROLL for (int half = 0; half < 2; ++half) PS_UNROLL for (int v = 0; v < kVectors; ++v)
          store(scratch + 2 * offset + half * kPanel + v * kLanes, load_weights<2>(words + offset + v * kLanes, half));
    }
    for (int64_t row = first_row, tile = 0; row < end_row; row += Linear::kTileRows, ++tile) {
      const float* ahead = next + tile % 2 * (panel_size / 2);
      multiply_tile<1, Linear::kTileRows, 1, kPanel / 4>(job, row, end_row - row, panel, scratch, ahead);
    }
  }
}

}  // namespace

void linear_block(const Linear& job, int64_t first_row, int64_t end_row, int64_t panel, int64_t end_panel,
                  float* scratch) {
  if (job.is_bfloat16 && end_row - first_row > Linear::kTileRows) {
    return multiply_widened_block(job, first_row, end_row, panel, end_panel, scratch);
  }
  (job.is_bfloat16 ? multiply_block<2> : multiply_block<1>)(job, first_row, end_row, panel, end_panel);
}

}  // namespace probestore::PS_TARGET
