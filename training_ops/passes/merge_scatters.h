// Spares the sums of gradients that are mostly zeros, as those of slices and embeddings are.
#pragma once

#include "core/graph/graph.h"

namespace ortt {

// In a specialised graph, turns x + scatter(zeros, updates) into scatter(x, updates), where the
// scatter adds, or writes a slice that is still zero in x. Old nodes are left for pruning.
void MergeScatters(Graph& graph);

}  // namespace ortt
