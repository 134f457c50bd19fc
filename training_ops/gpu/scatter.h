// Scatters updates without atomics. The updates are sorted by target, and those with the same
// target are combined in a tree. So if updates replace, the last one wins, and sums are
// reproducible bit for bit.
#pragma once

#include "training_ops/gpu/launch.h"

namespace ortt::gpu {

// y[outer, target(i), inner] = COMBINE(y[outer, target(i), inner], updates[outer, i, inner])
struct Scatter {
  int64_t outer = 1, count = 0, inner = 1;
  int64_t targets = 0;      // Like `count`, it must fit in 31 bits.
  std::string find_target;  // Code that defines `target` for update `i`.
  std::string combine;      // An expression of `a` and `b`.
  Operand updates, y;
};

// `launch` must already declare the names that `find_target` uses.
Kernel PrepareScatter(KernelContext& context, Launch& launch, const Scatter& scatter);

}  // namespace ortt::gpu
