// Cuts a graph into segments, each of which can be planned as a whole.
#pragma once

#include <vector>

#include "core/runtime/provider.h"

namespace ortt {

struct Segment {
  const Provider* provider = nullptr;
  int first_node = 0;
  int end_node = 0;
  bool is_dynamic = false;  // It is a single dynamic node, which runs without a plan.
};

// The first provider with a kernel for `op`, or null.
const Provider* FindProvider(const Providers& providers, const std::string& op);

// Keeps the nodes' order. A segment ends at a dynamic node, and before a node whose shape depends
// on data that the segment computes. Inside one, the planner divides the nodes between the device
// and the CPU, since that depends on shapes and on how they are lowered.
std::vector<Segment> Partition(const Graph& graph, const Registry& registry,
                               const Providers& providers);

}  // namespace ortt
