#include "python/bindings.h"

#include <utility>

#include "search/search.h"

namespace probestore {
namespace {

Array view_vector(const char* name, py::handle source, DType dtype, int device, int64_t size = kAnySize) {
  return Array(name, source).require_dtype({dtype}).require_shape({size}).require_device(device).require_contiguous();
}

template <class Key>
constexpr DType kKeyType = sizeof(Key) == 4 ? DType::int32 : DType::int64;

template <class Key>
Pass<Key> make_pass(const Array& scores, py::handle correct, py::handle edges_in, py::handle shifts_in) {
  scores.require_dtype({DType::float32, DType::float64}).require_shape({kAnySize}).require_contiguous();
  const Array edges = view_vector("edges", edges_in, kKeyType<Key>, kCpu);
  const Array shifts = view_vector("shifts", shifts_in, DType::int64, kCpu, edges.shape[0]);
  const BinEdges<Key> bin_layout = make_bin_edges(edges.as<Key>(), shifts.as<int64_t>(), edges.shape[0]);
  if (!bin_layout.n_bins) throw BadArgument("edges and shifts must define valid bins");
  Pass<Key> pass{scores.as<Key>(), nullptr, scores.shape[0], bin_layout};
  if (!correct.is_none()) {
    pass.correct = view_vector("correct", correct, DType::boolean, scores.device, pass.n_rows).template as<uint8_t>();
  }
  return pass;
}

template <class Key>
GatheredKeys<Key> view_gathered_keys(py::handle keys_in, py::handle wrong_in, int device) {
  const Array keys = view_vector("keys", keys_in, kKeyType<Key>, device);
  const Array wrong = view_vector("wrong", wrong_in, kKeyType<Key>, device);
  return {keys.as<Key>(), wrong.as<Key>(), keys.shape[0], wrong.shape[0]};
}

// Calls work(Key{}) with the key type that is as wide as the array's elements.
template <class Work>
auto dispatch_key_type(const Array& array, const Work& work) {
  return array.dtype == DType::float32 || array.dtype == DType::int32 ? work(int32_t{}) : work(int64_t{});
}

bool compute_histogram(py::handle scores_in, py::handle correct, py::handle edges, py::handle shifts,
                       py::handle counts_in, int threads, uintptr_t stream) {
  const Array scores("scores", scores_in), counts("counts", counts_in);
  return dispatch_key_type(scores, [&](auto key) {
    const auto pass = make_pass<decltype(key)>(scores, correct, edges, shifts);
    counts.require_dtype({DType::int64}).require_shape({pass.bin_layout.n_bins, 2});
    int64_t* out = counts.require_device(scores.device).require_contiguous().as<int64_t>();
    return run_on(
        scores.device, stream, [&] { compute_histogram_cpu(pass, out, threads); },
        [&](auto on) { compute_histogram_cuda(pass, out, on); });
  });
}

bool gather_bins(py::handle scores_in, py::handle correct, py::handle edges, py::handle shifts,
                 py::handle is_selected_in, py::handle keys, py::handle wrong, py::handle gathered_in, int threads,
                 uintptr_t stream) {
  const Array scores("scores", scores_in);
  int64_t* gathered = view_vector("gathered", gathered_in, DType::int64, scores.device, 2).as<int64_t>();
  return dispatch_key_type(scores, [&](auto key) {
    const auto pass = make_pass<decltype(key)>(scores, correct, edges, shifts);
    const Array is_selected =
        view_vector("is_selected", is_selected_in, DType::boolean, scores.device, pass.bin_layout.n_bins);
    const auto capacity = view_gathered_keys<decltype(key)>(keys, wrong, scores.device);
    return run_on(
        scores.device, stream, [&] { gather_bins_cpu(pass, is_selected.as<uint8_t>(), capacity, gathered, threads); },
        [&](auto on) { gather_bins_cuda(pass, is_selected.as<uint8_t>(), capacity, gathered, on); });
  });
}

std::pair<int64_t, int64_t> find_first_feasible_key(py::handle keys, py::handle wrong, int64_t slack, int64_t gain,
                                                    int64_t loss) {
  return dispatch_key_type(Array("keys", keys), [&](auto key) {
    const auto sorted = view_gathered_keys<decltype(key)>(keys, wrong, kCpu);
    py::gil_scoped_release release;
    const auto below = find_first_feasible(sorted, slack, gain, loss);
    return std::pair{below.n_keys, below.n_wrong};
  });
}

const Bindings registered([](py::module_& module) {
  module.def("compute_histogram", compute_histogram);
  module.def("gather_bins", gather_bins);
  module.def("find_first_feasible", find_first_feasible_key);
});

}  // namespace
}  // namespace probestore
