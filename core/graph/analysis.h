// Facts about a graph's values that several passes need.
#pragma once

#include <vector>

#include "core/graph/registry.h"

namespace ortt {

// For each value, whether its contents follow from constants and shapes alone.
std::vector<bool> FindDataFreeValues(const Graph& graph, const Registry& registry);

// For each value, whether planning needs its contents, because some node's shape depends on them.
std::vector<bool> FindSizeValues(const Graph& graph, const Registry& registry);

}  // namespace ortt
