// Turns a specialised graph into a plan: chooses layouts, prepares kernels and places memory.
#pragma once

#include <span>

#include "core/runtime/plan.h"

namespace ortt {

// What planning needs besides a graph.
struct Target {
  Target(const Registry& operators, const Providers& providers, int thread_count)
      : registry(operators),
        device(PlanningProvider(providers).device()),
        cpu(providers.back()->device()),
        threads(thread_count) {}

  Target OnCpu() const {
    Target alone = *this;
    alone.device = cpu;
    return alone;
  }

  const Registry& registry;
  const Device* device;
  const Device* cpu;  // Runs the nodes that `device` declines. It may be `device` itself.
  int threads;
};

// `inputs` give the layouts; their contents are not read. An output of kNoValue is absent.
Plan MakePlan(Graph graph, std::span<const Tensor> inputs, std::span<const Ownership> ownership,
              const Target& target);

}  // namespace ortt
