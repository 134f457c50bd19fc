// Joins pairs of float32 steps inside fused nodes, so that their tile is stored once and not twice.
#pragma once

#include "core/graph/graph.h"

namespace ortt {

// After FuseElementwise. Each joint step rounds as its two parts do, and has three inputs.
void MergeSteps(Graph& graph);

}  // namespace ortt
