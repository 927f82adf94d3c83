#include "score/score.h"

#include <cstring>
#include <memory>

#include "common/parallel.h"
#include "score/decision.h"

namespace probestore {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr int64_t kMaxBlockRows = 384;
constexpr int64_t kWorkPerThread = 1 << 17;  // multiplications that are worth waking a thread for

struct alignas(64) Line {
  float values[kLineFloats];
};

// A load that straddles two cache lines costs two, and weights are loaded again for every few rows.
std::unique_ptr<Line[]> align_weights(ScoreJob& job) {
  const int64_t lines = ceil_div(job.width, kLineFloats);
  std::unique_ptr<Line[]> copy(new Line[job.n_weights * lines]);
  for (int64_t row = 0; row < job.n_weights; ++row) {
    std::memcpy(copy.get() + row * lines, job.weights + row * job.weight_stride, job.width * sizeof(float));
  }
  job.weights = reinterpret_cast<const float*>(copy.get());
  job.weight_stride = lines * kLineFloats;
  return copy;
}

void classify_rows(const ScoreJob& job, int64_t first, int64_t count, const float* logits) {
  const int64_t probes = job.n_weights / job.group;
  for (int64_t cell = first * probes; cell < (first + count) * probes; ++cell) {
    Decision decision(job.group);
    for (int64_t i = 0; i < job.group; ++i) decision.add(*logits++);
    job.classes[cell] = decision.best_class();
    job.margins[cell] = decision.margin();
  }
}

}  // namespace

void score_cpu(ScoreJob job, int threads) {
  if (job.n_rows == 0 || job.n_weights == 0) return;
  if (job.n_rows * job.width * (job.n_weights + 1) < 2 * kWorkPerThread) threads = 1;

  const bool aligned =
      reinterpret_cast<uintptr_t>(job.weights) % sizeof(Line) == 0 && job.weight_stride % kLineFloats == 0;
  const auto weights = aligned || job.n_rows < 64 ? nullptr : align_weights(job);

  const int64_t rounds = ceil_div(job.n_rows, threads * kMaxBlockRows);
  const int64_t block = ceil_div(job.n_rows, threads * rounds * kRowMultiple) * kRowMultiple;
  const int64_t block_logits = block * job.n_weights;
  const std::unique_ptr<float[]> scratch(job.logits ? nullptr : new float[threads * block_logits]);
  const auto kernel = PS_DISPATCH(score_block);
  parallel_for(ceil_div(job.n_rows, block), threads, [&](int64_t task, int thread) {
    const int64_t first = task * block, count = std::min(block, job.n_rows - first);
    float* logits = job.logits ? job.logits + task * block_logits : scratch.get() + thread * block_logits;
    kernel(job, first, count, logits);
    if (!job.logits) classify_rows(job, first, count, logits);
  });
}

}  // namespace probestore
