#include "norm/norm.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {

void rms_norm_rows(const float* rows, const float* weight, float* out, int64_t row_count, int64_t width,
                   float epsilon) {
  const int64_t vector_width = width / kLanes * kLanes;
  for (; row_count > 0; --row_count, rows += width, out += width) {
    Floats squares = load_first(rows + vector_width, width - vector_width);
    squares *= squares;
    for (int64_t i = 0; i < vector_width; i += kLanes) squares = multiply_add(load(rows + i), load(rows + i), squares);
    const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < vector_width; i += kLanes) store(out + i, load(rows + i) * scale * load(weight + i));
    for (int64_t i = vector_width; i < width; ++i) out[i] = rows[i] * scale * weight[i];
  }
}

}  // namespace probestore::PS_TARGET
