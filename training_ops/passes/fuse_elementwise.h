// Fuses chains of element-wise nodes, with their closing sums, into single passes over memory.
#pragma once

#include "core/graph/registry.h"

namespace ortt {

// Its attribute "body" is a graph of element-wise nodes, each of the shape in its attribute
// "shape". The body may end in ortt::SumToShape nodes, which read that shape and write the body's
// outputs.
inline constexpr const char* kFusedElementwise = "ortt::FusedElementwise";

// Moves every element-wise node and every floating-point ortt::SumToShape of a specialised graph
// into a fused node, alone if need be. It makes smaller ones until the device `can_fuse` each body.
void FuseElementwise(Graph& graph, const Registry& registry,
                     const std::function<bool(const Graph&)>& can_fuse);

}  // namespace ortt
