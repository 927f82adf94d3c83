#include "python/bindings.h"

#include "common/parallel.h"
#include "dequantize/dequantize.h"

namespace probestore {
namespace {

constexpr int64_t kTaskValues = 1 << 17;

// The job's inputs, with every index checked.
DequantizeJob parse_inputs(py::handle values_in, py::handle token_scales_in, py::handle statistics_in,
                           py::handle rows_in, py::handle groups_in) {
  const Array values("values", values_in), token_scales("token_scales", token_scales_in);
  const Array statistics("channel_statistics", statistics_in);
  for (const Array* array : {&values, &token_scales, &statistics}) array->require_device(kCpu).require_contiguous();
  DequantizeJob job{};
  job.values = values.require_dtype({DType::int8}).require_shape({kAnySize, kAnySize}).as<int8_t>();
  const int64_t stored_count = job.row_count = values.shape[0];
  job.width = values.shape[1];
  job.token_scales = token_scales.require_dtype({DType::float32}).require_shape({stored_count}).as<float>();
  job.channel_statistics =
      statistics.require_dtype({DType::float32}).require_shape({kAnySize, 2, job.width}).as<float>();
  if (!rows_in.is_none()) {
    const Array rows("rows", rows_in);
    rows.require_dtype({DType::int64}).require_shape({kAnySize}).require_device(kCpu).require_contiguous();
    job.rows = rows.as<int64_t>(), job.row_count = rows.shape[0];
  }
  if (!groups_in.is_none()) {
    const Array groups("groups", groups_in);
    groups.require_dtype({DType::int32}).require_shape({stored_count}).require_device(kCpu).require_contiguous();
    job.groups = groups.as<int32_t>();
  }
  for (int64_t index = 0; index < job.row_count; ++index) {
    const int64_t row = job.rows ? job.rows[index] : index;
    if (row < 0 || row >= stored_count) {
      values.fail("have row " + std::to_string(row), std::to_string(stored_count) + " rows");
    }
    if (const int64_t group = job.groups ? job.groups[row] : 0; group < 0 || group >= statistics.shape[0]) {
      statistics.fail("have group " + std::to_string(group), std::to_string(statistics.shape[0]) + " groups");
    }
  }
  return job;
}

void dequantize_rows(py::handle values, py::handle token_scales, py::handle statistics, py::handle rows,
                     py::handle groups, py::handle out_in, int threads) {
  DequantizeJob job = parse_inputs(values, token_scales, statistics, rows, groups);
  const Array out("out", out_in);
  out.require_dtype({DType::bfloat16, DType::float32}).require_shape({job.row_count, job.width});
  job.out = out.require_device(kCpu).require_contiguous().data, job.out_dtype = out.dtype;
  py::gil_scoped_release unlocked;
  const int64_t task_rows = ceil_div(kTaskValues, job.width + 1);
  parallel_for(ceil_div(job.row_count, task_rows), threads, [&](int64_t task, int) {
    PS_DISPATCH(dequantize_block)(job, task * task_rows, std::min(task_rows, job.row_count - task * task_rows));
  });
}

void average_quantized_rows(py::handle values, py::handle token_scales, py::handle statistics, py::handle rows,
                            py::handle offsets_in, py::handle out_in) {
  const DequantizeJob job = parse_inputs(values, token_scales, statistics, rows, py::none());
  const Array indices("rows", rows), offsets("offsets", offsets_in), out("out", out_in);
  offsets.require_dtype({DType::int64}).require_shape({kAnySize}).require_device(kCpu).require_contiguous();
  const int64_t mean_count = offsets.shape[0], *starts = offsets.as<int64_t>();
  out.require_dtype({DType::float32}).require_shape({mean_count, job.width}).require_device(kCpu).require_contiguous();
  py::gil_scoped_release unlocked;
  for (int64_t index = 0; index < mean_count; ++index) {
    const int64_t start = starts[index], stop = index + 1 < mean_count ? starts[index + 1] : indices.shape[0];
    if (start < 0 || start >= stop || stop > job.row_count) {
      offsets.fail("increase, from 0 to below the length of rows", "hold " + std::to_string(start));
    }
    PS_DISPATCH(average_block)(job, start, stop - start, out.as<float>() + index * job.width);
  }
}

const Bindings registered([](py::module_& module) {
  module.def("dequantize_rows", dequantize_rows).def("average_quantized_rows", average_quantized_rows);
});

}  // namespace
}  // namespace probestore
