#include "dequantize/dequantize.h"

#include "common/simd.h"

namespace probestore::PS_TARGET {
namespace {

constexpr int kPrefetchRows = 4;  // Gathered rows are at random addresses, which the processor cannot predict.

PS_INLINE Floats narrow(Floats values, const float*) { return values; }

// Rounds finite values to the nearest bfloat16, with ties to even.
PS_INLINE Halves narrow(Floats values, const BFloat16*) {
  const Words bits = (Words)values;
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
}

template <class T>
void dequantize_as(const DequantizeJob job, int64_t first, int64_t count) {
  const int64_t width = job.width, vector_width = width / kLanes * kLanes;
  for (int64_t index = first; index < first + count; ++index) {
    const int64_t row = job.rows ? job.rows[index] : index;
    const int64_t next_row = job.rows ? job.rows[min(index + kPrefetchRows, job.row_count - 1)] : row;
    const int8_t *values = job.values + row * width, *next_values = job.values + next_row * width;
    __builtin_prefetch(job.token_scales + next_row);
    if (job.groups) __builtin_prefetch(job.groups + next_row);
    const float* centers = job.channel_statistics + (job.groups ? job.groups[row] : 0) * 2 * width;
    const float* scales = centers + width;
    const float token_scale = job.token_scales[row];
    T* out = static_cast<T*>(job.out) + index * width;
    int64_t i = 0;
    for (; i < vector_width; i += kLanes) {
      if (i % 64 == 0) __builtin_prefetch(next_values + i);
      store(out + i, narrow(multiply_add(load(values + i) * token_scale, load(scales + i), load(centers + i)), out));
    }
    if (const int remainder = width - i) {
      const auto tail = narrow(multiply_add(load_first(values + i, remainder) * token_scale,
                                            load_first(scales + i, remainder), load_first(centers + i, remainder)),
                               out);
      __builtin_memcpy(out + i, &tail, remainder * sizeof(T));
    }
  }
}

}  // namespace

void dequantize_block(const DequantizeJob& job, int64_t first, int64_t count) {
  if (job.out_dtype == DType::bfloat16) dequantize_as<BFloat16>(job, first, count);
  else dequantize_as<float>(job, first, count);
}

void average_block(const DequantizeJob& job, int64_t first, int64_t count, float* mean) {
  const int64_t width = job.width, vector_width = width / kLanes * kLanes;
  __builtin_memset(mean, 0, width * sizeof(float));
  for (int64_t index = first; index < first + count; ++index) {
    const int8_t* values = job.values + job.rows[index] * width;
    const float scale = job.token_scales[job.rows[index]];
    for (int64_t i = 0; i < vector_width; i += kLanes) {
      store(mean + i, multiply_add(load(values + i), broadcast(scale), load(mean + i)));
    }
    for (int64_t i = vector_width; i < width; ++i) mean[i] += values[i] * scale;
  }
  const float *centers = job.channel_statistics, *scales = centers + width;
  for (int64_t i = 0; i < width; ++i) mean[i] = mean[i] / count * scales[i] + centers[i];
}

}  // namespace probestore::PS_TARGET
