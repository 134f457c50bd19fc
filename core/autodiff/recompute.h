// Chooses the forward values that backward computes again, so that forward need not save them.
#pragma once

#include <set>
#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// Which nodes backward may run again: those with no effects, whose results are neither sizes nor
// the model's outputs.
class Repeatable {
 public:
  Repeatable(const Graph& forward, const Registry& registry, int output_count);

  // The index of the node that writes `value`, or -1 if there is none or it may not be repeated.
  int Producer(ValueId value) const { return value == kNoValue ? -1 : producers_[value]; }

  // The nodes that recompute `value`, back to values that are kept or cannot be recomputed.
  std::set<int> Chain(ValueId value, const std::function<bool(ValueId)>& is_kept) const;

 private:
  const Graph& forward_;
  std::vector<int> producers_;
};

// Views are always recomputed. An element-wise node is recomputed if backward has all its inputs
// anyway, so recomputation never saves a tensor that the gradient rules did not ask for.
class Recomputation {
 public:
  // `needed` are the values of `forward` that the gradient rules read. The first `output_count`
  // outputs go to the caller, so saving them is free. `dropped` are recomputed whatever it costs.
  Recomputation(const Graph& forward, const Registry& registry, const ValueIds& needed,
                int output_count, const ValueIds& dropped);

  // Returns `backward` with each repeated forward node placed just before its first reader.
  std::vector<Node> InsertInto(const std::vector<Node>& backward) const;

 private:
  const Graph& forward_;
  std::vector<int> repeated_by_;  // For each value, the index of the node to repeat, or -1.
};

}  // namespace ortt
