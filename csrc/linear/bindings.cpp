#include "python/bindings.h"

#include <memory>

#include "common/parallel.h"
#include "linear/linear.h"

namespace probestore {
namespace {

constexpr int64_t kBlockFloats = 1 << 16;  // a block of rows stays in the L2 cache while panels pass
constexpr int64_t kMinBlockRows = 48, kTasksPerThread = 4;

struct alignas(64) PanelRow {
  float weights[Linear::kPanel];
};

void linear(py::handle rows_in, py::handle weights_in, py::handle bias_in, py::handle out_in, int threads) {
  const Array rows("rows", rows_in), weights("weights", weights_in), bias("bias", bias_in), out("out", out_in);
  rows.require_shape({kAnySize, kAnySize});
  const bool is_bfloat16 = weights.require_dtype({DType::float32, DType::int32}).dtype == DType::int32;
  if (is_bfloat16 && rows.shape[1] % 2) rows.fail("have an even width", std::to_string(rows.shape[1]));
  weights.require_shape({kAnySize, rows.shape[1] / (is_bfloat16 ? 2 : 1), Linear::kPanel});
  weights.require_device(kCpu).require_contiguous();
  bias.require_shape({weights.shape[0] * Linear::kPanel});
  out.require_shape({rows.shape[0], bias.shape[0]});
  for (const Array* array : {&rows, &bias, &out}) {
    array->require_dtype({DType::float32}).require_device(kCpu).require_contiguous();
  }
  const Linear job{rows.as<float>(), weights.as<float>(), bias.as<float>(), out.as<float>(),
                   rows.shape[0],    rows.shape[1],       weights.shape[0], is_bfloat16};
  if (job.n_rows == 0 || job.panels == 0) return;

  const int64_t blocks = ceil_div(job.n_rows, std::max(kMinBlockRows, kBlockFloats / (job.inputs + 1)));
  const int64_t block = ceil_div(job.n_rows, blocks * Linear::kTileRows) * Linear::kTileRows;
  // One row is bound by memory, which serves long runs fastest.
  const int64_t share = ceil_div(job.panels, std::max(threads, 1) * (job.n_rows == 1 ? 1 : kTasksPerThread));
  const int64_t scratch_rows = is_bfloat16 && job.n_rows > Linear::kTileRows ? job.inputs : 0;
  const std::unique_ptr<PanelRow[]> scratch(new PanelRow[scratch_rows * std::max(threads, 1)]);
  py::gil_scoped_release unlocked;
  parallel_for(blocks * ceil_div(job.panels, share), threads, [&](int64_t task, int thread) {
    const int64_t row = task % blocks * block, panel = task / blocks * share;
    PS_DISPATCH(linear_block)(job, row, std::min(row + block, job.n_rows), panel, std::min(panel + share, job.panels),
                              reinterpret_cast<float*>(scratch.get() + thread * scratch_rows));
  });
}

const Bindings registered([](py::module_& module) { module.def("linear", linear); });

}  // namespace
}  // namespace probestore
