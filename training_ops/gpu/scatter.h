// Combines updates into their targets with no atomics: they are sorted by target, and those for one
// target are then joined in a tree. So the last one wins, and sums repeat bit for bit.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// y[outer, target(i), inner] = COMBINE(y[outer, target(i), inner], updates[outer, i, inner])
struct Scatter {
  int64_t outer = 1, count = 0, inner = 1;
  int64_t targets = 0;      // Like `count`, it fits 31 bits.
  std::string find_target;  // Code that sees `i`, and defines `target`.
  std::string combine;      // An expression of `a` and `b`.
  Operand updates, y;
};

// `launch` has what `find_target` needs.
Kernel PrepareScatter(KernelContext& context, Launch& launch, const Scatter& scatter);

}  // namespace ortt::gpu
