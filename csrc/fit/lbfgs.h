// Preconditioned L-BFGS on one logistic regression, from its strongest penalty to its weakest.
//
// It never reads the rows. The caller does, twice an iteration and for many solvers at once, wherever they are: it
// scores them with a direction, and sums them by their residuals. Logits are linear along a direction, so the line
// search needs no more. Each C starts along the line through the two solutions before it, which takes a third of
// the iterations that starting from zero does.
#pragma once

#include <deque>
#include <vector>

#include "fit/logistic.h"

namespace probestore {

// What the solvers of one fit share.
struct FitSettings {
  int64_t outputs, n_rows, width, c_count, rank;
  const double* c_values;  // rising values of C
  const float* center;     // [width]
  // A sketch of the channels' correlations. Every other direction is taken to have the first variance, the least.
  const float* directions;  // [rank, width]
  const float* variances;   // [rank]
};

struct FitArrays {
  const float *labels, *weights;        // [rows]
  const float *means, *inverse_scales;  // [width], of rows less the center
  float *probe, *bias;                  // [outputs, width] and [outputs]: the direction, for raw rows
  const float* shift;                   // [outputs, rows]: their scores with it
  float* residuals;                     // [outputs, rows]
  const float* sums;                    // [outputs, width]: of rows less the center, by those residuals
  float *solved_probes, *solved_bias;   // [c_count, outputs, width] and [c_count, outputs], for raw rows
};

class LbfgsSolver {
 public:
  LbfgsSolver(const FitSettings& settings, const FitArrays& arrays);

  // From `shift`, moves to near the minimum along the direction, and writes `residuals`. The first shift is zero.
  void line_search();
  // From `sums`, writes the next `probe` and `bias`, or finishes.
  void update_direction();

  bool is_finished() const { return c_index_ == settings_.c_count; }
  bool is_unconverged() const { return is_unconverged_; }

 private:
  // Standardised weights [outputs, width], and then the intercepts.
  using Vector = std::vector<float>;
  struct CorrectionPair {
    Vector s, y;
    double rho;
  };

  double get_penalty() const { return 1 / settings_.c_values[c_index_]; }
  double get_mean_curvature() const { return point_.hessian_trace / settings_.outputs + 1e-20; }
  void compute_gradient();
  void compute_direction();
  void precondition(Vector& vector) const;
  bool has_converged() const;
  void advance_c();
  void unstandardize(const Vector& vector, float* probe, float* bias) const;

  FitSettings settings_;
  FitArrays arrays_;
  int64_t n_weights_, c_index_ = 0;
  Vector parameters_, gradient_, direction_, last_solution_, logits_;
  std::deque<CorrectionPair> pairs_;
  std::vector<double> decreases_;  // of this C's iterations
  LogisticPoint point_{};
  double step_ = 1;
  bool is_warm_start_ = true, is_unconverged_ = false;
};

}  // namespace probestore
