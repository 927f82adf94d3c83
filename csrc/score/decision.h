// From a probe's logits to its class and margin, the same on the CPU and the GPU.
#pragma once

#include <math.h>
#include <stdint.h>

#include "common/portable.h"

namespace probestore {

// Takes logits in order. A probe with one logit is binary: class 0 stands at zero. Ties go to the lower class.
class Decision {
 public:
  PS_ANYWHERE explicit Decision(int64_t logits) {
    if (logits == 1) add(0.0f);
  }

  PS_ANYWHERE void add(float logit) {
    const bool is_best = logit > best_;
    const float runner_up = is_best ? best_ : logit;
    second_ = runner_up > second_ ? runner_up : second_;
    best_ = is_best ? logit : best_;
    best_class_ = is_best ? logit_count_ : best_class_;
    has_nan_ |= logit != logit;
    ++logit_count_;
  }

  PS_ANYWHERE int64_t best_class() const { return has_nan_ ? 0 : best_class_; }
  PS_ANYWHERE float margin() const { return has_nan_ ? NAN : best_ - second_; }

 private:
  float best_ = -INFINITY, second_ = -INFINITY;
  int32_t best_class_ = 0, logit_count_ = 0;
  bool has_nan_ = false;
};

}  // namespace probestore
