// Finds a model's repeated layers, so that for each new shape only one of them is planned.
#pragma once

#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// A range of nodes that computes the same function of its inputs as the others of its kind.
struct Repeat {
  int first_node = 0;
  int end_node = 0;
  int kind = 0;
  ValueIds inputs;   // Constants included, in the order of first use.
  ValueIds outputs;  // What later nodes or the graph's caller read.
};

// Returns the repeats in node order. Nothing fuses across a repeat's ends, so the ends lie where
// the fewest tensors cross, and one repeat spans several layers if they are short.
std::vector<Repeat> FindRepeats(const Graph& graph, const Registry& registry);

}  // namespace ortt
