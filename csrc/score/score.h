// Linear probes over rows of activations.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"
#include "common/dtype.h"

namespace probestore {

struct ScoreJob {
  const void* acts;
  DType dtype;
  int64_t row_stride;   // in elements
  const int64_t* rows;  // which rows of `acts`, or null for all in order
  int64_t n_rows, width;
  const float* weights;  // [n_weights, width]
  int64_t n_weights, weight_stride;
  const float* bias;  // [n_weights]
  // For int8 `acts`, which only the CPU scores, and never with `rows`: a factor of each row's products.
  const float* row_scales;

  // Either logits [n_rows, n_weights] are written, or classes and margins [n_rows, n_weights / group], where
  // each `group` consecutive weight rows are one probe.
  float* logits;
  int64_t* classes;
  float* margins;
  int64_t group;
};

void score_cpu(ScoreJob job, int threads);
void score_cuda(const ScoreJob& job, uintptr_t stream);

constexpr int64_t kRowMultiple = 12;  // rows that fill whole tiles on every target

// The logits of rows [first, first + count), into out[count, n_weights].
PS_DECLARE(void score_block(const ScoreJob& job, int64_t first, int64_t count, float* out))

}  // namespace probestore
