#include "python/bindings.h"

#include <pybind11/numpy.h>

#include "quantiles/radix_counter.h"

namespace probestore {
namespace {

py::array_t<int64_t> to_array(const std::vector<int64_t>& values) {
  return py::array_t<int64_t>(values.size(), values.data());
}

RadixCounter make_counter(size_t column_count, py::handle boundaries_in) {
  const Array boundaries("boundaries", boundaries_in);
  boundaries.require_dtype({DType::int64}).require_shape({kAnySize}).require_device(kCpu).require_contiguous();
  const int64_t* first = boundaries.as<int64_t>();
  return RadixCounter(column_count, {first, first + boundaries.shape[0]});
}

py::array_t<int64_t> add_scores(RadixCounter& counter, py::handle scores_in) {
  const Array scores("scores", scores_in);
  scores.require_dtype({DType::float32}).require_shape({kAnySize, counter.get_column_count()});
  scores.require_device(kCpu).require_contiguous_rows();
  std::vector<int64_t> selected_cells;
  {
    py::gil_scoped_release release;
    counter.add(scores.as<int32_t>(), scores.shape[0], scores.strides[0], selected_cells);
  }
  return to_array(selected_cells);
}

py::tuple export_counts(const RadixCounter& counter) {
  std::vector<int64_t> bins, counts;
  counter.export_counts(bins, counts);
  return py::make_tuple(to_array(bins), to_array(counts));
}

const Bindings registered([](py::module_& module) {
  py::class_<RadixCounter>(module, "RadixCounter", py::module_local())
      .def(py::init(&make_counter))
      .def("add", add_scores)
      .def("export_counts", export_counts);
});

}  // namespace
}  // namespace probestore
