// Dead code elimination.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Removes the nodes that neither reach an output nor have effects.
void Prune(Graph& graph, const Registry& registry);

}  // namespace ortt
