// Common subexpression elimination.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Merges equal small constants, and nodes that compute the same thing. The graph must have no
// dynamic node.
void MergeDuplicates(Graph& graph, const Registry& registry);

}  // namespace ortt
