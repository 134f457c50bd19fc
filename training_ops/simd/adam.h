// Adam's update as one loop, which streams through its four inputs and three outputs together.
#pragma once

#include <cstdint>

namespace ortt::cpu {

struct AdamFactors {
  float scale, penalty;  // The gradient is scale * gradient + penalty * weight.
  float keep1, take1, keep2, take2;
  float floor, size;
  float shrink_before, shrink_after;
};

// Each output may be the same memory as its input.
struct AdamArrays {
  const float *weight, *gradient, *mean, *square;
  float *new_weight, *new_mean, *new_square;
};

void UpdateAdam(const AdamFactors& factors, const AdamArrays& arrays, int64_t begin, int64_t end);

}  // namespace ortt::cpu
