// Root-mean-square normalisation of float32 rows, in one pass over memory.
#pragma once

#include <stdint.h>

#include "common/dispatch.h"

namespace probestore {

PS_DECLARE(void rms_norm_rows(const float* rows, const float* weight, float* out, int64_t row_count, int64_t width,
                              float epsilon))

}  // namespace probestore
