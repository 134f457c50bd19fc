// Finds where all the results of a fused element-wise node are zeros because its gradients are.
#pragma once

#include "training_ops/cpu/items.h"

namespace ortt::cpu {

class ZeroResults {
 public:
  explicit ZeroResults(const KernelContext& context);

  // `elements` has an item for each element of the node's loops, and the result is a set of those.
  // As in a product, a zero times a number that is not finite is taken to be zero.
  Region Find(const KernelArgs& args, const Items& elements) const;

 private:
  Subgraph body_;
  std::vector<bool> is_constant_zero_;  // For each input.
};

}  // namespace ortt::cpu
