// Reorders a specialised graph so that small side results do not interrupt a chain.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Moves each view, and the arithmetic on the results of sums, to just before the first other node
// that needs it, or to the end. A batch norm's running statistics are such results.
void DeferResults(Graph& graph, const Registry& registry);

}  // namespace ortt
