#include "python/bindings.h"

#include "common/parallel.h"
#include "norm/norm.h"

namespace probestore {
namespace {

constexpr int64_t kTaskFloats = 1 << 15;

void rms_norm(py::handle rows_in, py::handle weight_in, py::handle out_in, float epsilon, int threads) {
  const Array rows("rows", rows_in), weight("weight", weight_in), out("out", out_in);
  const int64_t width = weight.require_shape({kAnySize}).shape[0];
  const int64_t row_count = rows.require_shape({kAnySize, width}).shape[0];
  out.require_shape({row_count, width});
  for (const Array* array : {&rows, &weight, &out}) {
    array->require_dtype({DType::float32}).require_device(kCpu).require_contiguous();
  }
  const int64_t task_rows = ceil_div(kTaskFloats, width + 1);
  py::gil_scoped_release unlocked;
  parallel_for(ceil_div(row_count, task_rows), threads, [&](int64_t task, int) {
    const int64_t row = task * task_rows;
    PS_DISPATCH(rms_norm_rows)(rows.as<float>() + row * width, weight.as<float>(), out.as<float>() + row * width,
                               std::min(task_rows, row_count - row), width, epsilon);
  });
}

const Bindings registered([](py::module_& module) { module.def("rms_norm", rms_norm); });

}  // namespace
}  // namespace probestore
