#include "python/bindings.h"

#include <numeric>

#include "common/parallel.h"
#include "fit/lbfgs.h"

namespace probestore {
namespace {

// `fit` is a probestore.kernels.lbfgs.LbfgsBatch. Returns the number of solvers that did not converge.
int solve_lbfgs(py::handle fit, int threads) {
  std::vector<py::object> references;
  const auto array = [&](const char* name, std::initializer_list<int64_t> shape, DType dtype = DType::float32) {
    Array view(name, references.emplace_back(fit.attr(name)));
    view.require_dtype({dtype}).require_shape(shape).require_device(kCpu).require_contiguous();
    if (std::count(view.shape, view.shape + view.ndim, 0)) view.fail("have at least one element", "0");
    return view;
  };
  const Array shifts = array("shifts", {kAnySize, kAnySize, kAnySize});
  const Array directions = array("directions", {kAnySize, kAnySize});
  const Array c_values = array("c_values", {kAnySize}, DType::float64);
  const int64_t count = shifts.shape[0], outputs = shifts.shape[1], rows = shifts.shape[2];
  const int64_t rank = directions.shape[0], width = directions.shape[1], c_count = c_values.shape[0];
  const FitSettings settings{outputs,
                             rows,
                             width,
                             c_count,
                             rank,
                             c_values.as<double>(),
                             array("center", {width}).as<float>(),
                             directions.as<float>(),
                             array("variances", {rank}).as<float>()};
  std::vector<LbfgsSolver> solvers;
  for (int64_t index = 0; index < count; ++index) {
    const auto get_slice = [&](const char* name, std::initializer_list<int64_t> shape) {
      return array(name, shape).as<float>() +
             index * std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies<>());
    };
    solvers.emplace_back(
        settings, FitArrays{get_slice("labels", {count, rows}), get_slice("weights", {count, rows}),
                            get_slice("means", {count, width}), get_slice("inverse_scales", {count, width}),
                            get_slice("probes", {count, outputs, width}), get_slice("bias", {count, outputs}),
                            get_slice("shifts", {count, outputs, rows}), get_slice("residuals", {count, outputs, rows}),
                            get_slice("sums", {count, outputs, width}),
                            get_slice("solved_probes", {count, c_count, outputs, width}),
                            get_slice("solved_bias", {count, c_count, outputs})});
  }

  std::vector<int64_t> active(count);
  std::iota(active.begin(), active.end(), 0);
  const auto advance = [&](void (LbfgsSolver::*stage)(), const char* callback_name) {
    {
      py::gil_scoped_release release;
      parallel_for_allocating(active.size(), threads, [&](int64_t task, int) { (solvers[active[task]].*stage)(); });
    }
    active.erase(std::remove_if(active.begin(), active.end(), [&](int64_t i) { return solvers[i].is_finished(); }),
                 active.end());
    py::list unfinished;
    for (int64_t index : active) unfinished.append(index);
    if (!active.empty()) fit.attr(callback_name)(unfinished);
  };
  while (!active.empty())
    advance(&LbfgsSolver::line_search, "sum_rows"), advance(&LbfgsSolver::update_direction, "score_rows");
  return std::count_if(solvers.begin(), solvers.end(),
                       [](const LbfgsSolver& solver) { return solver.is_unconverged(); });
}

const Bindings registered([](py::module_& module) { module.def("solve_lbfgs", solve_lbfgs); });

}  // namespace
}  // namespace probestore
