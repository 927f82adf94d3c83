// Gathers int8 rows and converts them to floats, in one pass over memory.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"
#include "common/dtype.h"

namespace probestore {

struct DequantizeJob {
  const int8_t* values;             // [any, width]
  const float* token_scales;        // one for each row of `values`
  const float* channel_statistics;  // [groups, 2, width]: centres, then scales
  const int32_t* groups;            // the group of each row of `values`, or null for group 0
  const int64_t* rows;              // which rows of `values`, or null for all in order
  int64_t row_count, width;
  void* out;  // [row_count, width]
  DType out_dtype;
};

// Writes rows [first, first + count) of the output.
PS_DECLARE(void dequantize_block(const DequantizeJob& job, int64_t first, int64_t count))

// Writes the float32 mean of the rows `rows[first, first + count)` of group 0 to `mean` [width].
PS_DECLARE(void average_block(const DequantizeJob& job, int64_t first, int64_t count, float* mean))

}  // namespace probestore
