// Turns a specialised graph into a plan: chooses layouts, prepares kernels and places memory.
#pragma once

#include <span>

#include "core/runtime/plan.h"

namespace ortt {

// What planning needs besides a graph.
struct Target {
  const Registry& registry;
  const Device& device;
  int threads = 1;
};

// `inputs` give the layouts; their contents are not read. An output of kNoValue is absent.
Plan MakePlan(Graph graph, std::span<const Tensor> inputs, std::span<const Ownership> ownership,
              const Target& target);

}  // namespace ortt
