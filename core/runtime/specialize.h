// Rewrites a graph for concrete inputs, into nodes that a provider takes.
#pragma once

#include <span>
#include <vector>

#include "core/runtime/planner.h"

namespace ortt {

// For each value, whether planning needs its contents, because some node's shape depends on them.
std::vector<bool> FindSizeValues(const Graph& graph, const Registry& registry);

// Gives every value a shape, folds shape arithmetic and small constants, lowers what the provider
// does not take, and merges equal nodes. It reads the contents of the inputs that are size values.
// What depends on an absent input is dropped, and such an output becomes kNoValue.
Graph Specialize(const Graph& graph, std::span<const Tensor> inputs, const Target& target);

}  // namespace ortt
