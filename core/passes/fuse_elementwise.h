// Fuses chains of element-wise nodes, with their closing sums, into single passes over memory.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Its attribute "body" is a graph of element-wise nodes that all have the shape in its attribute
// "shape", and of ortt::SumToShape nodes that read that shape and feed only the body's outputs.
inline constexpr const char* kFusedElementwise = "ortt::FusedElementwise";

// Moves every element-wise node and every floating-point ortt::SumToShape of a specialised graph
// into a fused node, alone if need be. A fused node stops growing at `most_nodes`, which bounds its
// registers and memory streams.
void FuseElementwise(Graph& graph, const Registry& registry, size_t most_nodes = 96);

}  // namespace ortt
