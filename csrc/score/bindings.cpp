#include "python/bindings.h"

#include "score/score.h"

namespace probestore {
namespace {

bool score(py::handle acts_in, py::handle weights_in, py::handle bias_in, py::handle rows_in, py::handle classes_in,
           py::handle out_in, int threads, uintptr_t stream) {
  const Array acts("acts", acts_in), weights("weights", weights_in), bias("bias", bias_in), out("out", out_in);
  acts.require_dtype({DType::bfloat16, DType::float16, DType::float32});
  acts.require_shape({kAnySize, kAnySize}).require_contiguous_rows();
  const int64_t width = acts.shape[1];
  const bool fused = !classes_in.is_none(), stacked = fused && weights.ndim == 3;
  const int64_t n_weights = weights.shape[0] * (stacked ? weights.shape[1] : 1);
  if (stacked) {
    weights.require_shape({kAnySize, kAnySize, width});
    bias.require_shape({weights.shape[0], weights.shape[1]});
  } else {
    weights.require_shape({kAnySize, width});
    bias.require_shape({n_weights});
  }
  for (const Array* array : {&weights, &bias, &out}) {
    array->require_dtype({DType::float32}).require_device(acts.device).require_contiguous();
  }

  ScoreJob job{};
  job.acts = acts.data, job.dtype = acts.dtype, job.row_stride = acts.strides[0];
  job.n_rows = acts.shape[0], job.width = width;
  job.weights = weights.as<float>(), job.n_weights = n_weights, job.weight_stride = width;
  job.bias = bias.as<float>();
  if (!rows_in.is_none()) {
    const Array rows("rows", rows_in);
    rows.require_dtype({DType::int64}).require_shape({kAnySize}).require_device(acts.device).require_contiguous();
    job.rows = rows.as<int64_t>(), job.n_rows = rows.shape[0];
  }
  if (fused) {
    job.group = weights.shape[weights.ndim - 2];
    if (job.group == 0) weights.fail("have a row for each class", "none");
    const Array classes("classes", classes_in);
    classes.require_dtype({DType::int64}).require_device(acts.device).require_contiguous();
    for (const Array* array : {&classes, &out}) {
      stacked ? array->require_shape({job.n_rows, weights.shape[0]}) : array->require_shape({job.n_rows});
    }
    job.classes = classes.as<int64_t>(), job.margins = out.as<float>();
  } else {
    job.logits = out.require_shape({job.n_rows, n_weights}).as<float>();
  }
  return run_on(acts.device, stream, [&] { score_cpu(job, threads); }, [&](auto on) { score_cuda(job, on); });
}

void score_quantized(py::handle values_in, py::handle token_scales_in, py::handle weights_in, py::handle bias_in,
                     py::handle out_in, int threads) {
  const Array values("values", values_in), token_scales("token_scales", token_scales_in);
  const Array weights("weights", weights_in), bias("bias", bias_in), out("out", out_in);
  values.require_dtype({DType::int8}).require_device(kCpu).require_shape({kAnySize, kAnySize}).require_contiguous();
  for (const Array* array : {&token_scales, &weights, &bias, &out}) {
    array->require_dtype({DType::float32}).require_device(kCpu).require_contiguous();
  }
  ScoreJob job{};
  job.acts = values.data, job.dtype = values.dtype, job.n_rows = values.shape[0];
  job.width = job.row_stride = job.weight_stride = values.shape[1];
  job.weights = weights.require_shape({kAnySize, job.width}).as<float>(), job.n_weights = weights.shape[0];
  job.bias = bias.require_shape({job.n_weights}).as<float>();
  job.row_scales = token_scales.require_shape({job.n_rows}).as<float>();
  job.logits = out.require_shape({job.n_rows, job.n_weights}).as<float>();
  py::gil_scoped_release unlocked;
  score_cpu(job, threads);
}

const Bindings registered([](py::module_& module) {
  module.def("score", score).def("score_quantized", score_quantized);
});

}  // namespace
}  // namespace probestore
