// Drives the solver with the real kernels, and checks in double precision that it ends within 1e-4 of the optimum.
#include <cmath>
#include <numeric>
#include <vector>

#include "checks.h"
#include "fit/lbfgs.h"
#include "score/score.h"
#include "sums/sums.h"

using namespace probestore;
using Floats = std::vector<float>;

static void check_case(int rows, int width, int classes) {
  const int outputs = classes == 2 ? 1 : classes;
  Floats x(rows * width), labels(rows), zeros(width), ones(std::max(rows, width), 1.0f), direction(width);
  for (float& value : x) value = std::normal_distribution<float>()(generator);
  for (int row = 0; row < rows; ++row) x[row * width] += labels[row] = row % classes;
  direction[0] = 1;
  Floats probe(outputs * width), sums(probe), solved(2 * probe.size()), bias(outputs), solved_bias(2 * outputs);
  Floats shift(outputs * rows), residuals(shift), logits(shift);
  const double c_values[] = {0.01, 0.1};
  LbfgsSolver solver({outputs, rows, width, 2, 1, c_values, zeros.data(), direction.data(), ones.data()},
                     {labels.data(), ones.data(), zeros.data(), ones.data(), probe.data(), bias.data(), shift.data(),
                      residuals.data(), sums.data(), solved.data(), solved_bias.data()});
  ScoreJob job{};
  job.acts = x.data(), job.dtype = DType::float32, job.n_rows = rows, job.n_weights = outputs;
  job.row_stride = job.width = job.weight_stride = width;
  job.weights = probe.data(), job.bias = bias.data(), job.logits = logits.data();
  while (!solver.is_finished()) {
    score_cpu(job, 3);
    for (int cell = 0; cell < rows * outputs; ++cell) shift[cell] = logits[cell % rows * outputs + cell / rows];
    solver.line_search();
    sum_rows_cpu({x.data(), job.dtype, width, nullptr, rows, width, zeros.data(), residuals.data(), outputs},
                 sums.data(), 3);
    solver.update_direction();
  }

  job.weights = &solved[probe.size()], job.bias = &solved_bias[outputs];
  score_cpu(job, 1);
  std::vector<double> gradient(job.weights, job.weights + probe.size());
  for (double& value : gradient) value /= c_values[1];
  double objective = std::inner_product(gradient.begin(), gradient.end(), job.weights, 0.0) / 2;
  for (int row = 0; row < rows; ++row) {
    double total = outputs == 1;
    for (int output = 0; output < outputs; ++output) total += std::exp(logits[row * outputs + output]);
    objective += std::log(total);
    for (int output = 0; output < outputs; ++output) {
      const bool is_label = labels[row] == output + (outputs == 1);
      const double logit = logits[row * outputs + output], residual = std::exp(logit) / total - is_label;
      objective -= is_label * logit;
      for (int index = 0; index < width; ++index) gradient[output * width + index] += residual * x[row * width + index];
    }
  }
  // The penalty's curvature bounds the weights' optimality gap.
  const double gap_bound =
      std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0) * c_values[1] / 2;
  expect(!solver.is_unconverged() && gap_bound < 1e-4 * objective, "fit of " + std::to_string(rows) + " rows");
}

void check_fit() {
  check_case(9, 1, 2);
  check_case(1101, 37, 2);
  check_case(70, 83, 7);
}
