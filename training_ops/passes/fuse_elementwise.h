// Fuses chains of element-wise nodes, with their closing sums, into single passes over memory.
#pragma once

#include <set>

#include "core/graph/registry.h"

namespace ortt {

// Its attribute "body" is a graph of element-wise nodes, each of the shape in its attribute
// "shape". The body may end in ortt::SumToShape nodes, which read that shape and write the body's
// outputs.
inline constexpr const char* kFusedElementwise = "ortt::FusedElementwise";

// This bounds a kernel's registers and memory streams.
inline constexpr size_t kMostFusedNodes = 96;

// Moves every element-wise node and every floating-point ortt::SumToShape of a specialised graph
// into a fused node for the CPU, alone if need be.
void FuseElementwise(Graph& graph, const Registry& registry);

// A fused node, still with no "shape", of those `nodes` that lead to a value that is `read`. If
// there are none, it has no operator.
Node FusedNode(const Graph& graph, const std::vector<Node>& nodes, const std::set<ValueId>& read);

}  // namespace ortt
