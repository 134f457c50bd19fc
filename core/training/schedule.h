// The learning rate at each step.
#pragma once

#include <cstdint>

namespace ortt {

struct Schedule {
  enum class Decay { kNone, kLinear, kCosine };

  double learning_rate = 0;
  int64_t warmup_steps = 0;
  Decay decay = Decay::kNone;
  int64_t total_steps = 0;

  // Throws unless the fields make sense together.
  void Check() const;

  // The rate after `step` updates. It rises from 0 over the warm-up, and decays to 0 at the total.
  double At(int64_t step) const;
};

}  // namespace ortt
