// Checks a graph against the operators' definitions, to catch a faulty pass.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Throws unless, in the graph and its bodies, each value is written once before it is read, each
// operator is registered, and each output has the type and any shape that its operator gives.
void VerifyOperators(const Graph& graph, const Registry& registry);

}  // namespace ortt
