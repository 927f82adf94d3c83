#include "fit/lbfgs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "score/score.h"
#include "sums/sums.h"

namespace probestore {
namespace {

constexpr size_t kHistorySize = 6, kMaxIterations = 2000;
constexpr int kMaxLineSteps = 30;
// Fractions of the objective. kTolerance bounds both the optimality gap and the decrease over the last quarter of the
// iterations. kStallTolerance ends a solve whose bound on the gap stays too high because of rounding.
constexpr double kTolerance = 9e-5, kStallTolerance = 5e-7;

// Separate sums let the compiler use vectors.
template <class Term>
double sum_terms(int64_t count, const Term& term) {
  constexpr int kSums = 16;
  float sums[kSums] = {};
  int64_t index = 0;
  for (; index + kSums <= count; index += kSums) {
    for (int i = 0; i < kSums; ++i) sums[i] += term(index + i);
  }
  for (; index < count; ++index) sums[0] += term(index);
  return std::accumulate(sums, sums + kSums, 0.0);
}

double dot(const std::vector<float>& a, const std::vector<float>& b, int64_t count) {
  return sum_terms(count, [&](int64_t index) { return a[index] * b[index]; });
}

double dot(const std::vector<float>& a, const std::vector<float>& b) { return dot(a, b, a.size()); }

void add(float* to, float scale, const float* from, int64_t count) {
  for (int64_t index = 0; index < count; ++index) to[index] += scale * from[index];
}

void add(std::vector<float>& to, float scale, const std::vector<float>& from) {
  add(to.data(), scale, from.data(), to.size());
}

}  // namespace

LbfgsSolver::LbfgsSolver(const FitSettings& settings, const FitArrays& arrays)
    : settings_(settings), arrays_(arrays), n_weights_(settings.outputs * settings.width) {
  parameters_ = gradient_ = direction_ = last_solution_ = Vector(n_weights_ + settings.outputs);
  logits_.resize(settings.outputs * settings.n_rows);
}

// Newton steps in a bracket.
void LbfgsSolver::line_search() {
  const LogisticLine line{logits_.data(),    arrays_.shift,     arrays_.labels,  arrays_.weights,
                          arrays_.residuals, settings_.outputs, settings_.n_rows};
  const double linear = get_penalty() * dot(parameters_, direction_, n_weights_);
  const double quadratic = get_penalty() * dot(direction_, direction_, n_weights_),
               first_slope = dot(gradient_, direction_);
  double low = 0, high = INFINITY;
  step_ = !(first_slope < 0) ? 0 : is_warm_start_ || decreases_.empty() || step_ == 0 ? 1 : step_;
  for (int attempt = 1;; ++attempt) {
    point_ = PS_DISPATCH(evaluate_logistic)(line, step_);
    const double slope = point_.slope + linear + step_ * quadratic;
    if (step_ == 0 || std::abs(slope) <= -0.1 * first_slope || attempt == kMaxLineSteps) break;
    (slope < 0 ? low : high) = step_;
    // Far from the minimum the loss is nearly linear, so the Newton step is capped.
    const double newton = std::min(step_ - slope / (point_.curvature + quadratic + 1e-30), 100 * step_);
    step_ = low < newton && newton < high ? newton : std::isinf(high) ? 2 * low : (3 * low + high) / 4;
  }
  add(logits_.data(), step_, arrays_.shift, logits_.size());
  add(parameters_, step_, direction_);
  if (!is_warm_start_) decreases_.push_back(-step_ * first_slope / 2);
}

void LbfgsSolver::update_direction() {
  CorrectionPair pair{direction_, gradient_, 0};
  compute_gradient();
  for (size_t index = 0; index < gradient_.size(); ++index) {
    pair.s[index] *= static_cast<float>(step_), pair.y[index] = gradient_[index] - pair.y[index];
  }
  if (const double curvature = dot(pair.s, pair.y); curvature > 1e-30) {
    pair.rho = 1 / curvature;
    pairs_.push_back(std::move(pair));
    if (pairs_.size() > kHistorySize) pairs_.pop_front();
  }
  is_warm_start_ = false;
  compute_direction();
  is_unconverged_ |= decreases_.size() == kMaxIterations;
  if (has_converged() || decreases_.size() == kMaxIterations) advance_c();
  unstandardize(direction_, arrays_.probe, arrays_.bias);
}

void LbfgsSolver::compute_gradient() {
  const int64_t width = settings_.width, rows = settings_.n_rows;
  for (int64_t output = 0; output < settings_.outputs; ++output) {
    const float total = sum_terms(rows, [&](int64_t row) { return arrays_.residuals[output * rows + row]; });
    for (int64_t index = 0; index < width; ++index) {
      const float centered = arrays_.sums[output * width + index] - total * arrays_.means[index];
      gradient_[output * width + index] = centered * arrays_.inverse_scales[index];
    }
    gradient_[n_weights_ + output] = total;
  }
  add(gradient_.data(), get_penalty(), parameters_.data(), n_weights_);
}

// The two-loop recursion.
void LbfgsSolver::compute_direction() {
  std::transform(gradient_.begin(), gradient_.end(), direction_.begin(), std::negate<>());
  double alphas[kHistorySize];
  for (size_t i = pairs_.size(); i--;) {
    alphas[i] = dot(pairs_[i].s, direction_) * pairs_[i].rho;
    add(direction_, -alphas[i], pairs_[i].y);
  }
  precondition(direction_);
  for (size_t i = 0; i < pairs_.size(); ++i) {
    add(direction_, alphas[i] - dot(pairs_[i].y, direction_) * pairs_[i].rho, pairs_[i].s);
  }
}

// Applies the inverse of (hessian_trace x correlation + penalty).
void LbfgsSolver::precondition(Vector& vector) const {
  const int64_t outputs = settings_.outputs, width = settings_.width, rank = settings_.rank;
  const auto inverse = [&](int64_t i) { return 1 / (get_mean_curvature() * settings_.variances[i] + get_penalty()); };
  const Vector zeros(std::max(outputs, width));
  Vector projections(rank * outputs), scaled(projections.size());
  ScoreJob job{};
  job.acts = settings_.directions, job.dtype = DType::float32, job.n_rows = rank, job.n_weights = outputs;
  job.row_stride = job.width = job.weight_stride = width;
  job.weights = vector.data(), job.bias = zeros.data(), job.logits = projections.data();
  score_cpu(job, 1);
  for (int64_t i = 0; i < rank; ++i) {
    const float scale_difference = inverse(i) - inverse(0);
    for (int64_t output = 0; output < outputs; ++output)
      scaled[output * rank + i] = projections[i * outputs + output] * scale_difference;
  }
  const float default_scale = inverse(0);
  for (int64_t index = 0; index < n_weights_; ++index) vector[index] *= default_scale;
  for (int64_t output = 0; output < outputs; ++output) vector[n_weights_ + output] /= get_mean_curvature();
  const SumJob sum_job{job.acts, job.dtype, width, nullptr, rank, width, zeros.data(), scaled.data(), outputs};
  PS_DISPATCH(sum_block)(sum_job, 0, rank, 0, width, vector.data());
}

bool LbfgsSolver::has_converged() const {
  const double objective = point_.error_probability + get_penalty() * dot(parameters_, parameters_, n_weights_) / 2;
  // The penalty's curvature bounds the optimality gap. The intercepts have only that of the loss.
  const float* intercepts = gradient_.data() + n_weights_;
  const double gap_bound =
      dot(gradient_, gradient_) / get_penalty() +
      std::inner_product(intercepts, intercepts + settings_.outputs, intercepts, 0.0) / get_mean_curvature();
  const double recent_decrease = std::accumulate(decreases_.end() - (decreases_.size() + 3) / 4, decreases_.end(), 0.0);
  return decreases_.size() > 1 &&
         !(recent_decrease > (gap_bound / 2 <= kTolerance * objective ? kTolerance : kStallTolerance) * objective);
}

void LbfgsSolver::advance_c() {
  unstandardize(parameters_, arrays_.solved_probes + c_index_ * n_weights_,
                arrays_.solved_bias + c_index_ * settings_.outputs);
  const double old_penalty = get_penalty();
  if (++c_index_ == settings_.c_count) return;
  add(gradient_.data(), get_penalty() - old_penalty, parameters_.data(), n_weights_);
  direction_ = parameters_;
  add(direction_, -1, last_solution_);
  last_solution_ = parameters_;
  pairs_.clear(), decreases_.clear(), is_warm_start_ = true;
}

void LbfgsSolver::unstandardize(const Vector& vector, float* probe, float* bias) const {
  const int64_t width = settings_.width;
  for (int64_t output = 0; output < settings_.outputs; ++output, probe += width) {
    double offset = 0;
    for (int64_t index = 0; index < width; ++index)
      probe[index] = vector[output * width + index] * arrays_.inverse_scales[index];
    for (int64_t index = 0; index < width; ++index)
      offset += probe[index] * (double{settings_.center[index]} + arrays_.means[index]);
    bias[output] = vector[n_weights_ + output] - offset;
  }
}

}  // namespace probestore
