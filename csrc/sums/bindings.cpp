#include "python/bindings.h"

#include "sums/sums.h"

namespace probestore {
namespace {

// Returns false for rows on a GPU, where torch's products serve.
bool sum_rows(py::handle acts_in, py::handle rows_in, py::handle center_in, py::handle weights_in, py::handle out_in,
              int threads, uintptr_t) {
  const Array acts("acts", acts_in), rows("rows", rows_in), center("center", center_in);
  const Array weights("weights", weights_in), out("out", out_in);
  acts.require_dtype({DType::bfloat16, DType::float16, DType::float32});
  acts.require_shape({kAnySize, kAnySize}).require_contiguous_rows();
  rows.require_dtype({DType::int64}).require_shape({kAnySize}).require_device(acts.device).require_contiguous();
  center.require_shape({acts.shape[1]}), weights.require_shape({kAnySize, rows.shape[0]});
  out.require_shape({weights.shape[0], acts.shape[1]});
  for (const Array* array : {&center, &weights, &out}) {
    array->require_dtype({DType::float32}).require_device(acts.device).require_contiguous();
  }
  if (acts.device != kCpu) return false;
  const SumJob job{acts.data,     acts.dtype,         acts.strides[0],     rows.as<int64_t>(), rows.shape[0],
                   acts.shape[1], center.as<float>(), weights.as<float>(), weights.shape[0]};
  py::gil_scoped_release release;
  sum_rows_cpu(job, out.as<float>(), threads);
  return true;
}

const Bindings registered([](py::module_& module) { module.def("sum_rows", sum_rows); });

}  // namespace
}  // namespace probestore
