// Common subexpression elimination.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Makes one value of equal small constants, and one node of those that compute the same thing.
// The graph has no dynamic node.
void MergeDuplicates(Graph& graph, const Registry& registry);

}  // namespace ortt
