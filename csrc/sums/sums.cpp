#include "sums/sums.h"

#include <vector>

#include "common/parallel.h"

namespace probestore {
namespace {

constexpr int64_t kSlabRows = 256, kMaxSlabs = 64, kScratchFloats = 1 << 22, kColumns = 4096;

}  // namespace

// Slabs of rows are summed apart, and then added in order.
void sum_rows_cpu(const SumJob& job, float* out, int threads) {
  const int64_t size = job.n_sums * job.width, strips = ceil_div(job.width, kColumns);
  const int64_t pairs = std::min({job.n_rows / kSlabRows, kMaxSlabs, kScratchFloats / (size + 1)}) / 2;
  const int64_t slabs = job.n_rows < kSlabRows ? 1 : 2 * std::max<int64_t>(pairs, 1);
  std::vector<float> partial_sums((slabs - 1) * size);
  std::fill_n(out, size, 0.0f);
  parallel_for(slabs * strips, threads, [&](int64_t task, int) {
    const int64_t slab = task / strips, column = task % strips * kColumns;
    PS_DISPATCH(sum_block)(job, job.n_rows * slab / slabs, job.n_rows * (slab + 1) / slabs, column,
                           std::min(column + kColumns, job.width),
                           slab ? partial_sums.data() + (slab - 1) * size : out);
  });
  for (int64_t slab = 0; slab < slabs - 1; ++slab) {
    for (int64_t cell = 0; cell < size; ++cell) out[cell] += partial_sums[slab * size + cell];
  }
}

}  // namespace probestore
