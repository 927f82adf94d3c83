#include "python/bindings.h"

#include <algorithm>

#include "columns/columns.h"

namespace probestore {
namespace {

template <class T>
StridedMatrix<T> view_matrix(const Array& array) {
  return {array.as<T>(), array.strides[0], array.shape[1] > 1 ? array.strides[1] : 0};
}

template <class Key>
SearchJob<Key> make_job(const Array& scores, py::handle correct_in, int kind, py::handle queries_in,
                        py::handle results_in) {
  SearchJob<Key> job{};
  if (scores.ndim != 1) scores.require_shape({kAnySize, kAnySize});
  job.scores = view_matrix<Key>(scores), job.kind = static_cast<QueryKind>(kind);
  job.row_count = scores.shape[0], job.column_count = scores.ndim == 1 ? 1 : scores.shape[1];
  if (job.row_count > kMaxSearchRows || !job.column_count)
    scores.fail("have a column and under 2^31 rows", "this shape");
  if (!correct_in.is_none()) {
    const Array correct("correct", correct_in);
    correct.require_dtype({DType::boolean}).require_device(scores.device);
    correct.ndim == 1 ? correct.require_shape({job.row_count})
                      : correct.require_shape({job.row_count, job.column_count});
    job.correct = view_matrix<uint8_t>(correct);
  }
  const Array queries("queries", queries_in), results("results", results_in);
  const bool is_per_column = job.kind == QueryKind::threshold && queries.shape[1] > 1;
  queries.require_shape({kAnySize, job.kind == QueryKind::rule ? 3 : is_per_column ? job.column_count : 1});
  results.require_shape({3, queries.shape[0], job.column_count});
  for (const Array* array : {&queries, &results}) {
    array->require_dtype({DType::int64}).require_device(kCpu).require_contiguous();
  }
  job.queries = {queries.as<int64_t>(), queries.shape[1], is_per_column};
  job.query_count = queries.shape[0], job.results = results.as<int64_t>();
  if (job.kind != QueryKind::rule) {
    const bool by_rank = job.kind != QueryKind::threshold;
    const int64_t low = by_rank ? 0 : -kInfinityKey<Key>, high = by_rank ? job.row_count : kInfinityKey<Key>;
    for (int64_t index = 0; index < job.query_count * queries.shape[1]; ++index) {
      const int64_t query = job.queries.data[index];
      if (query < low || query > high) queries.fail("be valid ranks or keys", std::to_string(query));
    }
  }
  return job;
}

// Returns work(job), with the key type that is as wide as a score.
template <class Work>
bool dispatch_job(const Array& scores, py::handle correct, int kind, py::handle queries, py::handle results,
                  const Work& work) {
  scores.require_dtype({DType::float32, DType::float64});
  return scores.dtype == DType::float32 ? work(make_job<int32_t>(scores, correct, kind, queries, results))
                                        : work(make_job<int64_t>(scores, correct, kind, queries, results));
}

bool search_columns(py::handle scores, py::handle correct, int kind, py::handle queries, py::handle results,
                    int threads) {
  return dispatch_job(Array("scores", scores).require_device(kCpu), correct, kind, queries, results,
                      [&](const auto& job) {
                        py::gil_scoped_release release;
                        return search_columns_cpu(job, threads);
                      });
}

#ifdef PS_CUDA
// allocate(word_count) returns that many int64 elements on the scores' device.
bool search_device_column(py::handle scores_in, py::handle correct, int kind, py::handle queries, py::handle results,
                          py::handle allocate, uintptr_t stream) {
  const Array scores("scores", scores_in);
  scores.require_shape({kAnySize}).require_contiguous();
  if (!correct.is_none()) Array("correct", correct).require_contiguous();
  return dispatch_job(scores, correct, kind, queries, results, [&](const auto& job) {
    if (scores.device == kCpu || !job.row_count || !job.query_count ||
        (job.kind == QueryKind::rule && !job.correct.data)) {
      throw BadArgument("search_device_column needs CUDA scores, a row, a query, and labels for a rule");
    }
    const int64_t word_count = get_workspace_bytes(job) / 8;
    const py::object memory = allocate(word_count);
    const Array workspace("workspace", memory);
    workspace.require_dtype({DType::int64}).require_shape({word_count}).require_device(scores.device);
    py::gil_scoped_release release;
    return search_column_cuda(job, workspace.data, stream);
  });
}
#endif

const Bindings registered([](py::module_& module) {
  module.def("search_columns", search_columns);
#ifdef PS_CUDA
  module.def("search_device_column", search_device_column);
#endif
});

}  // namespace
}  // namespace probestore
