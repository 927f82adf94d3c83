// A float32 linear layer, with its weights laid out once in panels of outputs.
//
// Weights that are exactly bfloat16 are held as that, which halves the memory traffic and changes no result. Each
// 32-bit word then holds one output's weights for two consecutive inputs.
//
// Each output is one chain of multiply-adds over the inputs in order, so it does not depend on the other rows.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"

namespace probestore {

struct Linear {
  static constexpr int kPanel = 16;
  static constexpr int kTileRows = 6;

  const float* rows;     // [n_rows, inputs]
  const float* weights;  // [panels, inputs, kPanel], or words [panels, inputs / 2, kPanel]
  const float* bias;     // [panels * kPanel]
  float* out;            // [n_rows, panels * kPanel]
  int64_t n_rows, inputs, panels;
  bool is_bfloat16;
};

// `scratch` holds one float32 panel. Only bfloat16 weights with more than kTileRows rows use it.
PS_DECLARE(void linear_block(const Linear& job, int64_t row, int64_t end_row, int64_t panel, int64_t end_panel,
                             float* scratch))

}  // namespace probestore
