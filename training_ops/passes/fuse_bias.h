// Adds a bias while a product's tile is still in cache.
#pragma once

#include "core/graph/graph.h"

namespace ortt {

// In a specialised graph, turns Add(MatMul(a, b), row) into MatMul(a, b, row) for float32, where
// nothing else reads the product. The old MatMul is left for pruning.
void FuseBias(Graph& graph);

}  // namespace ortt
