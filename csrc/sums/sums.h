// Weighted sums of rows of activations: the transpose of scoring, and a fit's gradient.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"
#include "common/dtype.h"

namespace probestore {

struct SumJob {
  const void* acts;
  DType dtype;
  int64_t row_stride;   // in elements
  const int64_t* rows;  // which rows of `acts`, or null for all in order
  int64_t n_rows, width;
  const float* center;   // [width], taken from each row, so that a large mean costs no digits
  const float* weights;  // [n_sums, n_rows]
  int64_t n_sums;
};

// Writes out[n_sums, width]. The result does not depend on the threads.
void sum_rows_cpu(const SumJob& job, float* out, int threads);

// Adds the terms of some rows to some columns of out[n_sums, width].
PS_DECLARE(void sum_block(const SumJob& job, int64_t row, int64_t end_row, int64_t column, int64_t end, float* out))

}  // namespace probestore
