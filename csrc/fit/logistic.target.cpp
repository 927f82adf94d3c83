#include "fit/logistic.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

// Keeps denormal numbers, which are many times slower, out of the matrix products.
constexpr float kLowestLogit = -40;
constexpr int64_t kSummedRows = 1024;  // in float32, before their sums are widened

struct Sums {
  Floats slope, curvature, hessian_trace, error_probability;
};

// A lane is a row. Lanes past `count` have no weight.
template <bool Whole>
PS_INLINE void add_rows(const LogisticLine& line, Floats step, int64_t row, int count, Sums& sums) {
  const auto get = [&](const float* from) { return Whole ? load(from) : load_first(from, count); };
  const auto put = [&](float* to, Floats value) { __builtin_memcpy(to, &value, (Whole ? kLanes : count) * 4); };
  const auto compute_odds = [](Floats logit) { return exp2_nonpositive(max(logit, broadcast(kLowestLogit)) * kLog2e); };
  const auto logit = [&](int64_t index) {
    return multiply_add(step, get(line.shift + index), get(line.logits + index));
  };
  const int64_t stride = line.n_rows, end = line.outputs * stride;
  const Floats labels = get(line.labels + row), weights = get(line.weights + row);
  const bool binary = line.outputs == 1;

  Floats max_logit = binary ? Floats{} : logit(row);
  for (int64_t index = row; index < end; index += stride) max_logit = max(max_logit, logit(index));
  // The probability of a wrong class is never found as 1 - p: that is zero on separable rows, long before the optimum.
  const Floats reference_odds = binary ? compute_odds(-max_logit) : Floats{};
  Floats total = reference_odds, wrong = labels == 0 ? Floats{} : reference_odds, mean = {}, label = broadcast(binary);
  for (int64_t index = row; index < end; index += stride, label += 1) {
    const Floats odds = compute_odds(logit(index) - max_logit);
    put(line.residuals + index, odds);
    total += odds, wrong += labels == label ? Floats{} : odds, mean = multiply_add(odds, get(line.shift + index), mean);
  }
  const Floats inverse_total = 1 / total;
  wrong *= inverse_total, mean *= inverse_total, label = broadcast(binary);
  Floats variance = reference_odds * inverse_total * mean * mean, hessian_trace = {};
  for (int64_t index = row; index < end; index += stride, label += 1) {
    const Floats probability = get(line.residuals + index) * inverse_total, shift = get(line.shift + index);
    const Floats residual = weights * (labels == label ? -wrong : probability);
    put(line.residuals + index, residual);
    sums.slope = multiply_add(residual, shift, sums.slope);
    variance = multiply_add(probability * (shift - mean), shift - mean, variance);
    hessian_trace = multiply_add(probability, labels == label ? wrong : 1 - probability, hessian_trace);
  }
  sums.curvature += weights * variance, sums.hessian_trace += weights * hessian_trace,
      sums.error_probability += weights * wrong;
}

}  // namespace

LogisticPoint evaluate_logistic(const LogisticLine& source, float step) {
  const LogisticLine line = source;  // A copy, which stores cannot alias.
  LogisticPoint point{};
  for (int64_t row = 0; row < line.n_rows;) {
    const int64_t end = min(row + kSummedRows, line.n_rows);
    Sums sums{};
    for (; row + kLanes <= end; row += kLanes) add_rows<true>(line, broadcast(step), row, kLanes, sums);
    if (row < end) add_rows<false>(line, broadcast(step), row, end - row, sums);
    row = end;
    point.slope += sum_lanes(sums.slope), point.curvature += sum_lanes(sums.curvature);
    point.hessian_trace += sum_lanes(sums.hessian_trace), point.error_probability += sum_lanes(sums.error_probability);
  }
  return point;
}

}  // namespace probestore::PS_TARGET
