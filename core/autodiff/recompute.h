// Chooses the forward values that backward computes again, so that forward need not save them.
#pragma once

#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// A rearrangement is always repeated. An element-wise node is repeated where all its inputs are at
// hand anyway, so recomputation never saves a tensor that the gradient rules did not ask for.
class Recomputation {
 public:
  // `needed` are the values of `forward` that the gradient rules read. The first `output_count`
  // outputs go to the caller, so saving them is free.
  Recomputation(const Graph& forward, const Registry& registry, const ValueIds& needed,
                int output_count);

  // Returns `backward` with each repeated forward node placed just before its first reader.
  std::vector<Node> InsertInto(const std::vector<Node>& backward) const;

 private:
  const Graph& forward_;
  std::vector<int> repeated_by_;  // For each value, the index of the node to repeat, or -1.
};

}  // namespace ortt
