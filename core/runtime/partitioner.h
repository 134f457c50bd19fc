// Cuts a graph into segments, each of which one provider can plan as a whole.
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

// Keeps the nodes' order. A segment ends at a dynamic node, at a change of provider, and before a
// node whose shape depends on data that the segment computes. The last provider takes the
// operators that have no kernel of their own.
std::vector<Segment> Partition(const Graph& graph, const Registry& registry,
                               const Providers& providers);

}  // namespace ortt
