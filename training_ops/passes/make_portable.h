// Rewrites a graph for runtimes that know only ONNX's own operators.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Replaces each operator of ours by its portable form. Throws, naming the nodes, if some have none.
Graph MakePortable(const Graph& graph, const Registry& registry);

}  // namespace ortt
