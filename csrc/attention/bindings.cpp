#include "python/bindings.h"

#include <memory>

#include "attention/attention.h"
#include "common/parallel.h"

namespace probestore {
namespace {

struct alignas(64) Line {
  float floats[16];
};

Array indices(const char* name, py::handle source, std::initializer_list<int64_t> shape) {
  return Array(name, source)
      .require_dtype({DType::int64})
      .require_shape(shape)
      .require_device(kCpu)
      .require_contiguous();
}

void require_within(const Array& array, int64_t lowest, int64_t end) {
  for (int64_t i = 0; i < array.shape[0]; ++i)
    if (const int64_t value = array.as<int64_t>()[i]; value < lowest || value >= end)
      array.fail("be from " + std::to_string(lowest) + " to " + std::to_string(end - 1), std::to_string(value));
}

void attend(py::handle query_in, py::handle keys_in, py::handle values_in, py::handle out_in, py::handle sequences_in,
            py::handle positions_in, py::handle span_offsets_in, py::handle spans_in, float scale, int64_t window,
            float softcap, py::handle sinks_in, int threads) {
  const Array query("query", query_in), keys("keys", keys_in), values("values", values_in), out("out", out_in);
  query.require_dtype({DType::float32, DType::bfloat16, DType::float16}).require_shape({kAnySize, kAnySize, kAnySize});
  query.require_device(kCpu).require_contiguous_rows();
  const int64_t heads = query.shape[0], tokens = query.shape[1], key_width = query.shape[2];
  keys.require_dtype({query.dtype}).require_shape({kAnySize, kAnySize, key_width});
  const int64_t key_heads = keys.shape[0], slots = keys.shape[1];
  values.require_dtype({query.dtype}).require_shape({key_heads, slots, kAnySize});
  const int64_t value_width = values.shape[2];
  out.require_dtype({DType::float32}).require_shape({tokens, heads, value_width});
  for (const Array* array : {&keys, &values, &out}) array->require_device(kCpu).require_contiguous();
  if (key_heads == 0 || heads % key_heads)
    keys.fail("have a head count that divides the query's", std::to_string(key_heads));
  if (window < 1) throw BadArgument("window must be at least 1, not " + std::to_string(window));

  const Array sequences = indices("sequences", sequences_in, {tokens});
  const Array positions = indices("positions", positions_in, {tokens});
  const Array span_offsets = indices("span_offsets", span_offsets_in, {kAnySize});
  const Array spans = indices("spans", spans_in, {kAnySize, 2});
  require_within(sequences, 0, span_offsets.shape[0] - 1);
  require_within(positions, 0, INT32_MAX);
  require_within(span_offsets, 0, spans.shape[0] + 1);
  for (const int64_t *span = spans.as<int64_t>(), *end = span + 2 * spans.shape[0]; span < end; span += 2)
    if (span[0] < 0 || span[1] < 0 || span[1] > slots - span[0])
      spans.fail("lie within the " + std::to_string(slots) + " slots", "from " + std::to_string(span[0]));

  const float* sinks = nullptr;
  if (!sinks_in.is_none()) {
    const Array array("sinks", sinks_in);
    sinks = array.require_dtype({DType::float32})
                .require_shape({heads})
                .require_device(kCpu)
                .require_contiguous()
                .as<float>();
  }

  const Attention job{query.dtype,
                      query.data,
                      query.strides[0],
                      query.strides[1],
                      keys.data,
                      values.data,
                      out.as<float>(),
                      tokens,
                      heads,
                      key_heads,
                      slots,
                      key_width,
                      value_width,
                      sequences.as<int64_t>(),
                      positions.as<int64_t>(),
                      span_offsets.as<int64_t>(),
                      spans.as<int64_t>(),
                      scale,
                      softcap,
                      window,
                      sinks};
  const int64_t tiles = ceil_div(tokens * (heads / key_heads), Attention::kTileQueries);
  const int64_t lines = ceil_div(attention_scratch_floats(key_width, value_width), 16);
  const std::unique_ptr<Line[]> scratch(new Line[lines * std::max(threads, 1)]);
  py::gil_scoped_release unlocked;
  parallel_for(key_heads * tiles, threads, [&](int64_t task, int thread) {
    float* own = reinterpret_cast<float*>(scratch.get() + thread * lines);
    PS_DISPATCH(attend_tile)(job, task / tiles, task % tiles * Attention::kTileQueries, own);
  });
}

const Bindings registered([](py::module_& module) { module.def("attend", attend); });

}  // namespace
}  // namespace probestore
