// Element types.
#pragma once

#include <stdint.h>

namespace probestore {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

enum class DType { bfloat16, float16, float32, float64, int8, int32, int64, boolean, other };

}  // namespace probestore
