// One point of a line search on a logistic regression: all that the solver needs of the loss, in one pass.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"

namespace probestore {

// One output stands for two classes, of which the first has a logit of zero.
struct LogisticLine {
  const float *logits, *shift;    // [outputs, rows]
  const float *labels, *weights;  // [rows]; labels are class numbers
  float* residuals;               // [outputs, rows]: the loss's gradient in the logits
  int64_t outputs, n_rows;
};

// Weighted sums over the rows.
struct LogisticPoint {
  double slope, curvature;   // along the line
  double hessian_trace;      // the second derivative in one logit, summed over the outputs
  double error_probability;  // the probability of a wrong class, which the loss never falls below
};

// The point logits + step * shift. Writes the residuals there.
PS_DECLARE(LogisticPoint evaluate_logistic(const LogisticLine& line, float step))

}  // namespace probestore
