// Finds a model's repeated layers, so that a new shape plans one of them for all.
#pragma once

#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// A range of nodes that computes the same function of its inputs as the others of its kind.
struct Repeat {
  int first_node = 0;
  int end_node = 0;
  int kind = 0;
  ValueIds inputs;   // With the constants, in the order of first use.
  ValueIds outputs;  // What later nodes or the graph's caller read.
};

// In the order of the nodes. Nothing fuses across a repeat's ends, so they lie where the fewest
// tensors cross, and short layers are taken several at a time.
std::vector<Repeat> FindRepeats(const Graph& graph, const Registry& registry);

}  // namespace ortt
